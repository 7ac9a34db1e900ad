"""Finds what an evaluation recorded: its tensors and its examples."""

import os
from pathlib import Path

import numpy as np

from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir
from orchestrator.reports.episode_errors import episode_id, info_columns
from orchestrator.reports.errors import choose_dataset, columns_of, no_record_error
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.runtime.dumps import Dump
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations, example_records


def find_artifact(state: StateDir, evaluation: str, name: str) -> Path | None:
    """Returns the path of an evaluation's artifact of that name, or None if it has none."""
    with open_database(state) as db:
        path = evaluations.artifacts(db, evaluations.find(db, evaluation).id).get(name)
    return state.root / path if path else None


def require_dump(state: StateDir, evaluation: str) -> Dump:
    """Returns the tensors that an evaluation recorded. Raises OrchestratorError if it recorded none."""
    path = find_artifact(state, evaluation, "dump")
    if path is None:
        raise OrchestratorError(
            f"evaluation {evaluation} recorded no tensors; "
            'add dump = ["REGEX"] to its job, and later evaluations will. '
            "`orchestrator eval CHECKPOINT --artifacts DIR` records one now"
        )
    return Dump(path)


def open_dump(
    evaluation: int | str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] = "orchestrator.toml",
    state_dir: str | os.PathLike[str] | None = None,
) -> Dump:
    """Returns the tensors that `dump` recorded, given an evaluation's id or name, or the path of a `dump.npz`."""
    if str(evaluation).endswith(".npz"):
        return Dump(Path(str(evaluation)))
    state = locate_state(Path(config), Path(state_dir) if state_dir else None)
    return require_dump(state, str(evaluation))


def examples(
    evaluation: int | str,
    *,
    job: str | None = None,
    dataset: str | None = None,
    config: str | os.PathLike[str] = "orchestrator.toml",
    state_dir: str | os.PathLike[str] | None = None,
) -> dict[str, np.ndarray]:
    """Returns what an evaluation recorded of each example, as columns in the order of its saved predictions."""
    state = locate_state(Path(config), Path(state_dir) if state_dir else None)
    with open_database(state) as db:
        found = evaluations.find(db, str(evaluation), job)
        statistics = ScoreStatistics(db, found.job)
        if recorded := statistics.examples(found.id, choose_dataset(db, found, dataset)):
            return {name: values.copy() for name, values in columns_of(recorded, statistics).items()}
        episodes = example_records.episodes(db, found.id)
        if not episodes:
            raise no_record_error(found)
        info = info_columns(db, found.id)
    ids = np.array([episode_id(episode) for episode in episodes])
    rewards = np.array([episode["reward"] for episode in episodes], float)
    lengths = np.array([episode["length"] for episode in episodes], float)
    return info | {"id": ids, "seed": ids, "reward": rewards, "length": lengths}
