"""Works out the leaderboard's intervals and ties, in the form in which they are stored for the views."""

from dataclasses import asdict
from typing import Any

from orchestrator.config.ranking import Ranking
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read.leaderboard import has_examples, ranking_of


def standings_of(db: Reader, job: str) -> tuple[Ranking | None, list[dict[str, Any]]]:
    """Returns what the job is ranked by, and a row for each run. There are no rows without a record of examples."""
    ranking = ranking_of(db, job)
    if ranking is None or not has_examples(db, job, ranking):
        return ranking, []
    # This imports NumPy, which a daemon with other jobs does without.
    from orchestrator.reports.leaderboard import rank_runs

    return ranking, list(map(asdict, rank_runs(db, job, ranking)))
