"""Ranks a job's settings by the mean of their runs' best scores, and says in words which is better."""

import time
from dataclasses import dataclass, field

from orchestrator.analysis import seeds
from orchestrator.analysis.settings import Grouping, Setting, group_runs
from orchestrator.config.metric_names import EPISODES
from orchestrator.config.ranking import Ranking
from orchestrator.core.errors import short_list
from orchestrator.core.formatting import counted, metric_label
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import hyperparameters, jobs, leaderboard, studies
from orchestrator.store.read.job_summary import summary_of
from orchestrator.store.read.leaderboard import Leader
from orchestrator.store.read.studies import RunProgress

# A run that has not reached this share of its furthest sibling's steps is unfinished.
_NEARLY_AS_FAR = 0.9
_LIVE_SECONDS = 3600
_MOST_NAMED = 3


@dataclass(frozen=True)
class Member:
    """One run of a setting, at its best checkpoint if it has a finite score. `note` says what is amiss with it."""

    run: str
    value: float | None
    evaluation_id: int | None
    note: str | None


@dataclass
class SettingStanding:
    """A setting's row on the leaderboard. `runs` counts those of its members that have a finite score.

    `tied` says whether the seeds cannot tell it from the first setting, and is None without a test.
    """

    job: str
    rank: int
    setting: str
    runs: int
    metric: str
    dataset: str
    members: list[Member]
    mean: float | None = None
    std: float | None = None
    low: float | None = None
    high: float | None = None
    tied: bool | None = None
    # These two are for agents: the interquartile mean, and how often one of its runs beats one of the first setting's.
    iqm: float | None = None
    beats_first: float | None = None

    @property
    def scores(self) -> list[float]:
        return [member.value for member in self.members if member.value is not None]

    @property
    def label(self) -> str:
        return metric_label(self.dataset, self.metric)


@dataclass
class Study:
    """A job's settings, the best first."""

    rows: list[SettingStanding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    is_of_agents: bool = False

    @property
    def has_seeds(self) -> bool:
        """Whether some setting has several runs."""
        return any(len(row.members) > 1 for row in self.rows)

    @property
    def settings(self) -> list[Setting]:
        return [Setting(row.setting, [member.run for member in row.members]) for row in self.rows]

    def setting_of(self, run: str) -> SettingStanding | None:
        return next((row for row in self.rows if any(member.run == run for member in row.members)), None)


def settings_of(db: Reader, job: str) -> Grouping:
    """Returns the settings of the runs that the job's current version knows, with or without scores."""
    summary = summary_of(db, job)
    shown = hyperparameters.shown_by_run(db, summary.hyperparameters)
    return group_runs(
        {track.run: shown.get(track.run, {}) for track in jobs.current_tracks(db, job=job)}, summary.setting
    )


def _note_on(progress: RunProgress, leader: Leader | None, furthest: int, furthest_of_all: int) -> str | None:
    """Returns why a run's best score may not be what its training could give, or None if nothing is amiss."""
    if leader is None:
        if progress.has_diverged:
            return "diverged, and has no score"
        return "failed to be scored" if progress.has_failed_last else "has no score yet"
    if progress.has_diverged:
        return "diverged, and counts with its best score before that"
    if progress.has_failed_last:
        return "failed to be scored at its last checkpoint"
    if progress.step is not None and not progress.has_ended:
        if progress.step < _NEARLY_AS_FAR * furthest:
            return f"is unfinished or stopped early, at step {progress.step} of {furthest}"
        # Another setting may simply take more steps, so that counts only while this run is still saving.
        is_live = time.time() - (progress.saved_at or 0) < _LIVE_SECONDS
        if is_live and progress.step < _NEARLY_AS_FAR * furthest_of_all:
            return f"may be unfinished: it is at step {progress.step}, and another setting at {furthest_of_all}"
    return "has checkpoints that wait to be scored" if progress.has_waiting else None


def _members_of(setting: Setting, progress: dict[str, RunProgress], leaders: dict[str, Leader]) -> list[Member]:
    furthest = max(progress[run].step or 0 for run in setting.runs)
    furthest_of_all = max(each.step or 0 for each in progress.values())
    members = []
    first_with: dict[str, str] = {}
    for run in setting.runs:
        leader = leaders.get(run)
        note = _note_on(progress[run], leader, furthest, furthest_of_all)
        weights = progress[run].weights
        if not note and weights and first_with.setdefault(weights, run) != run:
            note = f"has the very weights of {first_with[weights]}, so check that the trainer uses its seed"
        members.append(
            Member(run, leader.value, leader.evaluation_id, note) if leader else Member(run, None, None, note)
        )
    return members


def _rank(rows: list[SettingStanding], ranking: Ranking, *, is_of_agents: bool) -> None:
    """Sorts the rows, and fills in their ranks and their figures. Those without any score come last."""
    for row in rows:
        if row.scores:
            row.mean, row.std, row.low, row.high = seeds.spread_of(row.scores)
    rows.sort(key=lambda row: (row.mean is None, -ranking.merit(row.mean or 0)))
    contestants = sum(row.mean is not None for row in rows)
    for rank, row in enumerate(rows, start=1):
        first = rows[0]
        row.rank = rank
        row.tied = seeds.is_tied(first.scores, row.scores, contestants)
        if is_of_agents and row.scores:
            row.iqm = seeds.interquartile_mean(row.scores)
            merits = [list(map(ranking.merit, each.scores)) for each in (row, first)]
            row.beats_first = None if row is first else seeds.chance_of_beating(*merits)


def study_of(db: Reader, job: str, ranking: Ranking) -> Study:
    """Returns the job's settings with their ranks. Every run is a member of one."""
    grouping = settings_of(db, job)
    progress = {each.run: each for each in studies.progress_of_runs(db, job, ranking)}
    leaders = {leader.run: leader for leader in leaderboard.leaders(db, job, ranking)}
    rows = []
    for setting in grouping.settings:
        members = _members_of(setting, progress, leaders)
        runs = sum(member.value is not None for member in members)
        rows.append(SettingStanding(job, 0, setting.name, runs, ranking.metric, ranking.dataset, members))
    is_of_agents = summary_of(db, job).kind == "episodes" or ranking.metric in EPISODES
    _rank(rows, ranking, is_of_agents=is_of_agents)
    return Study(rows, grouping.doubts, is_of_agents)


def _verdict_on_first(rows: list[SettingStanding]) -> str:
    first, *others = rows
    if all(row.runs <= 1 for row in rows):
        return (
            "With one seed of each setting, training's own luck is unmeasured, so none is shown to be better. "
            "If some runs do differ only in their seed, list what makes a setting in `setting`."
        )
    if not others:
        return f"{first.setting} is the only setting, so its runs differ by luck alone."
    if first.runs == 1:
        return f"{first.setting} has the best mean, but only one seed, so it is not shown to be better."
    tied = [row.setting for row in others if row.tied]
    untested = sum(row.tied is None for row in others)
    sentences = [f"{first.setting} has the best mean."]
    if tied:
        sentences.append(f"The seeds cannot tell it from {short_list(tied, _MOST_NAMED, '; ')}.")
    if untested:
        sentences.append(f"There is no test against {counted(untested, 'setting')} with fewer than two scored seeds.")
    if not tied and not untested:
        sentences.append("It is better than every other, beyond the luck of seeds.")
    return " ".join(sentences)


def describe_study(study: Study) -> str:
    """Returns sentences that say which setting is better, and how sure that is."""
    if not any(row.runs for row in study.rows):
        return "No setting has a score yet."
    sentences = [_verdict_on_first(study.rows)]
    noted = [member for row in study.rows for member in row.members if member.note]
    if noted and study.has_seeds:
        sentences.append(f"Read that with care, since something is amiss with {counted(len(noted), 'run')}.")
    sentences += [doubt if doubt.endswith("?") else f"{doubt}." for doubt in study.doubts[:_MOST_NAMED]]
    return " ".join(sentences)


def notes_on_members(row: SettingStanding) -> list[str]:
    """Returns a line for each of a setting's runs that diverged or is unfinished."""
    return [f"{member.run} {member.note}" for member in row.members if member.note]


def runs_cell(row: SettingStanding) -> str:
    """Returns how many of a setting's runs have a score, and out of how many if some have none."""
    return str(row.runs) if row.runs == len(row.members) else f"{row.runs} of {len(row.members)}"
