"""How many planted faults raise their alert in time, and how many healthy runs raise one falsely.

The rules are given each run's real scores one checkpoint at a time, as the daemon gives them.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import trained_runs
from benchmarks.rig import Row
from benchmarks.trained_runs import Checkpoint
from orchestrator.analysis.health import scores, witness
from orchestrator.analysis.health.base import Entry
from orchestrator.analysis.intervals import Sample
from orchestrator.analysis.trainer_curves import LoggedPoint, Place, TrainerCurve
from orchestrator.backends.model import digest_of
from orchestrator.config.ranking import Ranking
from orchestrator.protocol.messages import BROKEN_WEIGHTS

_KINDS = dict(zip(trained_runs.FAULTS, ("not_finite", "unchanged", "worsening", "worsening", "disagrees"), strict=True))
_HEALTHY_RUNS = {trained_runs.supervised: 120, trained_runs.agent: 80}
_RUNS_WITH_EACH_FAULT = 12
_PATIENCE = 5
_STEPS = 100


def _disagrees(run: list[Checkpoint], entries: list[Entry]) -> bool:
    places = [Place(entry.step, None, "torch") for entry in entries]
    curves = []
    for name in run[0].logged:
        points = [LoggedPoint(place.step, None, each.logged[name]) for place, each in zip(places, run, strict=True)]
        curves.append(TrainerCurve(name, "log.csv", points))

    def sample_of(entry: Entry, testimony: witness.Testimony) -> Sample:
        values = run[entry.evaluation_id].ours[testimony.metric]
        return Sample.of_mean(values, np.ones(len(values)))

    for metric in run[0].ours:
        found = witness.testimonies(metric, [each.ours[metric].mean() for each in run], places, curves)
        pairs = [(entry, testimony) for entry, testimony in zip(entries, found, strict=True) if testimony]
        if witness.disagrees(pairs, sample_of):
            return True
    return False


def first_alerts(run: list[Checkpoint], metric: str) -> dict[str, int]:
    """Returns the index of the checkpoint at which each kind of alert is first raised."""
    ranking = Ranking("default", metric, "min" if metric == "loss" else "max")
    entries: list[Entry] = []
    first: dict[str, int] = {}
    for index, checkpoint in enumerate(run):
        digest = digest_of(checkpoint.weights) or ""
        value = checkpoint.ours[metric].mean()
        is_broken = digest.startswith(BROKEN_WEIGHTS)
        entries.append(Entry(index, "", (index + 1) * _STEPS, "done", None, 0, 0, value, digest, is_broken, False))
        holds = {
            "not_finite": scores.not_finite(entries, metric),
            "unchanged": scores.unchanged(entries),
            "worsening": scores.worsening(entries, ranking, is_reward=metric == "reward_mean", is_standing=False),
            "disagrees": _disagrees(run[: index + 1], entries),
        }
        first = {kind: index for kind, finding in holds.items() if finding} | first
    return first


def plain_from(run: list[Checkpoint], metric: str, fault: str, onset: int) -> int | None:
    """Returns the index from which a fault stays plain to the eye, or None if that is never so for long enough."""
    values = np.array([each.ours[metric].mean() for each in run])
    if fault in ("nan", "frozen"):
        is_plain = np.arange(len(run)) >= onset
    elif fault == "scaling":
        theirs = np.array([next(iter(each.logged.values())) for each in run])
        is_plain = np.array([next(iter(each.ours.values())).mean() for each in run]) < theirs * 0.7
    elif metric == "loss":
        is_plain = values > 1.5 * np.minimum.accumulate(values)
    else:
        share_left = 0.3 if metric == "reward_mean" else 0.8
        is_plain = values < share_left * np.maximum.accumulate(values)
    start = len(run) - int(np.cumprod(is_plain[::-1]).sum())
    return start if start + _PATIENCE < len(run) else None


def _metric_for(run: list[Checkpoint], seed: int, fault: str | None) -> str:
    metrics = list(run[0].ours)
    return "loss" if fault == "overfitting" else metrics[seed % len(metrics)]


def alarms(folder: Path) -> Iterator[Row]:
    """A fault counts if it has become plain, and must then be raised within five checkpoints."""
    false_alarms = 0
    planted: Counter[str] = Counter()
    caught: Counter[str] = Counter()
    for train, healthy_runs in _HEALTHY_RUNS.items():
        for seed in range(healthy_runs):
            run = list(train(seed, None, 0))
            false_alarms += bool(first_alerts(run, _metric_for(run, seed, None)))
        faults = [fault for fault in _KINDS if train is trained_runs.supervised or fault != "overfitting"]
        for place, fault in enumerate(faults, start=1):
            for seed in range(1000 * place, 1000 * place + _RUNS_WITH_EACH_FAULT):
                onset = 8 + seed % 6
                with np.errstate(invalid="ignore"):
                    run = list(train(seed, fault, onset))
                metric = _metric_for(run, seed, fault)
                if (start := plain_from(run, metric, fault, onset)) is not None:
                    planted[fault] += 1
                    caught[fault] += first_alerts(run, metric).get(_KINDS[fault], len(run)) <= start + _PATIENCE
    counts = ", ".join(f"{fault} {caught[fault]} of {count}" for fault, count in planted.items())
    share = caught.total() / planted.total()
    yield Row(
        "planted faults that are raised within five checkpoints", counts, "", f"{share:.0%}", "95%", share >= 0.95
    )
    total = sum(_HEALTHY_RUNS.values())
    yield Row("healthy runs that raise an alert", f"{false_alarms} of {total}", "", "", "2", false_alarms <= 2)
