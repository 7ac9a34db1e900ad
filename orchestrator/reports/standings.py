"""Works out the leaderboard's intervals, ties and settings, in the form in which they are stored for the views."""

from dataclasses import asdict

from orchestrator.reports.study import settings_of, study_of
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read.jobs import version_in_use
from orchestrator.store.read.leaderboard import Standings, has_examples, ranking_of


def standings_of(db: Reader, job: str) -> Standings:
    """Returns what the job is ranked by, its settings, and a row for each run if there is a record of examples."""
    ranking = ranking_of(db, job)
    standings = Standings(job, version_in_use(db, job), ranking)
    if ranking is None:
        standings.members = {setting.name: setting.runs for setting in settings_of(db, job).settings}
        return standings
    study = study_of(db, job, ranking)
    standings.settings = list(map(asdict, study.rows))
    standings.members = {setting.name: setting.runs for setting in study.settings}
    if has_examples(db, job, ranking):
        # This imports NumPy, which a daemon with other jobs does without.
        from orchestrator.reports.leaderboard import rank_runs

        standings.runs = list(map(asdict, rank_runs(db, job, ranking)))
    return standings
