"""Works out where the classes lie in the outputs, and which kind of task the labels make of them."""

import numpy as np

from orchestrator.core.errors import JobError, OrchestratorError
from orchestrator.evaluation.task.evidence import TaskEvidence
from orchestrator.evaluation.task.form import add_up_to_one
from orchestrator.protocol.task import Kind
from orchestrator.runtime.arrays import is_text


def without_last_one(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape without a last axis of length 1, unless that is its only axis."""
    return shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape


def lacks_axis(labels: tuple[int, ...], outputs: tuple[int, ...], axis: int) -> bool:
    """Returns whether the labels' shape is the outputs' without this axis, perhaps with an axis of length 1."""
    before, after = outputs[:axis], outputs[axis + 1 :]
    return labels in (before + after, (*before, 1, *after), (*before, *after, 1))


def are_one_hot(rows: np.ndarray) -> bool:
    """Returns whether each row is one-hot, or a soft label that adds up to 1."""
    return bool((rows >= 0).all() and np.allclose(rows.sum(-1), 1, atol=1e-3))


def _has_outputs_shape(evidence: TaskEvidence) -> bool:
    """Returns whether there are labels, and they have the outputs' shape."""
    labels = evidence.first.labels
    return labels is not None and without_last_one(labels.shape) == without_last_one(evidence.shape)


def find_class_axis(evidence: TaskEvidence) -> int | None:
    """Returns the axis of the outputs that holds the classes, or None if there is none.

    Raises JobError if `class_axis` does not fit the outputs, or if several axes could be meant.
    """
    shape = evidence.shape
    rank = len(shape)
    labels = evidence.first.labels
    configured = evidence.setting("class_axis")
    if configured is not None and (rank > 2 or evidence.is_for_this_output("class_axis")):
        if not -rank < configured < rank or configured == 0:
            raise JobError(
                f"{evidence.key('class_axis')} is {configured}, but the outputs have shape {shape}, "
                "of which axis 0 is the examples'; correct it"
            )
        return configured % rank
    gives_classes = evidence.first.outputs.dtype.kind != "f"
    if rank == 1 or (gives_classes and evidence.setting("task") != "multilabel"):
        return None
    if evidence.is_decoded:
        return rank - 1  # Labels of another length may fit some other axis by chance.
    if rank == 2 or labels is None:
        return (evidence.hint.class_axis or -1) % rank
    return _class_axis_from_labels(evidence, labels.shape)


def _class_axis_from_labels(evidence: TaskEvidence, labels_shape: tuple[int, ...]) -> int:
    """Picks the class axis of outputs with three axes or more, by the labels' shape, the loss and the values."""
    shape = evidence.shape
    rank = len(shape)
    axes = list(range(rank - 1, 0, -1))
    lacking = [axis for axis in axes if shape[axis] > 1 and lacks_axis(labels_shape, shape, axis)]
    if not lacking and shape[-1] == 1:
        return rank - 1
    fitting = lacking or axes
    if evidence.hint.class_axis is not None and evidence.hint.class_axis % rank in fitting:
        return evidence.hint.class_axis % rank
    if len(fitting) > 1:
        for axis in fitting:
            if shape[axis] > 1 and _holds_classes(evidence, axis):
                return axis
    if len(lacking) > 1 and not evidence.has_usual_class_axis:
        raise unclear_axis_error(evidence)
    has_one_channel_first = not lacking and rank > 3 and shape[1] == 1 and shape[2] > 1 and evidence.ending != "softmax"
    return 1 if has_one_channel_first else fitting[0]


def unclear_axis_error(evidence: TaskEvidence) -> JobError:
    return JobError(
        f"the outputs have shape {evidence.shape}, and the classes could lie on several axes; "
        f"set {evidence.key('class_axis')}, which is 1 for PyTorch's own losses"
    )


def _holds_classes(evidence: TaskEvidence, axis: int) -> bool:
    """Returns whether the labels or the outputs add up to 1 along this axis, and its length is fixed."""
    if any(seen.outputs.shape[axis] != evidence.shape[axis] for seen in evidence.batches):
        return False
    if _has_outputs_shape(evidence):
        return are_one_hot(evidence.label_rows(axis))
    return add_up_to_one(evidence.output_rows(axis))


def _picks_one(evidence: TaskEvidence, axis: int) -> bool:
    """Returns whether the model chooses one class along this axis, as a softmax does."""
    by_the_model = evidence.ending in ("softmax", "logarithm") or evidence.hint.family == "categorical"
    return by_the_model or add_up_to_one(evidence.output_rows(axis))


def _has_an_answer_for_each_position(evidence: TaskEvidence, axis: int) -> bool:
    """Returns whether the axis runs over positions, as in a mask of (height, width) for an image with channels."""
    first = evidence.first
    rank = len(evidence.shape)
    if any(seen.outputs.shape[axis] != evidence.shape[axis] for seen in evidence.batches):
        return True
    is_masked_throughout = first.mask is not None and first.mask.ndim == rank
    follows_input = 2 < rank < first.first_input.ndim and tuple(first.first_input.shape[:rank]) == evidence.shape
    return (
        (is_masked_throughout or follows_input)
        and not _picks_one(evidence, axis)
        and not are_one_hot(evidence.label_rows(axis))
    )


def is_by_position(evidence: TaskEvidence, axis: int) -> bool:
    """Returns whether this axis of a binary task has an answer at each place, and not the two classes."""
    if evidence.shape[axis] == 1 or not _has_outputs_shape(evidence):
        return False
    if evidence.shape[axis] > 2 or _has_an_answer_for_each_position(evidence, axis):
        return True
    return not _picks_one(evidence, axis) and not are_one_hot(evidence.label_rows(axis))


def _may_be_classes(evidence: TaskEvidence, count: int) -> bool:
    """Returns whether the classes are named, or every label is the number of one of `count` classes."""
    labels = evidence.labels - set(evidence.labelling.ignored)
    return bool(evidence.labelling.classes) or labels <= set(range(max(2, count)))


def _has_at_most_two_labels(evidence: TaskEvidence) -> bool:
    return len(evidence.labels - set(evidence.labelling.ignored)) <= 2


def find_kind(evidence: TaskEvidence, axis: int | None, doubts: dict[str, OrchestratorError]) -> Kind | None:
    """Returns the kind of task, or None if it cannot be told. Adds any doubt to `doubts`."""
    labels = evidence.first.labels
    family = evidence.hint.family
    columns = 1 if axis is None else evidence.shape[axis]
    exclusive: Kind = "multiclass" if columns > 2 else "binary"
    if configured := evidence.setting("task"):
        return configured
    if evidence.first.outputs.dtype.kind != "f":
        is_binary = len(evidence.labelling.classes) == 2 or evidence.labels <= {0, 1, *evidence.labelling.ignored}
        if not evidence.wants_classes:
            return None
        return "binary" if is_binary else "multiclass"
    if labels is None:
        return None
    if axis is None or not _has_outputs_shape(evidence):
        classifies = (
            evidence.wants_classes or evidence.is_decoded or is_text(labels) or family not in (None, "regression")
        )
        is_likely = not _has_outputs_shape(evidence) and _may_be_classes(evidence, columns)
        return exclusive if classifies or is_likely else "regression"
    has_classifying_loss = family in ("binary", "categorical", "hinge") and _has_at_most_two_labels(evidence)
    if not (evidence.wants_classes or has_classifying_loss or is_text(labels)):
        return "regression"
    if columns == 1 or _has_an_answer_for_each_position(evidence, axis):
        return "binary"
    rows = evidence.label_rows(axis)
    if are_one_hot(rows):
        return exclusive
    return _multilabel_unless_in_doubt(evidence, axis, rows, doubts)


def _multilabel_unless_in_doubt(
    evidence: TaskEvidence, axis: int, rows: np.ndarray, doubts: dict[str, OrchestratorError]
) -> Kind | None:
    """Returns "multilabel" for labels that are not one-hot, or None if it has to add a doubt about that."""
    family = evidence.hint.family
    key = evidence.key("task")
    is_softmax = _picks_one(evidence, axis)
    is_each_alone = evidence.ending == "sigmoid" or family == "binary"
    if are_one_hot(rows[rows.any(1)]) and (is_softmax or not is_each_alone):
        doubts["kind"] = JobError(
            f'some labels are all 0 and the rest one-hot; set {key} to "multiclass" to leave those out as padding, '
            'or to "multilabel" to count them as having no label'
        )
    elif is_softmax:
        doubts["kind"] = JobError(
            "the model picks one class among its outputs, but the labels are not one-hot; "
            f'check them, or set {key} to "multilabel" to judge each output by itself'
        )
    elif evidence.first.first_input.shape[:-1] == evidence.shape:
        doubts["averaging"] = JobError(
            f'the outputs of shape {evidence.shape} could be for positions or for labels; set {key} to "binary" '
            'to score all together, or to "multilabel" to average over the columns'
        )
    if "kind" in doubts and not is_softmax:
        doubts["is_sigmoid"] = doubts["kind"]
    return None if "kind" in doubts else "multilabel"
