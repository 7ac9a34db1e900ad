"""Writes a first config from what lies in a directory."""

import ast
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.listing import format_claiming
from orchestrator.checkpoints.watch.overlooked import unknown_format_note
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.paths import run_name, shown
from orchestrator.protocol.hyperparameters import DEFAULT_FILES, PARAMETERS
from orchestrator.tools.guessing import base_models, column_names, find_data
from orchestrator.tools.opening import open_checkpoint, plain_job
from orchestrator.tools.survey import newest_checkpoint

if TYPE_CHECKING:
    from orchestrator.backends.interface import Contents

_DEPTH = 4
_MOST_DIRECTORIES = 2000
_SKIPPED_FOLDER = re.compile(r"^\.|^(venv|env|node_modules|__pycache__|site-packages|variables|assets)$")
_BUILDER = re.compile(r"build|(build|create|make|get)_(\w+_)?(model|net|network)")
_MODULE = re.compile(r"\b(nn\.Module|LightningModule)$")
_SUBFOLDER = re.compile(
    r"(model_)?(checkpoints?|ckpts?|chkpts?)|weights|snapshots|(saved_)?models|exports?", re.IGNORECASE
)
_USES_KERAS = re.compile(r"\bkeras\b")
_SIGNS_OF_A_BACKEND = {
    "torch": r"TorchModuleWrapper|KERAS_BACKEND\W+torch|^(import|from) .*\btorch\b",
    "jax": r"JaxLayer|FlaxLayer|KERAS_BACKEND\W+jax|^(import|from) .*\bjax\b",
}
_DATED = re.compile(r"\d{4}-?\d\d-?\d\d")


@dataclass
class Draft:
    """The lines of a config that is being written, and what its user has still to fill in."""

    lines: list[str] = field(default_factory=lambda: ["[jobs.valid]"])
    left_to_do: list[str] = field(default_factory=list)

    def set(self, key: str, value: object, to_do: str | None = None, *, commented: bool = False) -> None:
        """Adds a line that sets a key. `to_do` is written above it as a comment, and is added to `left_to_do`."""
        if to_do:
            self.lines.append(f"# To do: {' '.join(to_do.split())}")
            self.left_to_do.append(f"`{key}`: {to_do}")
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}"
        self.lines.append(f"# {line}" if commented else line)


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields the root and the folders under it, each with the names of its files. It does not enter checkpoints."""
    top = sources.locate(root)
    waiting = [""]
    for _ in range(_MOST_DIRECTORIES):
        if not waiting:
            return
        folder = waiting.pop()
        entries = []
        with suppress(OSError):
            place = top / folder if folder else top
            entries = sorted(place.entries())
        subfolders = []
        for entry in entries:
            if not entry.is_folder or entry.is_link or _SKIPPED_FOLDER.search(entry.name):
                continue
            name = f"{folder}/{entry.name}".lstrip("/")
            if name.count("/") < _DEPTH and not format_claiming(top / name):
                subfolders.append(name)
        waiting += reversed(subfolders)
        yield root / folder, [entry.name for entry in entries if not entry.is_folder]


def _run_of(folder: Path, base: Path, with_checkpoints: Collection[Path]) -> Path:
    """Returns the run that a folder of checkpoints belongs to, which is either the folder or its parent.

    A folder with a name such as `checkpoints` is part of a run, unless what holds it is the whole project.
    """
    parent = folder.parent
    if not _SUBFOLDER.fullmatch(folder.name) or base.is_relative_to(parent):
        return folder
    parent_looks_like_run = (
        parent in with_checkpoints
        or any((parent / name).exists() for name in DEFAULT_FILES)
        or sources.traits_of(parent).is_remote
    )
    has_siblings = any(other != folder and other.name == folder.name for other in with_checkpoints)
    if parent_looks_like_run or has_siblings or parent.parent != base:
        return parent
    return folder


def _shared_parts(paths: list[tuple[str, ...]], named_depth: int) -> list[str]:
    """Returns a glob for each level of these paths: the name that they share, or `*` if they differ or it is a date.

    The first `named_depth` levels were named by the user, so they stay even if they look like a date, as a bucket can.
    """
    parts = []
    for level, names in enumerate(zip(*paths, strict=True)):
        is_shared = len(set(names)) == 1
        is_date = level >= named_depth and _DATED.search(names[0])
        parts.append(glob.escape(names[0]) if is_shared and not is_date else "*")
    return parts


def _watch_patterns(runs: list[Path], base: Path, given: Path) -> list[str]:
    """Returns globs that match these runs, and those that the same sweep will add.

    They have a `*` for each run's own name, since a sweep may have only one run so far, and wherever runs at the same
    depth under the same top folder differ.
    """
    named_depth = len(Path(run_name(given, base)).parts)
    alike = defaultdict(list)
    for run in runs:
        parts = Path(run_name(run, base)).parts or (".",)
        alike[len(parts), parts[0]].append(parts)
    patterns = []
    for (depth, top), paths in alike.items():
        if depth > 1 and runs != [given]:
            between = _shared_parts(paths, named_depth)[1:-1]
            patterns.append(shown(Path(glob.escape(top), *between, "*")))
        else:
            patterns.append(shown(Path(*paths[0])))
    # Folders such as `run1` and `run2` become `run*`.
    numbered = {re.sub(r"\d.*", "*", glob.escape(pattern)) for pattern in patterns}
    is_one_series = len(patterns) > 1 and len(numbered) == 1 and all("/" not in pattern for pattern in patterns)
    if is_one_series and numbered != {"*"}:
        return list(numbered)
    return sorted(patterns)


def _requires_only(function: ast.FunctionDef, allowed: Collection[str]) -> bool:
    """Returns whether every parameter without a default is among the allowed names."""
    required_count = len(function.args.args) - len(function.args.defaults)
    required = function.args.args[:required_count]
    named = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    required += [parameter for parameter, default in named if default is None]
    return {parameter.arg for parameter in required} <= set(allowed)


def _is_builder(node: ast.stmt) -> bool:
    """Returns whether a statement defines a function that is named like a builder, and that we could call."""
    if not isinstance(node, ast.FunctionDef) or not _BUILDER.fullmatch(node.name):
        return False
    return _requires_only(node, PARAMETERS)


def _is_plain_module(node: ast.stmt) -> bool:
    """Returns whether a statement defines a PyTorch or Lightning module that can be made without arguments."""
    if not isinstance(node, ast.ClassDef) or not any(_MODULE.search(ast.unparse(base)) for base in node.bases):
        return False
    constructors = (each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__")
    return all(_requires_only(each, ["self"]) for each in constructors)


def _find_builder(files: list[Path], base: Path) -> str | None:
    """Returns "file.py:name" for the first builder function in these files, or else for their only plain module."""
    modules = []
    for path in files:
        if path.suffix != ".py":
            continue
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.parse(path.read_bytes()).body:
                reference = f"{run_name(path, base)}:{getattr(node, 'name', '')}"
                if _is_builder(node):
                    return reference
                if _is_plain_module(node):
                    modules.append(reference)
    return modules[0] if len(modules) == 1 else None


def _add_label(draft: Draft, table: Path) -> None:
    """Sets `label` to the column of a CSV file that has a usual name for labels, or else to its last column."""
    from orchestrator.evaluation.data.files.csv_layout import find_layout

    header = []
    with suppress(OrchestratorError, UnicodeError):
        header = find_layout(table, None, None).header or []
    label = next((name for name in header if name.lower() in ("y", "label", "target", "class")), None)
    if label:
        draft.set("label", label)
    else:
        draft.set("label", -1, "check that the last column holds the labels")


def _add_data(draft: Draft, files: list[Path], base: Path, *, has_labels: bool = True) -> Path | None:
    """Sets `data` to what looks most like validation data, and returns that file or folder if there is one."""
    well_named, found = find_data(files, base)
    if not found:
        to_do = 'name the validation data: an .npz with x and y, a table, or "file.py:function"'
        draft.set("data", "data/valid.npz", to_do)
        return None
    chosen = well_named[0] if well_named else found[0]
    doubt = None
    if not well_named and len(found) > 1:
        doubt = f"check this choice among {short_list(path.name for path in found)}"
    draft.set("data", run_name(chosen, base), doubt)
    if chosen.suffix in (".csv", ".tsv") and has_labels and not sources.traits_of(chosen).is_remote:
        _add_label(draft, chosen)
    return chosen


def _language_metrics(task: str, data: Path | None) -> list[str]:
    """Returns the metrics that suit a language model on this data. Text metrics need their extra."""
    has_text_metrics = find_spec("sacrebleu") is not None
    if task == "pair":
        return ["chrf", "bleu", "rouge_l", "loss"] if has_text_metrics else ["loss", "exact_match"]
    if task == "masked":
        return ["loss", "accuracy"]
    columns = set(column_names(data)) if data else set()
    if "input_ids" not in columns and ("messages" in columns or {"prompt", "completion"} <= columns):
        return ["loss", "chrf", "exact_match"] if has_text_metrics else ["loss", "exact_match"]
    return ["perplexity"]


def _seems_to_classify(contents: "Contents", data: Path | None) -> bool:
    """Guesses whether the model is a classifier, from the labels in an .npz file or else from its output's shape."""
    import numpy as np

    with suppress(OSError, ValueError, KeyError, TypeError):
        if data and data.suffix == ".npz":
            with np.load(data, allow_pickle=False) as arrays:
                labels = arrays["y"][:1000]
            if (labels != np.round(labels)).any():
                return False
            if labels.min() >= 0 and labels.max() <= 1:
                return True
    shape = contents.outputs[0].shape if contents.outputs else None
    return shape is None or (len(shape) > 1 and shape[-1] != 1)


def _keras_backend(contents: "Contents", files: list[Path]) -> str | None:
    """Returns the back end other than TensorFlow that a Keras model seems to need, or None.

    A model that is made of Keras's own layers alone needs none.
    """
    if "keras" not in contents.format.lower() or (contents.has_architecture and not contents.problem):
        return None
    for name, signs in _SIGNS_OF_A_BACKEND.items():
        if re.search(signs, contents.problem or "") or os.environ.get("KERAS_BACKEND") == name:
            return name
    for path in files:
        if path.suffix != ".py":
            continue
        with suppress(OSError):
            code = path.read_text(errors="replace")
            for name, signs in _SIGNS_OF_A_BACKEND.items():
                if _USES_KERAS.search(code) and re.search(signs, code, re.MULTILINE):
                    return name
    return None


def _add_model(draft: Draft, contents: "Contents", files: list[Path], base: Path) -> None:
    """Sets the keys that a job needs in order to load this checkpoint's model."""
    if backend := _keras_backend(contents, files):
        draft.set("keras_backend", backend)
    if not contents.has_architecture:
        if builder := _find_builder(files, base):
            draft.set("model", builder)
        else:
            to_do = "the checkpoints hold only weights, so write a function that returns the model"
            draft.set("model", "model.py:build", to_do)
    elif contents.problem and "trust" in contents.problem:
        draft.set("trust", True, contents.problem, commented=True)
    elif contents.problem:
        draft.set("imports", ["layers.py"], contents.problem, commented=True)
    elif problem := contents.explain_unclear_endpoints():
        key = "output" if "`output`" in problem else "inputs"
        ports = contents.outputs if key == "output" else contents.inputs
        example = ports[0].name if ports else "name:0"
        draft.set(key, example, problem, commented=not problem.startswith("set `output`"))


def _add_watch(draft: Draft, folders: list[Path], base: Path, given: Path, unwanted: set[Path]) -> None:
    """Sets `watch`, and `subfolders` if needed, to find the checkpoints in these folders, and none in the unwanted."""
    run_by_folder = {folder: _run_of(folder, base, folders) for folder in folders}
    runs = list(dict.fromkeys(run_by_folder.values()))
    patterns = _watch_patterns(runs, base, given)
    if any(
        Path(run_name(folder, base)).match(pattern) for folder in unwanted for pattern in patterns if "*" in pattern
    ):
        patterns = sorted(glob.escape(run_name(run, base)) for run in runs)
    draft.set("watch", patterns[0] if len(patterns) == 1 else patterns)
    subfolders = {folder.name for folder, run in run_by_folder.items() if folder != run}
    if subfolders:
        draft.set("subfolders", sorted(subfolders))


def _add_job_keys(draft: Draft, checkpoint: Path, files: list[Path], base: Path) -> None:
    """Opens a checkpoint, and sets the keys that would score it: its environment, or its data, model and metrics."""
    with open_checkpoint(checkpoint, plain_job(), base) as opened:
        contents = opened.contents
        draft.lines.insert(0, f"# The newest checkpoint's format: {contents.format}.")
        if contents.usual_keys.get("kind") == "episodes":
            draft.set("kind", "episodes")
            draft.set("env", "CartPole-v1", 'name the environment that the agent was trained in, or "file.py:function"')
            return
        metrics = contents.usual_keys.get("metrics")
        data = _add_data(draft, files, base, has_labels=not contents.language_task)
        _add_model(draft, contents, files, base)
        if contents.language_task:
            metrics = _language_metrics(contents.language_task, data)
        elif not metrics:
            metrics = ["accuracy"] if _seems_to_classify(contents, data) else ["mae", "rmse"]
    if contents.has_loss and len(contents.outputs) == 1:
        metrics = [*metrics, "loss"]
    draft.set("metrics", metrics)


def draft_config(directory: Path, base: Path) -> Draft:
    """Drafts a config with one job for the checkpoints under a directory. `base` is the config's own folder."""
    walked = list(_walk(directory))
    newest = {}
    for folder, _ in walked:
        if candidate := newest_checkpoint(folder):
            newest[folder] = candidate
    bases = base_models(newest, base)
    newest = {folder: candidate for folder, candidate in newest.items() if folder not in bases}
    files = []
    for folder, names in (*_walk(base), *walked):
        files += [folder / name for name in names]
    files = list(dict.fromkeys(files))
    draft = Draft()
    if not newest:
        watch = "runs/*" if directory == base else run_name(directory, base)
        notes = (unknown_format_note(run_name(folder, base), names) for folder, names in walked)
        nothing = f"no checkpoint was found in {shown(directory)}; check that the trainer saves here"
        draft.set("watch", watch, next(filter(None, notes), nothing))
        _add_data(draft, files, base)
        draft.set("metrics", ["accuracy"])
        return draft
    folders = sorted(newest, key=lambda folder: -newest[folder].modified)
    _add_watch(draft, folders, base, directory, set(bases.values()))
    _add_job_keys(draft, folders[0] / newest[folders[0]].name, files, base)
    return draft
