"""Reads each run's hyperparameters. A restarted run may have others, so every state of its file is kept."""

import json
from typing import Any

from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.store.connection.reader import Reader

_OF_RUN = "FROM _hyperparameters h JOIN _runs r ON r.id = h.run_id WHERE r.name = ? AND h.file = ?"
# A trainer may write its first checkpoint a moment before its settings.
_LEEWAY_SECONDS = 0.05


def of_run(db: Reader, run: str, file: str | None, at: float | None = None) -> Hyperparameters | None:
    """Returns the run's hyperparameters as they were at that time, or the first that came if it had none yet.

    Without a time, it returns the newest. `file` is the job's key `hyperparameters`.
    """
    was_there = f"since <= coalesce(? + {_LEEWAY_SECONDS}, since)"
    query = f"SELECT document {_OF_RUN} ORDER BY iif({was_there}, h.id, -h.id) DESC LIMIT 1"
    text = db.value(query, run, file or "", at)
    return Hyperparameters.from_json(text) if text else None


def shown_by_run(db: Reader, file: str | None) -> dict[str, dict[str, Any]]:
    """Returns each run's newest hyperparameters, as users see them."""
    query = "SELECT r.name, shown FROM _hyperparameters h JOIN _runs r ON r.id = h.run_id WHERE file = ? ORDER BY h.id"
    return {run: json.loads(text) for run, text in db.pairs(query, file or "").items()}
