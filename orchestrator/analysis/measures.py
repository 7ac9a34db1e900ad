"""Works a metric out again from what is stored of each example, for all of them or for some."""

import math
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.analysis import counts, paired
from orchestrator.analysis.examples import Examples
from orchestrator.analysis.intervals import Sample
from orchestrator.protocol.messages import Outcomes

RANKING = ("auc", "average_precision")
# With more totals than this, a metric of counts gets a value but no interval.
_MOST_TOTALS = 900
_NUDGE = 1e-6


@dataclass(frozen=True)
class Measure:
    """One of a job's metrics."""

    name: str
    average: str | None = None
    output: str = ""


def _alone(value: float, weights: np.ndarray) -> Sample:
    """One without an interval."""
    return Sample(value, np.full(len(weights), math.nan), weights)


def _of_outcomes(name: str, whole: float, outcomes: Outcomes, rows: np.ndarray | slice) -> Sample | None:
    values, weights = paired.values_of(outcomes)[rows], paired.weights_of(outcomes)[rows]
    if not weights.any():
        return None
    sample = Sample.of_mean(values, weights)
    # These two store their tangent at the whole set's score.
    if name == "rmse" and whole:
        root = math.sqrt(max(0.0, (2 * sample.value - whole) * whole))
        return Sample(root, sample.terms * whole / root if root else sample.terms * 0, weights)
    if name == "perplexity":
        value = whole * math.exp(min(sample.value / whole - 1, 700))
        return Sample(value, sample.terms * value / whole, weights)
    return replace(sample, is_proportion=sample.is_proportion and name in ("accuracy", "top5_accuracy", "exact_match"))


def _of_counts(
    measure: Measure, examples: Examples, label: np.ndarray, prediction: np.ndarray, weight: np.ndarray
) -> Sample:
    is_multilabel = examples.about.kind == "multilabel"
    problems = examples.about.class_count or 1 if is_multilabel else 1
    classes = 2 if is_multilabel else max(examples.about.class_count or 2, label.max() + 1, prediction.max() + 1)
    offsets = np.arange(label.shape[1]) % problems * classes
    true, predicted, is_right = label + offsets, prediction + offsets, label == prediction
    parts = ((true, weight), (predicted, weight), (true, weight * is_right))
    totals = np.array([np.bincount(places.ravel(), amounts.ravel(), problems * classes) for places, amounts in parts])
    occurs = (totals[0] + totals[1] > 0)[:classes]

    def measured(flat: np.ndarray) -> np.ndarray:
        shaped = flat.reshape(*flat.shape[:-1], 3, problems, classes)
        return counts.measure(measure.name, measure.average, shaped, occurs, is_multilabel=is_multilabel)

    value, flat = float(measured(totals.ravel())), totals.ravel()
    if flat.size > _MOST_TOTALS:
        return _alone(value, weight.sum(1))
    # The delta method: each position adds its weight to three totals, and each total has its slope.
    nudges = flat * _NUDGE
    slopes = counts.share(measured(flat + np.diag(nudges)) - value, nudges).reshape(3, -1)
    terms = (weight * (slopes[0, true] + slopes[1, predicted] + slopes[2, true] * is_right)).sum(1)
    return Sample(value, np.round(terms, 9), weight.sum(1))


def _of_ranking(name: str, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Sample:
    levels = np.unique(scores, return_inverse=True)[1]
    positive, negative = (np.bincount(levels, weights * side) for side in (is_positive, ~is_positive))
    if not positive.any() or (name == "auc" and not negative.any()):
        return _alone(math.nan if name == "auc" else 0.0, weights)
    if name == "auc":
        # DeLong's placements: the share of the other side that each example beats.
        beats = (np.cumsum(negative) - negative / 2) / negative.sum()
        loses_to = 1 - (np.cumsum(positive) - positive / 2) / positive.sum()
        value = float(beats @ positive / positive.sum())
        each = np.where(
            is_positive, (beats[levels] - value) / positive.sum(), (loses_to[levels] - value) / negative.sum()
        )
        return Sample(value, weights * each, weights)
    found, chosen = (np.cumsum(side[::-1])[::-1] for side in (positive, positive + negative))
    precision = counts.share(found, chosen)
    value = float(precision @ positive / positive.sum())
    # An example also moves the precision at every level below its own.
    reach = counts.share(positive, chosen)
    each = is_positive * (precision - value + np.cumsum(reach))[levels] - np.cumsum(reach * precision)[levels]
    return Sample(value, weights * each / positive.sum(), weights)


def _determination(label: np.ndarray, prediction: np.ndarray, weight: np.ndarray) -> Sample:
    """Each column of these is one of the model's outputs."""
    spreads = weight * (label - counts.share((weight * label).sum(0), weight.sum(0))) ** 2
    residuals, spread = weight * (label - prediction) ** 2, spreads.sum(0)
    unexplained = counts.share(residuals.sum(0), spread)
    each = np.where(spread > 0, 1 - unexplained, residuals.sum(0) == 0)
    terms = counts.share(spreads * unexplained - residuals, np.broadcast_to(spread, spreads.shape)).mean(1)
    return Sample(float(each.mean()) if len(label) > 1 else math.nan, terms, weight.sum(1))


def _of_answers(measure: Measure, examples: Examples, rows: np.ndarray | slice) -> Sample | None:
    if examples.label is None or examples.prediction is None or measure.output != examples.about.output:
        return None
    label, prediction, weight = (
        each.reshape(examples.count, -1)[rows] for each in (examples.label, examples.prediction, examples.weight)
    )
    if not weight.any():
        return None
    if measure.name in counts.NAMES and examples.classifies:
        return _of_counts(measure, examples, label.astype(np.int64), prediction.astype(np.int64), weight)
    if measure.name in RANKING and "score" in examples.answers and measure.average is None:
        return _of_ranking(measure.name, label[:, 0] == 1, examples.answers["score"][rows], weight[:, 0])
    if measure.name == "r2" and not examples.classifies and (columns := examples.about.class_count):
        parts = (each.reshape(-1, columns).astype(float) for each in (label, prediction, weight))
        sample = _determination(*parts)
        return Sample(sample.value, sample.terms.reshape(len(label), -1).sum(1), weight.sum(1))
    return None


def sample_of(
    measure: Measure,
    whole: float,
    outcomes: Outcomes | None,
    examples: Examples | None,
    rows: np.ndarray | slice = slice(None),
) -> Sample | None:
    """`whole` is the score on all the examples. None where what is stored does not tell."""
    if not math.isfinite(whole):
        return None
    with np.errstate(all="ignore"):
        if outcomes:
            return _of_outcomes(measure.name, whole, outcomes, rows)
        return _of_answers(measure, examples, rows) if examples else None
