"""Describes a checkpoint or an average for its `card.json`."""

import hashlib
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.bucket_data import list_now
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.schema import Config
from orchestrator.config.versions import stamps_of
from orchestrator.core.formatting import metric_label, timestamp
from orchestrator.core.paths import is_url
from orchestrator.protocol.messages import Result
from orchestrator.reports.leaderboard import rank_runs
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.reports.study import Study, describe_study, study_of
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import example_records, jobs, leaderboard
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.tools.export_folder import sha256
from orchestrator.tools.scored_copies import ScoredCheckpoint

_STANDING_FIELDS = ("dataset", "metric", "rank", "tied", "optimism")
_SETTING_FIELDS = ("rank", "runs", "mean", "std", "low", "high", "tied")


def _score_entry(value: float, bounds: tuple[float, float] | None) -> dict[str, float | None]:
    """Returns a score and its interval for the card. NaN and infinity become None, since JSON has neither."""
    low, high = bounds or (None, None)
    return {"value": value if math.isfinite(value) else None, "low": low, "high": high}


def describe_source(source: str, config: Config) -> dict[str, Any]:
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


def _describe_setting(db: Reader, evaluation: Evaluation) -> dict[str, Any] | None:
    """Returns how the setting of an evaluation's run ranks across its seeds, or None if it has no rank."""
    ranking = leaderboard.ranking_of(db, evaluation.job)
    study = study_of(db, evaluation.job, ranking) if ranking else Study()
    row = study.setting_of(evaluation.run)
    if row is None or jobs.version_in_use(db, evaluation.job) != evaluation.version:
        return None
    figures = {name: getattr(row, name) for name in _SETTING_FIELDS}
    return {"name": row.setting, **figures, "settings": len(study.rows), "verdict": describe_study(study)}


def describe_scores(statistics: ScoreStatistics, evaluation_id: int) -> dict[str, Any]:
    """Returns each of an evaluation's scores with its interval, by label."""
    scores = {}
    for (dataset, metric), value in statistics.scores(evaluation_id).items():
        bounds = statistics.interval(statistics.score_sample(evaluation_id, dataset, metric, value))
        scores[metric_label(dataset, metric)] = _score_entry(value, bounds)
    return scores


def describe_files(folder: Path) -> dict[str, Any]:
    """Returns the size and the checksum of each file in the folder, by its path from there."""
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    return {str(path.relative_to(folder)): {"bytes": path.stat().st_size, "sha256": sha256(path)} for path in paths}


def _describe_data(db: Reader, evaluation: Evaluation, config: Config, *, is_current: bool) -> dict[str, Any]:
    """Returns the card's entry for each set that an evaluation was scored on.

    If the job has been edited since, its files may be other ones, so they get no checksum.
    """
    entries = {}
    keys = jobs.keys_of(db, evaluation.job, evaluation.version)
    for name, source in keys.get("data", {}).items():
        record = example_records.record_of(db, evaluation.id, name, with_answers=False)
        entry = describe_source(source, config) if is_current else {"source": source, "sha256": None}
        entry["examples"] = record.about.count if record else None
        entry["examples_digest"] = record.example_set if record else None
        entries[name] = entry
    return entries


def card_of(db: Reader, scored: ScoredCheckpoint, config: Config) -> dict[str, Any]:
    """Returns a checkpoint's card, without its entries `files` and `test`."""
    evaluation = scored.evaluation
    return {
        "run": evaluation.run,
        "job": evaluation.job,
        "job_version": evaluation.version,
        "evaluation_id": evaluation.id,
        "checkpoint": evaluation.checkpoint.rpartition("/")[2],
        "step": evaluation.step,
        "format": scored.format,
        "exported_at": timestamp(),
        "hyperparameters": scored.hyperparameters.shown() if scored.hyperparameters else {},
        "scores": describe_scores(ScoreStatistics(db, evaluation.job), evaluation.id),
        "task": _describe_task(db, evaluation),
        "leaderboard": _describe_standing(db, evaluation),
        "setting": _describe_setting(db, evaluation),
        "data": _describe_data(db, evaluation, config, is_current=scored.version is not None),
    }


def card_of_average(db: Reader, member: ScoredCheckpoint, config: Config, result: Result, name: str) -> dict[str, Any]:
    """Returns the card of an average with this member, without its entries `average`, `files` and `test`."""
    statistics = ScoreStatistics(db, member.evaluation.job)
    scores = describe_scores(statistics, statistics.add_unstored(result))
    own = {"evaluation_id": None, "checkpoint": name, "step": None, "scores": scores, "leaderboard": None}
    return card_of(db, member, config) | own
