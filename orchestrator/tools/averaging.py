"""Makes the mean of some of a run's checkpoints, scores it, and sets it beside the run's best."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.copies.copying import describe_copy
from orchestrator.checkpoints.runs import is_watched
from orchestrator.config.ranking import Ranking
from orchestrator.config.schema import Config
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.files.outputs import require_outside_copies
from orchestrator.core.formatting import counted, metric_label
from orchestrator.core.paths import absolute
from orchestrator.execution.pool import WorkerPool
from orchestrator.protocol.messages import Averaging, Result
from orchestrator.reports.compare import verdict_of
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, leaderboard
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.tools import cards, export_folder
from orchestrator.tools.exporting import score_on_test_data
from orchestrator.tools.oneoff import require_result, with_data, worker_pool
from orchestrator.tools.scored_copies import Copy, NoCopyLeft, ScoredCheckpoint, require_room

_USUAL_COUNT = 3
_VERDICTS = {"A is better": "better", "B is better": "worse", "tied": "tied", "no test": "no test"}


def _candidates(db: Reader, best: Evaluation, ranking: Ranking, *, newest_first: bool) -> list[list[Evaluation]]:
    """Returns the scored weights on the run's line of training, the best or the newest first.

    Each is a list of the evaluations that had those weights, any of whose files will do.
    """
    by_weights: dict[int, list[Evaluation]] = {}
    merits = {}
    for weights_id, evaluation, value in reversed(evaluations.on_the_line_of(db, best.id, ranking)):
        by_weights.setdefault(weights_id, []).insert(0, evaluation)
        merits[weights_id] = ranking.merit(value)
    # A checkpoint that has diverged would spoil any mean.
    ids = [weights_id for weights_id in by_weights if math.isfinite(merits[weights_id])]
    if not newest_first:
        ids.sort(key=lambda weights_id: -merits[weights_id])
    return [by_weights[weights_id] for weights_id in ids]


def _copy_survivors(
    config: Config, candidates: list[list[Evaluation]], count: int, folder: Path, say: Callable[[str], None]
) -> list[tuple[ScoredCheckpoint, Copy]]:
    """Copies the first so many candidates that survive. Raises OrchestratorError if there are fewer than two."""
    copies: list[tuple[ScoredCheckpoint, Copy]] = []
    gone = []
    for alike in candidates:
        if len(copies) == count:
            break
        with open_database(config.state) as db:
            choices = [ScoredCheckpoint.of(db, evaluation, config) for evaluation in alike]
        for scored in choices:
            if copies and scored.format != copies[0][0].format:
                continue
            try:
                copies.append((scored, scored.copy_to(folder / str(scored.evaluation.id))))
                break
            except NoCopyLeft:
                continue
        else:
            gone.append(alike[0].checkpoint)
    if len(copies) < 2:
        raise OrchestratorError(
            f"an average needs two checkpoints of one format, and {len(copies)} of the run's {len(candidates)} with "
            'a finite score can still be had; set `best.keep` to keep more, as in best = { metric = "…", keep = 3 }'
        )
    if gone:
        say(f"passed over, as gone or in another format: {short_list(gone)}")
    if len(copies) < count:
        say(f"only {counted(len(copies), 'checkpoint')} can be averaged; `best.keep` keeps more")
    return copies


def _move_out(copy: Copy, target: Path) -> Path:
    """Moves the averaged files into the target, and returns the checkpoint's path. A lone one is named `average`."""
    entries = list(copy.folder.iterdir())
    name = copy.path.name
    if entries == [copy.path]:
        suffix = ".weights.h5" if name.endswith(".weights.h5") else copy.path.suffix
        return copy.path.rename(target / f"average{suffix if suffix[1:2].isalpha() else ''}")
    for entry in entries:
        entry.rename(target / entry.name)
    return target / name


def _write_average(pool: WorkerPool, config: Config, copies: list[tuple[ScoredCheckpoint, Copy]], target: Path) -> Path:
    """Has a worker overwrite the first copy with the mean of all, and moves it into the target."""
    described = [
        replace(describe_copy(copy.folder, scored.saved.candidate, scored.saved.metadata), path=copy.path)
        for scored, copy in copies
    ]
    scored, copy = copies[0]
    # A format may need as much room again while it is rewritten.
    require_room(scored.saved, target, copies=2)
    errand = Averaging(tuple(described[1:]))
    require_result(scored.run(pool, config, None, checkpoint=described[0], errand=errand, setup_only=False))
    return _move_out(copy, target)


def _against_best(db: Reader, result: Result, best: Evaluation, ranking: Ranking) -> dict[str, Any]:
    """Returns the card's entry on the run's best checkpoint, with the paired test of the average against it."""
    statistics = ScoreStatistics(db, best.job)
    name = (ranking.dataset, ranking.metric)
    interval = statistics.difference(statistics.add_unstored(result), best.id, name, from_record=True)
    value = statistics.scores(best.id)[name]
    difference = result.scores.get(name, math.nan) - value
    return best.summary() | {
        "metric": metric_label(*name),
        "value": value,
        "difference": difference if math.isfinite(difference) else None,
        "low": interval.low if interval else None,
        "high": interval.high if interval else None,
        "verdict": _VERDICTS[verdict_of(interval, ranking.mode)],
    }


def average(
    config: Config,
    run: str,
    job: str | None,
    target: Path,
    *,
    top: int | None,
    last: int | None,
    test: str | None,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Writes the mean of a run's best or last checkpoints to the target with its card, and returns the card.

    If anything fails, the target stays as it was.
    """
    target = absolute(target)
    require_outside_copies(config.state, target)
    with open_database(config.state) as db:
        best = evaluations.best_of_run(db, run, job)
        ScoredCheckpoint.of(db, best, config).require_current("an average's score")
        ranking = leaderboard.require_ranking(db, best.job)
        candidates = _candidates(db, best, ranking, newest_first=last is not None)
        places = {each.id: place for place, (_, each, _) in enumerate(evaluations.on_the_line_of(db, best.id, ranking))}
    if any(is_watched(target, each, config.base) for each in config.jobs.values()):
        raise OrchestratorError(f"`watch` matches {target}, so the average would be ranked as a run; name another -o")
    if test:
        with_data(config, best.job, test)
    with export_folder.replacing(target) as draft, worker_pool(config.settings) as pool:
        with tempfile.TemporaryDirectory(dir=draft) as folder:
            copies = _copy_survivors(config, candidates, last or top or _USUAL_COUNT, Path(folder), say)
            # What has no mean, such as a counter, is taken from the newest.
            copies.sort(key=lambda pair: -places[pair[0].evaluation.id])
            path = _write_average(pool, config, copies, draft)
        newest = copies[0][0]
        members = [scored.evaluation for scored, _ in reversed(copies)]
        result = require_result(newest.run(pool, config, path))
        with open_database(config.state) as db:
            card = cards.card_of_average(db, newest, config, result, path.name)
            card["average"] = {
                "of": [member.summary() for member in members],
                "best": _against_best(db, result, best, ranking),
            }
        card["files"] = cards.describe_files(draft)
        card["test"] = None
        if test:
            name = "average of " + ", ".join(f"{member.checkpoint} ({member.id})" for member in members)
            card["test"] = score_on_test_data(newest, config, path, test, say, average=name)
        export_folder.write_card(draft, card)
    return card
