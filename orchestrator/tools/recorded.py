"""Finds what an evaluation recorded: its tensors and its examples."""

import os
from pathlib import Path

import numpy as np

from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir
from orchestrator.reports.errors import choose_dataset, columns_of, no_record
from orchestrator.reports.evidence import ScoreStatistics
from orchestrator.runtime.dumps import Dump
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations, example_records


def find_artifact(state: StateDir, evaluation: str, name: str) -> Path | None:
    with open_database(state) as db:
        path = evaluations.artifacts(db, evaluations.find(db, evaluation).id).get(name)
    return state.root / path if path else None


def dump_in(state: StateDir, evaluation: str) -> Dump:
    if (path := find_artifact(state, evaluation, "dump")) is None:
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
    """The tensors that `dump` recorded, by an evaluation's id or name, or by the path of a `dump.npz`."""
    if str(evaluation).endswith(".npz"):
        return Dump(Path(str(evaluation)))
    return dump_in(locate_state(Path(config), Path(state_dir) if state_dir else None), str(evaluation))


def examples(
    evaluation: int | str,
    *,
    job: str | None = None,
    dataset: str | None = None,
    config: str | os.PathLike[str] = "orchestrator.toml",
    state_dir: str | os.PathLike[str] | None = None,
) -> dict[str, np.ndarray]:
    """What an evaluation recorded of each example, as columns. Their order is that of its saved predictions."""
    with open_database(locate_state(Path(config), Path(state_dir) if state_dir else None)) as db:
        found = evaluations.find(db, str(evaluation), job)
        evidence = ScoreStatistics(db, found.job)
        if recorded := evidence.examples(found.id, choose_dataset(db, found, dataset)):
            return {name: values.copy() for name, values in columns_of(recorded, evidence).items()}
        if not (episodes := example_records.episodes(db, found.id)):
            raise no_record(found)
    ids = np.array([each["episode"] if each["seed"] is None else each["seed"] for each in episodes])
    return {"id": ids, "seed": ids} | {
        name: np.array([each[name] for each in episodes], float) for name in ("reward", "length")
    }
