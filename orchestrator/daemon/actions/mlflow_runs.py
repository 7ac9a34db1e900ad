"""Makes one run in MLflow hold what a track holds. It compares with the server, so nothing is ever sent twice."""

import json
import logging
import math
import os
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import xxhash

from orchestrator.config.schema import Mlflow
from orchestrator.core.formatting import epoch_seconds, metric_label
from orchestrator.store.read.mlflow import Tracked

# MLflow would report its use, and try again for minutes. A request that it repeats may also land twice.
_SWITCHES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_SERIES = "orchestrator.series"
_FAMILY = "orchestrator.version"
_TRACK = "orchestrator.track"
_SUPERSEDED = "orchestrator.superseded"
# These are the tags that we set, and those that MLflow sets.
_OWN_TAGS = re.compile(r"orchestrator\..*|mlflow\.(runName|user|source\..*)")
# We send a point with the time of its evaluation, or a moment later.
_LEEWAY_MS = 1000
_POINTS_PER_REQUEST = 1000
_PARAMETERS_PER_REQUEST = 100
_LONGEST_VALUE = 500
# The key, the step, and the value as text, since NaN equals nothing.
Point = tuple[str, int, str]


def _key(name: str) -> str:
    """Returns the name as a key for MLflow, which takes only what could be a path. A changed name gets a hash."""
    allowed = re.sub(r"[^\w./ -]", "_", name)[:200]
    plain = "/".join(part.strip(".") or "_" for part in allowed.split("/"))
    if plain == name:
        return name
    digest = xxhash.xxh32_hexdigest(name.encode(errors="replace"))
    return f"{plain}_{digest[:4]}"


def _point(key: str, step: int, value: float | None) -> Point:
    """Returns a point as MLflow would store it, with infinity as the largest number."""
    if value is None or math.isnan(value):
        return key, step, "nan"
    # `or` turns a negative zero into zero.
    finite = max(-sys.float_info.max, min(float(value or 0), sys.float_info.max))
    return key, step, repr(finite)


def _points(track: Tracked) -> list[tuple[Point, int]]:
    """Returns the track's points, each with its time in milliseconds.

    Checkpoints without steps are numbered in order, unless those numbers could pass for others' steps.
    """
    has_steps = any(score.step is not None for score in track.scores)
    evaluation_ids = dict.fromkeys(score.evaluation_id for score in track.scores)
    order = {evaluation_id: index for index, evaluation_id in enumerate(evaluation_ids)}
    points = []
    for score in track.scores:
        step = score.step if has_steps else order[score.evaluation_id]
        if step is not None:
            key = _key(metric_label(score.dataset, score.metric))
            milliseconds = round(epoch_seconds(score.evaluated_at) * 1000)
            points.append((_point(key, step, score.value), milliseconds))
    return points


def _parameters(settings: dict[str, Any]) -> dict[str, str]:
    """Returns hyperparameters as the keys and texts that MLflow takes."""
    texts = {name: each if isinstance(each, str) else json.dumps(each) for name, each in settings.items()}
    return {_key(name): text[:_LONGEST_VALUE] for name, text in texts.items()}


class _Sent:
    """Tells what we once sent from what a user has logged to the same run."""

    def __init__(self, track: Tracked) -> None:
        self.parameters = {item for settings in track.every_setting for item in _parameters(settings).items()}
        # The times are kept by key and value, since steps may have been numbered anew.
        self._times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for score in track.every_score:
            key, _, value = _point(_key(metric_label(score.dataset, score.metric)), 0, score.value)
            self._times[key, value].append(epoch_seconds(score.evaluated_at) * 1000)

    def count(self, point: Point, times: set[int]) -> int:
        """Returns how many of the times at which a run has this point are times at which we sent it."""
        key, _, value = point
        sent_times = self._times.get((key, value), ())
        return sum(any(abs(at - sent_at) < _LEEWAY_MS for sent_at in sent_times) for at in times)


@dataclass
class _Run:
    """What a run in MLflow holds."""

    id: str
    tags: dict[str, str]
    # Each point's times.
    points: dict[Point, set[int]] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)


class Mirror:
    """Copies tracks to an MLflow experiment, and remembers what its runs hold.

    After any error it must be made anew, since what it remembers may be out of date.
    """

    def __init__(self, settings: Mlflow) -> None:
        for name, value in _SWITCHES.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # It would quote the address.
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        self.settings = settings
        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(settings.uri)
        experiment = self._client.get_experiment_by_name(settings.experiment)
        if experiment:
            self._experiment = experiment.experiment_id
        else:
            self._experiment = self._client.create_experiment(settings.experiment)
        self._runs: dict[str, _Run] = {}

    def _read(self, stored: Any) -> _Run:
        """Fetches the history of each of a stored run's metrics, and returns the whole run."""
        run = _Run(stored.info.run_id, dict(stored.data.tags), parameters=dict(stored.data.params))
        for key in stored.data.metrics:
            for each in self._client.get_metric_history(run.id, key):
                run.points.setdefault(_point(key, each.step, each.value), set()).add(each.timestamp)
        return run

    def _holds_only_ours(self, run_id: str, track: Tracked, sent: _Sent) -> bool:
        """Returns whether it is certain that the user has added nothing to the run."""
        stored = self._client.get_run(run_id)
        run = self._read(stored)
        if stored.info.run_name != track.run or not all(map(_OWN_TAGS.fullmatch, run.tags)):
            return False
        if not run.parameters.items() <= sent.parameters:
            return False
        if any(sent.count(point, times) < len(times) for point, times in run.points.items()):
            return False
        outputs = getattr(stored, "outputs", None)
        if getattr(stored.inputs, "dataset_inputs", None) or getattr(outputs, "model_outputs", None):
            return False
        if self._client.search_runs([self._experiment], f"tags.`mlflow.parentRunId` = '{run_id}'", max_results=1):
            return False
        try:
            return not self._client.list_artifacts(run_id)
        except Exception:  # Its artifacts may lie in a store that we cannot read.
            return False

    def _retire(self, run_id: str, track: Tracked, sent: _Sent) -> None:
        """Moves an outdated run to MLflow's bin, or only tags it as superseded if its user has added to it."""
        if self._holds_only_ours(run_id, track, sent):
            self._client.delete_run(run_id)
        else:
            self._client.set_tag(run_id, _SUPERSEDED, "true")

    def _run_for(self, track: Tracked, wanted: Counter[Point], parameters: dict[str, str]) -> _Run:
        """Returns the MLflow run for the track, and creates one if there is none that can be extended.

        MLflow takes back no point and changes no parameter, so a run with outdated ones is replaced.
        """
        series = xxhash.xxh3_64_hexdigest(json.dumps([track.since, track.job, track.run]).encode())
        tags = {_SERIES: series, _FAMILY: track.family, _TRACK: str(track.track_id)}
        if series in self._runs:
            found = [self._runs.pop(series)]
        else:
            stored = self._client.search_runs([self._experiment], f"tags.`{_SERIES}` = '{series}'")
            found = [self._read(each) for each in stored if _SUPERSEDED not in each.data.tags]
        kept = None
        sent = _Sent(track)
        for run in found:
            is_this_track = all(run.tags.get(name, value) == value for name, value in tags.items())
            surplus = {point: times for point, times in run.points.items() if len(times) > wanted[point]}
            has_old_points = any(sent.count(point, times) > wanted[point] for point, times in surplus.items())
            old_parameters = (run.parameters.items() & sent.parameters) - parameters.items()
            if kept is None and is_this_track and not has_old_points and not old_parameters:
                kept = run
            else:
                self._retire(run.id, track, sent)
        if kept is None:
            tags |= {"orchestrator.job": track.job, "orchestrator.run": track.run}
            created = self._client.create_run(self._experiment, tags=tags, run_name=track.run)
            kept = _Run(created.info.run_id, tags)
        self._runs[series] = kept
        return kept

    def _add_new_points(self, run: _Run, points: list[tuple[Point, int]]) -> list[Any]:
        """Notes in `run` the points that it lacks, and returns them as metrics to send."""
        seen = Counter[Point]()
        metrics = []
        for point, evaluated_at in points:
            seen[point] += 1
            times = run.points.setdefault(point, set())
            if seen[point] > len(times):
                # Two that differ in nothing would be stored as one.
                at = max(evaluated_at, max(times, default=0) + 1)
                times.add(at)
                key, step, value = point
                metrics.append(self._entities.Metric(key, float(value), at, step))
        return metrics

    def update(self, track: Tracked) -> None:
        """Sends the points and the parameters that the track's run in MLflow lacks."""
        points = _points(track)
        parameters = _parameters(track.hyperparameters)
        run = self._run_for(track, Counter(point for point, _ in points), parameters)
        metrics = self._add_new_points(run, points)
        params = [self._entities.Param(key, text) for key, text in parameters.items() if key not in run.parameters]
        for start in range(0, len(params), _PARAMETERS_PER_REQUEST):
            self._client.log_batch(run.id, params=params[start : start + _PARAMETERS_PER_REQUEST], synchronous=True)
        for start in range(0, len(metrics), _POINTS_PER_REQUEST):
            self._client.log_batch(run.id, metrics=metrics[start : start + _POINTS_PER_REQUEST], synchronous=True)
        run.parameters = parameters | run.parameters
        if metrics or params:
            self._client.set_terminated(run.id)
