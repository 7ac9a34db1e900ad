"""Settles what an output and its labels mean, from the config, the model's loss and last ops, and the data.

A doubt is no error until a metric needs the answer: the accuracy of ten classes is the same for logits and
probabilities, so a job that asks for nothing else is never held over that.
"""

from dataclasses import dataclass, field, replace

from orchestrator.core.errors import EvaluationError, JobError, OrchestratorError
from orchestrator.evaluation.task.evidence import TaskEvidence
from orchestrator.evaluation.task.form import find_form
from orchestrator.evaluation.task.kind import find_class_axis, find_kind, is_by_position, unclear_axis_error
from orchestrator.protocol.task import DEFAULT_THRESHOLD, Description, Form, Kind, Label, Settled
from orchestrator.runtime.labels import PADDING_LABEL, Labelling


@dataclass(frozen=True)
class Reading:
    """A description of an output's task, with what is in doubt about it at this checkpoint."""

    description: Description
    labelling: Labelling
    # The keys are fields of the description, and "averaging": whether a multi-label output's columns are labels at all.
    doubts: dict[str, OrchestratorError] = field(default_factory=dict)
    # Only the range of earlier outputs says that these are probabilities, so each batch must bear it out.
    is_form_guessed: bool = False
    # Only the outputs tell the classes' axis or a lone score's form, so each checkpoint is looked at.
    is_provisional: bool = False

    def require(self, what: str) -> Description:
        """Returns the description, or raises the stored error if the field `what` is in doubt."""
        if what in self.doubts:
            raise self.doubts[what]
        return self.description

    def ignoring(self, label: Label) -> "Reading":
        """Returns a copy that also ignores this label."""
        return replace(self, labelling=replace(self.labelling, ignored=[*self.labelling.ignored, label]))


def labelling_for(classes: list[Label], configured: Label | None, ignored_by_loss: int | None) -> Labelling:
    """Returns a labelling that ignores the configured label, or else the loss's, and padding unless it is a class."""
    label = ignored_by_loss if configured is None else configured
    ignored: list[Label] = [] if label is None else [label]
    if PADDING_LABEL not in (*classes, *ignored):
        ignored.append(PADDING_LABEL)
    return Labelling(classes, ignored)


def _find_blank(evidence: TaskEvidence, doubts: dict[str, OrchestratorError]) -> int | None:
    """Returns the class that is CTC's blank, or None if the output is not decoded by CTC."""
    job = evidence.job
    is_ctc_loss = evidence.hint.family == "ctc"
    is_ctc = job.ctc
    if is_ctc is None:
        is_ctc = is_ctc_loss or "label_error_rate" in evidence.metrics
    if not is_ctc or len(evidence.shape) != 3:
        return None
    count = evidence.shape[-1]
    if not -count <= job.blank < count:
        doubts["blank"] = JobError(f"`blank` is {job.blank}, but the model has {count} classes; correct it")
    if job.blank != -1:
        return job.blank % count
    if is_ctc_loss:
        return 0
    if evidence.has_label_before_others(count - 1):
        doubts["blank"] = JobError(
            f"CTC's blank would be the last class, {count - 1}, but the labels use that; set blank = 0, "
            "as Keras's and PyTorch's losses have it, or to whichever class the trainer used"
        )
    return count - 1


def _missing_mask_error(evidence: TaskEvidence) -> JobError:
    """Returns the error for a model whose inputs are padded, but whose outputs come without a mask."""
    problem = (
        "the inputs are padded and the graph looks for padding, but this format does not say which outputs it masks"
    )
    if evidence.padding.is_mask_known:
        problem = "the model masks its padded inputs, but a later layer drops the mask, so the padding would count"
    return JobError(
        f"{problem}; "
        f"set {evidence.key('ignore_label')} to the label of padded positions, or give them a weight of 0. "
        f"To count them too, set it to {PADDING_LABEL}"
    )


def _doubt_about_kind(
    evidence: TaskEvidence, before: Description | None, kind: Kind | None, axis: int | None
) -> OrchestratorError | None:
    """Returns an error if the class axis is unclear, or if it or the kind differs from earlier checkpoints'."""
    is_axis_known = evidence.has_usual_class_axis or evidence.hint.class_axis or evidence.setting("class_axis")
    if kind == "multilabel" and len(evidence.shape) > 2 and not is_axis_known:
        return unclear_axis_error(evidence)
    if not before:
        return None
    if None not in (before.class_axis, axis) and before.class_axis != axis and kind == before.kind:
        return EvaluationError(
            f"this checkpoint has its classes on axis {axis}, but the job's earlier ones seemed to have them on "
            f"axis {before.class_axis}; set {evidence.key('class_axis')}"
        )
    kinds = {kind, before.kind}
    if "multilabel" in kinds and kinds & {"binary", "multiclass"} and not evidence.setting("task"):
        return EvaluationError(
            f"this checkpoint's task is {kind}, but that of the job's earlier ones was {before.kind}; "
            f"set {evidence.key('task')}, or use two jobs"
        )
    return None


def _ignored_labels(evidence: TaskEvidence, kind: Kind | None, classifies: bool) -> list[Label]:
    """Returns the labels that do not count. An output of plain numbers ignores only one that is set for it."""
    if kind != "regression" and (classifies or evidence.is_decoded):
        return evidence.labelling.ignored
    configured = evidence.setting("ignore_label")
    if configured is not None and evidence.is_for_this_output("ignore_label"):
        return [configured]
    return []


def _class_count(kind: Kind | None, form: Form | None, columns: int, classes: list[Label]) -> int | None:
    """Returns the number of classes, from the outputs' columns if those are scores, and otherwise from the names."""
    if kind == "multilabel":
        return columns
    if kind in ("binary", "multiclass") and form != "classes":
        return max(2, columns)
    return len(classes) or None


def settle(evidence: TaskEvidence, earlier: Settled) -> Reading:
    """Works out one output's task from the evidence, and from what the job's earlier checkpoints have settled."""
    doubts: dict[str, OrchestratorError] = {}
    family = evidence.hint.family
    axis = find_class_axis(evidence)
    kind = find_kind(evidence, axis, doubts)
    if doubt := _doubt_about_kind(evidence, earlier.descriptions.get(evidence.output), kind, axis):
        doubts["kind"] = doubt
    if kind == "binary" and axis is not None and is_by_position(evidence, axis):
        axis = None

    columns = 1 if axis is None else evidence.shape[axis]
    classifies = kind != "regression" and bool(kind or evidence.wants_classes)
    is_sigmoid = columns == 1 or kind == "multilabel" or family == "binary"
    form: Form | None = None
    is_guessed = False
    classes: list[Label] = []
    if classifies:
        form, is_guessed = find_form(evidence, axis, is_sigmoid, earlier, doubts)
        classes = evidence.labelling.classes
    if not classes and kind == "binary" and columns == 1 and family == "hinge" and -1 in evidence.labels:
        classes = [-1, 1]

    ignored = _ignored_labels(evidence, kind, classifies)
    may_lack_mask = evidence.setting("ignore_label") is None and not evidence.is_masked
    if may_lack_mask and evidence.counts_padding(evidence.padding.values):
        doubts["is_masked"] = _missing_mask_error(evidence)

    description = Description(
        kind=kind,
        form=form,
        is_sigmoid=is_sigmoid and classifies,
        class_axis=axis if classifies else None,
        class_count=_class_count(kind, form, columns, classes),
        classes=classes,
        ignored=[label for label in ignored if label != PADDING_LABEL or PADDING_LABEL in evidence.labels],
        is_masked=evidence.is_masked,
        threshold=evidence.setting("threshold") or DEFAULT_THRESHOLD,
        blank=_find_blank(evidence, doubts),
    )
    is_axis_guessed = axis is not None and evidence.shape[1:].count(columns) > 1 and evidence.hint.class_axis is None
    is_lone_form_guessed = is_guessed and is_sigmoid and family is None
    is_provisional = is_axis_guessed or is_lone_form_guessed
    return Reading(description, Labelling(classes, ignored), doubts, is_guessed, is_provisional)
