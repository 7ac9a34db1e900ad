"""Reads the folders that the library `datasets` writes with `save_to_disk`, without that library."""

import json
from pathlib import Path

from orchestrator.config.jobs import DatasetJob
from orchestrator.config.ranking import is_for_choosing
from orchestrator.core.errors import JobError, describe, short_list
from orchestrator.evaluation.data.files.tables import TableOpener
from orchestrator.evaluation.data.source import Opener

_STATE = "state.json"
_SPLITS = "dataset_dict.json"


def is_saved_dataset(folder: Path) -> bool:
    return (folder / _SPLITS).is_file() or ((folder / _STATE).is_file() and any(folder.glob("*.arrow")))


def split_to_score(folder: Path) -> Path:
    """Returns the folder itself, or that of its validation split. Raises JobError if that is not clear."""
    if not (folder / _SPLITS).is_file():
        return folder
    splits = json.loads((folder / _SPLITS).read_bytes())["splits"]
    usual = list(filter(is_for_choosing, splits))
    if len(usual) != 1:
        raise JobError(f"it has the splits {short_list(splits)}; name the folder of the one to score in `data`")
    return folder / usual[0]


def opener(folder: Path, job: DatasetJob) -> Opener:
    # Arrow takes time and memory to load, which other jobs are spared.
    import pyarrow as pa

    from orchestrator.evaluation.data.files.arrow_tables import LoadedTable

    try:
        folder = split_to_score(folder)
        # The folder may also hold what the library has cached of it.
        names = [Path(each["filename"]).name for each in json.loads((folder / _STATE).read_bytes())["_data_files"]]
        shards = [pa.ipc.open_stream(pa.memory_map(str(folder / name))).read_all() for name in names]
        table = pa.concat_tables(shards)
    except (OSError, ValueError, LookupError, pa.ArrowException) as error:
        raise JobError(f"it is no whole folder of `save_to_disk`; save it again: {describe(error)}") from None
    return TableOpener(LoadedTable(table), job)
