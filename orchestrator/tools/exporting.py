"""Copies a checkpoint out, with a card that says what it is and how good."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.analysis import intervals
from orchestrator.analysis.examples import Examples, unpack, unpack_column
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.analysis.slices import group_numbers
from orchestrator.checkpoints.bucket_data import DataListings, list_now
from orchestrator.checkpoints.run_settings import restore_secrets
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.schema import Config
from orchestrator.config.versions import Versioner, stamps_of
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files.outputs import require_outside_copies
from orchestrator.core.formatting import counted, metric_label, timestamp
from orchestrator.core.paths import absolute, is_url
from orchestrator.core.secrets import hide_in_text
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.messages import Result
from orchestrator.reports.leaderboard import rank_runs
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.statedir import controls
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, example_records, hyperparameters, jobs, leaderboard
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.write import files
from orchestrator.tools import export_folder
from orchestrator.tools.export_folder import sha256
from orchestrator.tools.oneoff import require_scores, run_once, with_data, worker_pool
from orchestrator.tools.scored_copies import copy_files

_STANDING_FIELDS = ("dataset", "metric", "rank", "tied", "optimism")


def _score_entry(value: float, bounds: tuple[float, float] | None) -> dict[str, float | None]:
    """Returns a score and its interval for the card. NaN and infinity become None, since JSON has neither."""
    low, high = bounds or (None, None)
    return {"value": value if math.isfinite(value) else None, "low": low, "high": high}


def _describe_source(source: str, config: Config) -> dict[str, Any]:
    """Returns a source of data with a checksum of its files or, in a bucket, of their versions.

    One file's checksum is its own. That of several is the checksum of their checksums, in order.
    """
    if is_url(source):
        versions = json.dumps(list_now(source)).encode()
        return {"source": source, "sha256": None, "versions": hashlib.sha256(versions).hexdigest()}
    bare_job = DatasetJob.model_construct(data={"default": source})
    checksums = [sha256(Path(path)) for path, stamp in stamps_of(bare_job, config) if stamp]
    if len(checksums) == 1:
        return {"source": source, "sha256": checksums[0]}
    return {"source": source, "sha256": hashlib.sha256("".join(checksums).encode()).hexdigest()}


def _describe_task(db: Reader, evaluation: Evaluation) -> dict[str, Any]:
    """Returns everything that an evaluation's scores depend on, besides the data."""
    keys = jobs.keys_of(db, evaluation.job, evaluation.version)
    descriptions = jobs.settled_of(db, evaluation.job, evaluation.version).descriptions
    outputs = {name or "output": asdict(description) for name, description in descriptions.items()}
    return {name: value for name, value in keys.items() if name != "data"} | {"outputs": outputs}


def _describe_standing(db: Reader, evaluation: Evaluation) -> dict[str, Any] | None:
    """Returns an evaluation's place on its job's leaderboard, or None if it is not on it."""
    ranking = leaderboard.ranking_of(db, evaluation.job)
    board = rank_runs(db, evaluation.job, ranking) if ranking else []
    for row in board:
        if row.evaluation_id == evaluation.id:
            return {name: getattr(row, name) for name in _STANDING_FIELDS} | {"runs": len(board)}
    return None


def _start_card(
    db: Reader, evaluation: Evaluation, checkpoint: SavedCheckpoint, settings: Hyperparameters | None
) -> dict[str, Any]:
    """Returns an evaluation's card, without its entries `data`, `files` and `test`."""
    statistics = ScoreStatistics(db, evaluation.job)
    scores = {}
    for (dataset, metric), value in evaluations.scores(db, evaluation.id).items():
        bounds = statistics.interval(statistics.score_sample(evaluation.id, dataset, metric, value))
        scores[metric_label(dataset, metric)] = _score_entry(value, bounds)
    standing = _describe_standing(db, evaluation)
    return {
        "run": evaluation.run,
        "job": evaluation.job,
        "job_version": evaluation.version,
        "evaluation_id": evaluation.id,
        "checkpoint": evaluation.checkpoint.rpartition("/")[2],
        "step": evaluation.step,
        "format": checkpoint.metadata.format.name,
        "exported_at": timestamp(),
        "hyperparameters": settings.shown() if settings else {},
        "scores": scores,
        "task": _describe_task(db, evaluation),
        "leaderboard": standing,
    }


def _describe_data(db: Reader, evaluation: Evaluation, config: Config, *, is_current: bool) -> dict[str, Any]:
    """Returns the card's entry for each set that an evaluation was scored on.

    If the job has been edited since, its files may be other ones, so they get no checksum.
    """
    entries = {}
    keys = jobs.keys_of(db, evaluation.job, evaluation.version)
    for name, source in keys.get("data", {}).items():
        record = example_records.record_of(db, evaluation.id, name, with_answers=False)
        entry = _describe_source(source, config) if is_current else {"source": source, "sha256": None}
        entry["examples"] = record.about.count if record else None
        entry["examples_digest"] = record.example_set if record else None
        entries[name] = entry
    return entries


def _test_scores(result: Result, job: DatasetJob) -> dict[str, Any]:
    """Returns the card's entry for each score of a test, with an interval where one can be worked out."""
    record = result.records.get("default")
    examples = None
    if record and record.answers:
        columns = {name: unpack_column(packed) for name, packed in record.columns.items()}
        examples = Examples(record.about, "", unpack(record.answers), columns.get)
    groups = group_numbers(examples, job.group) if examples and job.group else None
    lacks_groups = bool(job.group) and groups is None
    scores = {}
    for (dataset, metric), value in result.scores.items():
        measure = Measure(*job.measures.get(metric, [metric]))
        sample = sample_of(measure, value, result.outcomes.get((dataset, metric)), examples)
        bounds = None
        if sample and not lacks_groups:
            bounds = intervals.score_interval(sample.grouped(groups))
        scores[metric] = _score_entry(value, bounds)
    return scores


@dataclass
class _ExportedCheckpoint:
    """The copy that is being exported, with what is needed to score it again."""

    config: Config
    evaluation: Evaluation
    path: Path
    hyperparameters: Hyperparameters | None


def _built_in_metrics(job: DatasetJob) -> set[str]:
    """Returns the names of the job's metrics, except those that a user's function or a tensor's mean provides."""
    return {name for name, measure in job.measures.items() if ":" not in measure[0] and measure[0] != "mean_tensor"}


def _score_on_test_data(exported: _ExportedCheckpoint, data: str, say: Callable[[str], None]) -> dict[str, Any]:
    """Scores the copy on test data, stores the scores, and returns the card's `test` entry.

    If this evaluation was tested on the same data before, the stored scores are returned instead.
    """
    evaluation = exported.evaluation
    state = exported.config.state
    config = with_data(exported.config, evaluation.job, data)
    job = config.jobs[evaluation.job]
    assert isinstance(job, DatasetJob)
    described = _describe_source(job.data["default"], config)
    # Test data is known by its content and by its function's name, and not by its file's name.
    function = data.rpartition(".py:")[2] if ".py:" in data else ""
    identity = json.dumps([described["sha256"] or described["versions"], function])
    with open_database(state) as db:
        earlier_tests = leaderboard.tests_of(db, evaluation.job, identity)
        settled = jobs.job_record(db, evaluation.job).settled
    if others := earlier_tests.keys() - {evaluation.id}:
        say(
            f"warning: {data} has scored {counted(len(others), 'other checkpoint')}; "
            "choosing among them by it would flatter the result"
        )
    scores = earlier_tests.get(evaluation.id)
    if scores and scores.keys() >= _built_in_metrics(job):
        say(f"it was scored on {data} before, so that result stands")
        return described | {"scores": scores}
    directory = absolute(evaluation.run, config.base)
    with worker_pool(config.settings) as pool:
        settings = restore_secrets(exported.hyperparameters, directory, job.hyperparameters)
        report = run_once(
            pool, config, evaluation.job, exported.path, hyperparameters=settings, earlier=settled, has_other_data=True
        )
    require_scores(report)
    assert isinstance(report.outcome, Result)
    scores = _test_scores(report.outcome, job)
    controls.request(state, "test", json.dumps([evaluation.id, identity, hide_in_text(described["source"]), scores]))
    return described | {"scores": scores}


def _is_current(db: Reader, evaluation: Evaluation, config: Config) -> bool:
    """Returns whether the config still has an evaluation's job, in the version that scored it."""
    job = config.jobs.get(evaluation.job)
    if job is None:
        return False
    versioner = Versioner(config.state.digests, DataListings(config.state).of)
    version = versioner.version(job, config)
    return jobs.resolve_version(db, evaluation.job, version.id) == evaluation.version


def export(
    config: Config,
    evaluation_name: str,
    job_name: str | None,
    target: Path,
    test: str | None,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Copies an evaluation's checkpoint to the target with its card, and returns the card.

    With `test`, the copy is also scored on that data. If anything fails, the target stays as it was.
    """
    state = config.state
    target = absolute(target)
    require_outside_copies(state, target)
    with open_database(state) as db:
        evaluation = evaluations.find(db, evaluation_name, job_name)
        evaluations.require_done(evaluation)
        checkpoint, kept_ids = files.checkpoint_and_copies(db, evaluation.id)
        is_current = _is_current(db, evaluation, config)
        job = config.jobs.get(evaluation.job)
        settings_file = job.hyperparameters if job else None
        settings = hyperparameters.of_run(db, evaluation.run, settings_file, checkpoint.candidate.modified)
        card = _start_card(db, evaluation, checkpoint, settings)
        card["data"] = _describe_data(db, evaluation, config, is_current=is_current)
    if test and not is_current:
        raise OrchestratorError(
            f"the job {evaluation.job!r} has changed since evaluation {evaluation.id}, so a test would differ from it; "
            "undo the edit, or run `orchestrator start --once` and export again"
        )
    places = [
        *(state.kept / str(kept_id) for kept_id in kept_ids),
        state.pins / checkpoint.key / "files",
        absolute(evaluation.run, config.base),
    ]
    with export_folder.replacing(target) as draft:
        names = copy_files(checkpoint, places, draft)
        if lacking := len(checkpoint.candidate.files) - len(names):
            say(f"warning: {counted(lacking, 'file')} that came after it was scored had gone before it could be copied")
        card["files"] = {
            name: {"bytes": (draft / name).stat().st_size, "sha256": sha256(draft / name)} for name in names
        }
        card["test"] = None
        if test:
            exported = _ExportedCheckpoint(config, evaluation, draft / Path(checkpoint.name).name, settings)
            card["test"] = _score_on_test_data(exported, test, say)
        export_folder.write_card(draft, card)
    return card
