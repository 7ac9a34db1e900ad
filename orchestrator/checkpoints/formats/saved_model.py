"""SavedModel folders, from TensorFlow 1 and 2."""

import re

from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata
from orchestrator.checkpoints.formats.bundle import Bundle
from orchestrator.checkpoints.formats.saver import is_whole_text_graph
from orchestrator.checkpoints.parsers import wire
from orchestrator.checkpoints.sources.base import SourcePath

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_VARIABLE_OP = re.compile(
    rb'\x12(\x0bVarHandleOp|\x0aVariableV2|\x08Variable)| op: "(VarHandleOp|VariableV2|Variable)"'
)
_VARIABLES = "variables/variables"
# An overwritten SavedModel gets its variables first, and a large graph takes a while to follow.
_OVERWRITE_SECONDS = 30.0
_OLD_ASSET = re.compile(rb"tensorflow\.AssetFileDef\x12")


def _asset_names(content: bytes) -> list[str]:
    """Returns the names of the assets that a binary graph lists. Raises ValueError if the graph is cut short."""
    graphs = wire.repeated(content, 2)
    if not graphs:
        raise ValueError("it holds no graph")
    assets = [asset for graph in graphs for asset in wire.repeated(graph, 6)]
    for match in _OLD_ASSET.finditer(content):
        length, start = wire.varint(content, match.end())
        assets.append(content[start : start + length])
    return [wire.text(name) for asset in assets for name in wire.repeated(asset, 2)]


def _read_graph(directory: SourcePath, candidate: Candidate) -> tuple[bytes, list[str]]:
    """Returns the graph's content and the names of its assets. Raises Incomplete if any is missing or cut short."""
    folder = directory / candidate.name
    graph = next(filter(None, (candidate.file(f"{candidate.name}/{name}") for name in GRAPH_FILES)), None)
    if graph is None:
        raise Incomplete("saved_model.pb is missing")
    content = (directory / graph.name).read_bytes()
    if graph.name.endswith(".pbtxt"):
        if not is_whole_text_graph(content):
            raise Incomplete("saved_model.pbtxt is cut short")
        assets = [wire.text(name) for name in re.findall(rb'\n +filename: "([^"\\]*)"', content)]
    else:
        try:
            assets = _asset_names(content)
        except ValueError as error:
            raise Incomplete(f"saved_model.pb is cut short or damaged ({error})") from None
    for asset in assets:
        if not (folder / "assets" / asset).exists():
            raise Incomplete(f"assets/{asset} is missing")
    return content, assets


def _has_older_graph(candidate: Candidate) -> bool:
    """Returns whether the variables were written after the graph."""
    graphs = [file.mtime_ns for file in candidate.files if file.name.endswith(GRAPH_FILES)]
    variables = [file.mtime_ns for file in candidate.files if "/variables/" in file.name]
    return bool(graphs and variables) and max(variables) > max(graphs)


class SavedModel(Format):
    """A folder with a graph, its variables and its assets."""

    name = "saved-model"
    backend = TENSORFLOW

    def claims_folder(self, folder: SourcePath) -> bool:
        return any((folder / name).exists() for name in (*GRAPH_FILES, "variables"))

    def tells_apart(self, name: str) -> bool:
        return not name.endswith(("/fingerprint.pb", "/keras_metadata.pb"))

    def names_its_folder(self, name: str) -> bool:
        return name.endswith(GRAPH_FILES)

    def remark_on_run(self, directory: SourcePath) -> str | None:
        is_saved_model = any((directory / name).exists() for name in GRAPH_FILES)
        return "is itself a SavedModel; watch the directory that holds it" if is_saved_model else None

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        folder = directory / candidate.name
        if candidate.grouping != FOLDER or not self.claims_folder(folder):
            return None
        content, assets = _read_graph(directory, candidate)
        has_variables = any(file.name.startswith(f"{candidate.name}/variables/variables.") for file in candidate.files)
        step = rate = None
        if has_variables or _VARIABLE_OP.search(content):
            step, rate = Bundle(folder / _VARIABLES).step_and_rate()
        # Nothing states an asset's length, and the graph comes last, so an older one may be the last save's.
        return Metadata(self, step, rate, must_settle=bool(assets) or _has_older_graph(candidate))

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        if (directory / candidate.name / f"{_VARIABLES}.index").exists():
            Bundle(directory / candidate.name / _VARIABLES).verify()

    def seconds_to_settle(self, candidate: Candidate, earlier: Candidate | None) -> float | None:
        kept = set(candidate.files) & set(earlier.files if earlier else ())
        kept_its_graph = any(file.name.endswith(GRAPH_FILES) for file in kept)
        return _OVERWRITE_SECONDS if kept_its_graph and _has_older_graph(candidate) else None
