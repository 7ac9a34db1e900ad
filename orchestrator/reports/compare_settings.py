"""Compares two settings, A and B, across their seeds."""

import math
from collections import defaultdict
from dataclasses import dataclass

from orchestrator.analysis import seeds
from orchestrator.analysis.intervals import Interval
from orchestrator.config.ranking import Ranking
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.formatting import metric_label
from orchestrator.reports.compare import Comparison, mode_of, verdict_of
from orchestrator.reports.study import SettingStanding, Study, notes_on_members, study_of
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, leaderboard
from orchestrator.store.read.evaluations import Evaluation


@dataclass(frozen=True)
class SettingComparison(Comparison):
    """One metric's mean over the runs of both settings, with Welch's test of the difference."""

    p: float | None = None
    # These are for agents: each setting's interquartile mean, and how often a run of A beats a run of B.
    iqm_a: float | None = None
    iqm_b: float | None = None
    a_beats_b: float | None = None


def _scores_at_best(db: Reader, row: SettingStanding) -> dict[tuple[str, str], list[float]]:
    """Returns the scores of each run's best checkpoint, for the metrics in which all of them have a finite one."""
    by_name = defaultdict(list)
    for member in row.members:
        if member.evaluation_id is not None:
            for name, value in evaluations.scores(db, member.evaluation_id).items():
                by_name[name].append(value)
    return {name: each for name, each in by_name.items() if len(each) == row.runs and all(map(math.isfinite, each))}


def _compare(label: str, a: list[float], b: list[float], mode: str | None, *, is_of_agents: bool) -> SettingComparison:
    test = seeds.welch(a, b)
    interval = Interval(test.difference, test.low, test.high, len(a) + len(b), "Welch") if test else None
    figures = {"p": test.p if test else None}
    if is_of_agents:
        figures["iqm_a"] = seeds.interquartile_mean(a)
        figures["iqm_b"] = seeds.interquartile_mean(b)
        if mode:
            figures["a_beats_b"] = seeds.chance_of_beating(a, b) if mode == "max" else seeds.chance_of_beating(b, a)
    mean_a = seeds.spread_of(a).mean
    mean_b = seeds.spread_of(b).mean
    return SettingComparison(label, mean_a, mean_b, interval, verdict_of(interval, mode), **figures)


def compare_settings(
    db: Reader, study: Study, ranking: Ranking, a: SettingStanding, b: SettingStanding
) -> list[SettingComparison]:
    """Returns a comparison for each metric, taken at each run's best checkpoint. The ranking's metric comes first.

    Raises OrchestratorError if the two are one setting, or if one has no score.
    """
    if a is b:
        raise OrchestratorError(
            f"A and B are both of the setting {a.setting}, so they differ only by the luck of their seeds; "
            "compare their checkpoints without --settings"
        )
    for row in (a, b):
        if not row.runs:
            raise OrchestratorError(f"no run of the setting {row.setting} has a finite score")
    of_a = _scores_at_best(db, a)
    of_b = _scores_at_best(db, b)
    names = sorted((name for name in of_a if name in of_b), key=lambda name: name != (ranking.dataset, ranking.metric))
    return [
        _compare(
            metric_label(*name), of_a[name], of_b[name], mode_of(name[1], ranking), is_of_agents=study.is_of_agents
        )
        for name in names
    ]


def choose_job(db: Reader, texts: list[str], job: str | None) -> str:
    """Returns the one job whose settings are meant. Raises OrchestratorError if there may be several."""
    named = [evaluations.find(db, text, job).job for text in texts if evaluations.is_evaluation_name(text)]
    jobs = list(dict.fromkeys(named)) or leaderboard.ranked_jobs(db, job)
    if len(jobs) > 1:
        raise OrchestratorError(f"settings are compared within one job; pass --job with one of {short_list(jobs)}")
    return jobs[0]


def find_setting(db: Reader, study: Study, text: str, job: str) -> SettingStanding:
    """Returns the setting that the user has named by itself, by one of its runs, or by one of their evaluations."""
    run = evaluations.find(db, text, job).run if evaluations.is_evaluation_name(text) else text.rstrip("/")
    found = study.setting_of(run) or next((row for row in study.rows if row.setting == text), None)
    if found is None:
        names = short_list([row.setting for row in study.rows], 12, "; ")
        raise OrchestratorError(f"{text!r} names no evaluation, run or setting of {job}; its settings are {names}")
    return found


def describe_settings_of(db: Reader, a: Evaluation, b: Evaluation) -> str | None:
    """Returns what can be said of the settings behind two checkpoints, or None if they are of one run or two jobs."""
    if a.run == b.run or a.job != b.job:
        return None
    ranking = leaderboard.ranking_of(db, a.job)
    study = study_of(db, a.job, ranking) if ranking else Study()
    setting_a = study.setting_of(a.run)
    setting_b = study.setting_of(b.run)
    if setting_a and setting_a is setting_b:
        return f"Both are seeds of the setting {setting_a.setting}, so any gap between them is training's luck."
    test = seeds.welch(setting_a.scores, setting_b.scores) if setting_a and setting_b else None
    if not (test and ranking and setting_a and setting_b):
        return "With one seed of a setting, training's own luck is unmeasured, so neither is shown to be better."
    if test.low <= 0 <= test.high:
        verdict = f"the seeds cannot tell {setting_a.setting} from {setting_b.setting}"
    else:
        better = setting_a if ranking.merit(test.difference) > 0 else setting_b
        verdict = f"{better.setting} is the better one"
    notes = short_list(notes_on_members(setting_a) + notes_on_members(setting_b), 3, "; ")
    doubt = f", but {notes}" if notes else ""
    return f"As to their settings, {verdict} in {setting_a.label} (p = {test.p:.2g}){doubt}. See --settings."
