"""Works a metric out again from what is stored of each example, for all of them or for some."""

import math
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.analysis import counts, paired
from orchestrator.analysis.examples import Examples
from orchestrator.analysis.intervals import Sample
from orchestrator.config.metric_names import OF_THE_CORPUS
from orchestrator.protocol.messages import Outcomes

# The metrics that follow from the order of the examples' scores.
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


# A plain mean of values that a job or an environment has given for each example, whatever it is named.
OWN_MEAN = Measure("own mean")
_PROPORTIONS = ("accuracy", "top5_accuracy", "exact_match", "success_rate", OWN_MEAN.name)


def _without_interval(value: float, weights: np.ndarray) -> Sample:
    """Returns a sample that has a value, but from which no interval follows."""
    return Sample(value, np.full(len(weights), math.nan), weights)


def _of_outcomes(name: str, whole: float, outcomes: Outcomes, rows: np.ndarray | slice) -> Sample | None:
    """Returns the sample of a metric that stores a value for each example, or None if none of these rows counts."""
    if name in OF_THE_CORPUS and not isinstance(rows, slice):
        return None  # Its values lie on the whole set's tangent, which says too little of a part.
    values = paired.values_of(outcomes)[rows]
    weights = paired.weights_of(outcomes)[rows]
    if not weights.any():
        return None
    sample = Sample.of_mean(values, weights)
    # These two store their tangent at the whole set's score.
    if name == "rmse" and whole:
        root = math.sqrt(max(0.0, (2 * sample.value - whole) * whole))
        terms = sample.terms * whole / root if root else sample.terms * 0
        return Sample(root, terms, weights)
    if name == "perplexity":
        value = whole * math.exp(min(sample.value / whole - 1, 700))
        return Sample(value, sample.terms * value / whole, weights)
    is_proportion = sample.is_proportion and name in _PROPORTIONS
    return replace(sample, is_proportion=is_proportion)


def _of_counts(
    measure: Measure, examples: Examples, label: np.ndarray, prediction: np.ndarray, weight: np.ndarray
) -> Sample:
    """Returns the sample of one of the metrics in `counts`. Each array has a row for each example."""
    is_multilabel = examples.about.kind == "multilabel"
    if is_multilabel:
        problems = examples.about.class_count or 1
        classes = 2
    else:
        problems = 1
        classes = max(examples.about.class_count or 2, label.max() + 1, prediction.max() + 1)
    offsets = np.arange(label.shape[1]) % problems * classes
    true = label + offsets
    predicted = prediction + offsets
    is_right = label == prediction
    parts = ((true, weight), (predicted, weight), (true, weight * is_right))
    totals = np.array([np.bincount(places.ravel(), amounts.ravel(), problems * classes) for places, amounts in parts])
    occurs = (totals[0] + totals[1] > 0)[:classes]

    def measure_totals(flat: np.ndarray) -> np.ndarray:
        shaped = flat.reshape(*flat.shape[:-1], 3, problems, classes)
        return counts.measure(measure.name, measure.average, shaped, occurs, is_multilabel=is_multilabel)

    flat = totals.ravel()
    value = float(measure_totals(flat))
    if flat.size > _MOST_TOTALS:
        return _without_interval(value, weight.sum(1))
    # The delta method: each position adds its weight to three totals, and each total has its slope.
    nudges = flat * _NUDGE
    slopes = counts.share(measure_totals(flat + np.diag(nudges)) - value, nudges).reshape(3, -1)
    terms = (weight * (slopes[0, true] + slopes[1, predicted] + slopes[2, true] * is_right)).sum(1)
    return Sample(value, np.round(terms, 9), weight.sum(1))


def _auc(is_positive: np.ndarray, levels: np.ndarray, weights: np.ndarray) -> Sample:
    """Returns the sample of the area under the ROC curve. `levels` numbers the distinct scores from the lowest."""
    positive = np.bincount(levels, weights * is_positive)
    negative = np.bincount(levels, weights * ~is_positive)
    if not positive.any() or not negative.any():
        return _without_interval(math.nan, weights)
    # These are DeLong's placements: the share of the other side that each example beats.
    beats = (np.cumsum(negative) - negative / 2) / negative.sum()
    loses_to = 1 - (np.cumsum(positive) - positive / 2) / positive.sum()
    value = float(beats @ positive / positive.sum())
    as_positive = (beats[levels] - value) / positive.sum()
    as_negative = (loses_to[levels] - value) / negative.sum()
    influence = np.where(is_positive, as_positive, as_negative)
    return Sample(value, weights * influence, weights)


def _average_precision(is_positive: np.ndarray, levels: np.ndarray, weights: np.ndarray) -> Sample:
    """Returns the sample of the average precision. `levels` numbers the distinct scores from the lowest."""
    positive = np.bincount(levels, weights * is_positive)
    negative = np.bincount(levels, weights * ~is_positive)
    if not positive.any():
        return _without_interval(0.0, weights)
    # Each level is a threshold, which chooses the examples at that level and above.
    true_positives = np.cumsum(positive[::-1])[::-1]
    chosen = np.cumsum((positive + negative)[::-1])[::-1]
    precision = counts.share(true_positives, chosen)
    value = float(precision @ positive / positive.sum())
    # An example also moves the precision at every level below its own.
    reach = counts.share(positive, chosen)
    as_positive = (precision - value + np.cumsum(reach))[levels]
    as_chosen = np.cumsum(reach * precision)[levels]
    influence = is_positive * as_positive - as_chosen
    return Sample(value, weights * influence / positive.sum(), weights)


def _of_ranking(name: str, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Sample:
    """Returns the sample of one of the metrics in `RANKING`."""
    _, levels = np.unique(scores, return_inverse=True)
    if name == "auc":
        return _auc(is_positive, levels, weights)
    return _average_precision(is_positive, levels, weights)


def _r_squared(label: np.ndarray, prediction: np.ndarray, weight: np.ndarray) -> Sample:
    """Returns the sample of R², averaged over the columns, each of which is one of the model's outputs."""
    mean_label = counts.share((weight * label).sum(0), weight.sum(0))
    spreads = weight * (label - mean_label) ** 2
    residuals = weight * (label - prediction) ** 2
    spread = spreads.sum(0)
    unexplained = counts.share(residuals.sum(0), spread)
    by_output = np.where(spread > 0, 1 - unexplained, residuals.sum(0) == 0)
    terms = counts.share(spreads * unexplained - residuals, np.broadcast_to(spread, spreads.shape)).mean(1)
    value = float(by_output.mean()) if len(label) > 1 else math.nan
    return Sample(value, terms, weight.sum(1))


def _of_answers(measure: Measure, examples: Examples, rows: np.ndarray | slice) -> Sample | None:
    """Returns the sample of a metric that follows from the stored labels and predictions, or else None."""
    if examples.label is None or examples.prediction is None or measure.output != examples.about.output:
        return None
    label = examples.label.reshape(examples.count, -1)[rows]
    prediction = examples.prediction.reshape(examples.count, -1)[rows]
    weight = examples.weight.reshape(examples.count, -1)[rows]
    if not weight.any():
        return None
    if measure.name in counts.NAMES and examples.classifies:
        return _of_counts(measure, examples, label.astype(np.int64), prediction.astype(np.int64), weight)
    if measure.name in RANKING and "score" in examples.answers and measure.average is None:
        return _of_ranking(measure.name, label[:, 0] == 1, examples.answers["score"][rows], weight[:, 0])
    columns = examples.about.class_count
    if measure.name == "r2" and not examples.classifies and columns:
        by_output = [array.reshape(-1, columns).astype(float) for array in (label, prediction, weight)]
        sample = _r_squared(*by_output)
        return Sample(sample.value, sample.terms.reshape(len(label), -1).sum(1), weight.sum(1))
    return None


def sample_of(
    measure: Measure,
    whole: float,
    outcomes: Outcomes | None,
    examples: Examples | None,
    rows: np.ndarray | slice = slice(None),
) -> Sample | None:
    """Returns the metric's sample on those rows, or None if it does not follow from what is stored.

    `whole` is the score on all the examples.
    """
    if not math.isfinite(whole):
        return None
    with np.errstate(all="ignore"):
        if outcomes:
            return _of_outcomes(measure.name, whole, outcomes, rows)
        return _of_answers(measure, examples, rows) if examples else None
