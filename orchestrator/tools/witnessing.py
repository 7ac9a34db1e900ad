"""Sets one checkpoint's scores beside what its trainer logged, for `check`, which has no database to go by."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from orchestrator.analysis.health import witness
from orchestrator.analysis.health.witness import Testimony
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.analysis.trainer_curves import LoggedPoint, Place, TrainerCurve
from orchestrator.checkpoints import formats, sources
from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.listing import list_run
from orchestrator.checkpoints.logs.base import Bookmark
from orchestrator.checkpoints.logs.finding import LogPlaces
from orchestrator.checkpoints.logs.reading import read_news
from orchestrator.checkpoints.steps import epoch_in_name, resolve_step
from orchestrator.config.jobs import Job
from orchestrator.config.ranking import choose_ranking_set
from orchestrator.config.schema import Config
from orchestrator.protocol.messages import Result


def _validation_curves(places: LogPlaces) -> list[TrainerCurve]:
    """Reads a run's logs to their ends, and returns the curves that can be compared with our scores."""
    bookmarks: dict[str, Bookmark] = {}
    points = defaultdict(list)
    has_more = True
    while has_more:
        news = read_news(places, bookmarks)
        has_more = news.has_more
        for log in news.logs:
            bookmarks[log.key] = log.bookmark
            names = {value.metric for value in log.values}
            wanted = {name for name in names if witness.our_name_for(TrainerCurve(name, log.source, []))}
            for value in log.values:
                if value.metric in wanted:
                    points[value.metric, log.source].append(LoggedPoint(value.step, value.epoch, value.value))
    return [TrainerCurve(metric, source, logged) for (metric, source), logged in points.items()]


class Witness:
    """What the trainer of one checkpoint has logged. `runs` are all the directories that the job watches."""

    def __init__(self, config: Config, job: Job, runs: list[Path], directory: Path, candidate: Candidate) -> None:
        self._job = job
        self._curves: list[TrainerCurve] = []
        if job.trainer_logs is False:
            return
        run = sources.locate(directory)
        candidates = list_run(run, job.subfolders, lambda _: False).candidates.values()
        folders = sorted((each for each in candidates if each.grouping == FOLDER), key=lambda each: each.modified)
        places = LogPlaces(directory, tuple(folder.name for folder in folders), frozenset([config.state.root, *runs]))
        sibling = next((other for other in runs if other != directory), None)
        self._curves = _validation_curves(
            replace(places, patterns=tuple(job.trainer_logs), base=config.base, sibling=sibling)
        )
        if self._curves:
            metadata = formats.examine(run, candidate, accept_foreign=not job.loads_models)
            step = resolve_step(job.step, candidate.name, metadata.stored_step).number
            self._place = Place(step, epoch_in_name(candidate.name), metadata.format.name)

    def compare(self, result: Result) -> list[tuple[Testimony, bool]]:
        """Returns the trainer's word on each score of the ranking set, with whether the two are too far apart."""
        ranking = self._job.ranking
        ranking_set = ranking.dataset if ranking else choose_ranking_set(self._job.dataset_names)
        verdicts = []
        for (dataset, metric), value in result.scores.items():
            if dataset != ranking_set or not self._curves:
                continue
            (testimony,) = witness.testimonies(metric, [value], [self._place], self._curves)
            if testimony:
                sample = sample_of(Measure(metric), value, result.outcomes.get((dataset, metric)), None)
                verdicts.append((testimony, witness.is_too_far(testimony, sample)))
        return verdicts
