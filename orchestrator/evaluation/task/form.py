"""Works out whether outputs are logits, log-probabilities or probabilities."""

from typing import get_args

import numpy as np
from scipy.special import expit

from orchestrator.core.errors import EvaluationError, JobError, OrchestratorError
from orchestrator.evaluation.task.evidence import TaskEvidence
from orchestrator.protocol.task import Form, Settled

_SLACK = 1e-6
_STANDARD_ERRORS = 3


def are_in_range(scores: np.ndarray) -> bool:
    """Returns whether all scores lie within 0 to 1, but for rounding."""
    return not scores.size or bool(scores.min() >= -_SLACK and scores.max() <= 1 + _SLACK)


def add_up_to_one(rows: np.ndarray) -> bool:
    """Returns whether there are rows, and each is a distribution of probabilities."""
    return bool(rows.size) and are_in_range(rows) and bool(np.abs(rows.sum(-1) - 1).max() < 1e-2)


def _are_logarithms(evidence: TaskEvidence, rows: np.ndarray) -> bool:
    """Returns whether the outputs are log-probabilities, by the model's last op or by their values."""
    is_possible = evidence.ending is None and rows.shape[1] > 1 and rows.max(initial=0) <= _SLACK
    return evidence.ending == "logarithm" or (is_possible and add_up_to_one(np.exp(rows)))


def _form_from_model(evidence: TaskEvidence, rows: np.ndarray) -> Form | None:
    """Returns the form that the model's last op or its loss implies, or None if they leave it open."""
    # Keras's losses reach behind a softmax or a sigmoid for its logits, whatever `from_logits` says.
    if evidence.ending in ("softmax", "sigmoid"):
        return "probabilities"
    if _are_logarithms(evidence, rows):
        return "log-probabilities"
    hint = evidence.hint
    if evidence.ending == "bounded":
        return None if hint.from_logits else "probabilities"
    if hint.from_logits:
        return "logits"
    is_signed = hint.family == "hinge" or evidence.labelling.classes == [-1, 1]
    if not is_signed or hint.from_logits is not None:
        return None
    if hint.family or evidence.ending == "linear" or not are_in_range(rows):
        return "logits"
    return None


def _form_from_range(evidence: TaskEvidence, rows: np.ndarray, is_sigmoid: bool) -> Form | str:
    """Returns the form that the outputs' range suggests, or a sentence that says why there is none."""
    hint = evidence.hint
    is_in_range = are_in_range(rows)
    if evidence.ending == "bounded":
        return "the model's loss takes logits, but its outputs cannot leave the range 0 to 1"
    if not is_sigmoid:
        if add_up_to_one(rows):
            return "probabilities"
        is_open = evidence.ending == "linear" or not is_in_range or not rows.any()
        return "logits" if is_open else "the outputs lie within 0 to 1, but do not add up to 1"
    if hint.family == "regression":
        return "scores"
    if hint.from_logits is False:
        if is_in_range:
            return "probabilities"
        return "the model's loss takes probabilities, but its outputs leave the range 0 to 1"
    # A young model's logits may well lie within 0 to 1, but they do not fill that range.
    is_narrow = rows.min(initial=1) > 0.25 or rows.max(initial=0) < 0.75
    if not is_in_range or (evidence.ending == "linear" and is_narrow):
        return "logits"
    return "probabilities"


def _are_fitted_to_the_labels(evidence: TaskEvidence, rows: np.ndarray, axis: int | None) -> bool:
    """Returns whether lone scores follow their labels of 0 and 1 as they are, and not after a sigmoid."""
    if evidence.hint.family or not evidence.labels <= {0, 1} or not rows.size or rows.min() < -0.5 or rows.max() > 1.5:
        return False
    labelled = [seen.labels for seen in evidence.batches if seen.labels is not None]
    labels = np.concatenate([part.ravel() for part in labelled]).astype(float) if labelled else np.zeros(0)
    if labels.size != rows.size or axis not in (None, len(evidence.shape) - 1):
        return False
    scores = rows.ravel()
    margin = _STANDARD_ERRORS * labels.std() / np.sqrt(labels.size)
    follows_them = np.mean((scores - labels) ** 2) < labels.var()
    return bool(follows_them and abs(expit(scores).mean() - labels.mean()) > margin)


def find_form(
    evidence: TaskEvidence, axis: int | None, is_sigmoid: bool, earlier: Settled, doubts: dict[str, OrchestratorError]
) -> tuple[Form | None, bool]:
    """Returns the outputs' form, and whether only their range speaks for it. Adds any doubt to `doubts`."""
    if evidence.first.outputs.dtype.kind != "f":
        form: Form | None = "classes" if evidence.wants_classes else None
        return form, False
    rows = evidence.output_rows(axis)
    configured = evidence.setting("logits")
    if configured is not None:
        if _are_logarithms(evidence, rows):
            return "log-probabilities", False
        return ("logits" if configured else "probabilities"), False
    described = earlier.descriptions.get(evidence.output)
    before = described.form if described else None
    form = _form_from_model(evidence, rows)
    if form and before and (before == "probabilities") != (form == "probabilities"):
        doubts["form"] = EvaluationError(
            f"this model gives {form}, but the job's earlier ones gave {before}; use two jobs"
        )
    if form:
        return form, False
    found = before or _form_from_range(evidence, rows, is_sigmoid)
    if found == "logits" and is_sigmoid and _are_fitted_to_the_labels(evidence, rows, axis):
        found = "the model ends as if it gave logits, but its outputs fit the labels as probabilities would"
    if found in get_args(Form):
        return found, True  # type: ignore[return-value]
    doubts["form"] = JobError(f"{found}; set {evidence.key('logits')} to true or false")
    return None, False
