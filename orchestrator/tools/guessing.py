"""Tells, for `init`, which of a project's files are its validation data, and which of its models are only bases."""

import json
import re
from contextlib import suppress
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.formats.transformers import ADAPTER_CONFIG, ARGUMENTS, CONFIG, WEIGHTS
from orchestrator.config.ranking import is_for_choosing
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import absolute

_TABLE = re.compile(r"\.(npz|parquet|(csv|tsv|jsonl|ndjson)(\.gz)?)$")
# Most JSON files are no data, so one counts only under a name for validation data.
_JSON = re.compile(r"\.json(\.gz)?$")
_NOT_DATA = re.compile(r"train|(?<![a-z])log|history|results|predictions")
# Validation data is more likely under the first of these names than under the later.
_DATA_NAMES = ("val", "dev", "eval", "test")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp")


def _data_holding(path: Path) -> Path | None:
    """Returns the file itself if it is data, or the folder of data that it is a part of, or None."""
    folder = path.parent
    if path.name == "state.json" and (folder / "dataset_info.json").exists():
        return folder
    if path.suffix == ".parquet" and is_for_choosing(folder.name):
        return folder
    if path.suffix.lower() in _IMAGE_SUFFIXES and is_for_choosing(folder.parent.name):
        return folder.parent
    is_named_json = _JSON.search(path.name) and any(map(is_for_choosing, re.split(r"[^a-zA-Z]", path.name)))
    return path if is_named_json or _TABLE.search(path.name) else None


def find_data(files: list[Path], base: Path) -> tuple[list[Path], list[Path]]:
    """Returns the data that is named for validation, the likeliest first, and then all that may be such data."""
    found = [path for path in dict.fromkeys(map(_data_holding, files)) if path and not _NOT_DATA.search(path.name)]
    found = [path for path in found if path.parent == base or path.parent.name != "train"]
    by_name = [path for word in _DATA_NAMES for path in found if word in path.name.lower()]
    by_folder = [path for path in found if is_for_choosing(path.parent.name)]
    return by_name + by_folder, found


def column_names(data: Path) -> list[str]:
    """Returns the names of a table's columns, or none if it cannot be read as a table here."""
    from orchestrator.config.jobs import DatasetJob
    from orchestrator.evaluation.data import table_names

    with suppress(OrchestratorError, OSError, ValueError):
        return table_names(str(data), DatasetJob.model_construct(), data.parent)
    return []


def _folder_of(run: Path, candidate: Candidate) -> Path:
    return run / candidate.name if candidate.grouping == FOLDER else run


def _base_named_in(folder: Path, base: Path) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return absolute(
            json.loads((sources.locate(folder) / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"], base
        )
    return None


def base_models(newest: dict[Path, Candidate], base: Path) -> dict[Path, Path]:
    """Returns the folders whose newest checkpoint is only a model that others were tuned from, each with that model's.

    Those are the models that an adapter names, and beside the Trainer's checkpoints any that it has not written.
    """
    folders = {run: _folder_of(run, candidate) for run, candidate in newest.items()}
    named = {_base_named_in(folder, base) for folder in folders.values()}

    def has(folder: Path, *names: str) -> bool:
        return any((sources.locate(folder) / name).exists() for name in names)

    trained = [folder for folder in folders.values() if has(folder, ARGUMENTS)]
    return {
        run: folder
        for run, folder in folders.items()
        if folder in named or (trained and folder not in trained and has(folder, CONFIG) and has(folder, *WEIGHTS))
    }
