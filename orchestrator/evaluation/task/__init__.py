"""Settles what an output and its labels mean, from the config, the model's loss and last ops, and the data.

A doubt is no error until a metric needs the answer: the accuracy of ten classes is the same for logits and
probabilities, so a job that asks for nothing else is never held over that.
"""

from dataclasses import dataclass, field, replace

from orchestrator.core.errors import EvaluationError, JobError, OrchestratorError
from orchestrator.evaluation.task.evidence import TaskEvidence
from orchestrator.evaluation.task.form import find_form
from orchestrator.evaluation.task.kind import find_class_axis, find_kind, is_by_position, unclear_axis
from orchestrator.protocol.task import DEFAULT_THRESHOLD, Description, Label, Settled
from orchestrator.runtime.labels import PADDING_LABEL, Labelling


@dataclass(frozen=True)
class Reading:
    """A description, with what is in doubt about it at this checkpoint."""

    description: Description
    labelling: Labelling
    # By the field of the description; "averaging" is whether a multi-label output's columns are labels at all.
    doubts: dict[str, OrchestratorError] = field(default_factory=dict)
    # Only the range of earlier outputs says that these are probabilities, so each batch must bear it out.
    is_form_guessed: bool = False
    # Only the outputs tell the classes' axis or a lone score's form, so each checkpoint is looked at.
    is_provisional: bool = False

    def require(self, what: str) -> Description:
        if what in self.doubts:
            raise self.doubts[what]
        return self.description

    def ignoring(self, label: Label) -> "Reading":
        return replace(self, labelling=replace(self.labelling, ignored=[*self.labelling.ignored, label]))


def labelling_for(classes: list[Label], configured: Label | None, losses_own: int | None) -> Labelling:
    ignored = [label for label in [losses_own if configured is None else configured] if label is not None]
    return Labelling(classes, [*ignored, *([] if PADDING_LABEL in (*classes, *ignored) else [PADDING_LABEL])])


def _find_blank(evidence: TaskEvidence, doubts: dict[str, OrchestratorError]) -> int | None:
    job, is_ctc_loss = evidence.job, evidence.hint.family == "ctc"
    is_ctc = is_ctc_loss or "label_error_rate" in evidence.metrics if job.ctc is None else job.ctc
    if not is_ctc or len(evidence.shape) != 3:
        return None
    count = evidence.shape[-1]
    if not -count <= job.blank < count:
        doubts["blank"] = JobError(f"`blank` is {job.blank}, but the model has {count} classes; correct it")
    if job.blank != -1 or is_ctc_loss:
        return 0 if job.blank == -1 else job.blank % count
    if evidence.has_label_before_others(count - 1):
        doubts["blank"] = JobError(
            f"CTC's blank would be the last class, {count - 1}, but the labels use that; set blank = 0, "
            "as Keras's and PyTorch's losses have it, or to whichever class the trainer used"
        )
    return count - 1


def _hidden_mask(evidence: TaskEvidence) -> JobError:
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


def settle(evidence: TaskEvidence, earlier: Settled) -> Reading:
    before, doubts = earlier.descriptions.get(evidence.output), dict[str, OrchestratorError]()
    axis = find_class_axis(evidence)
    kind = find_kind(evidence, axis, doubts)
    kinds = {kind, before and before.kind}
    if "multilabel" in kinds and kinds & {"binary", "multiclass"} and before and not evidence.setting("task"):
        doubts["kind"] = EvaluationError(
            f"this checkpoint's task is {kind}, but that of the job's earlier ones was {before.kind}; "
            f"set {evidence.key('task')}, or use two jobs"
        )
    if before and None not in (before.class_axis, axis) and before.class_axis != axis and kind == before.kind:
        doubts["kind"] = EvaluationError(
            f"this checkpoint has its classes on axis {axis}, but the job's earlier ones seemed to have them on "
            f"axis {before.class_axis}; set {evidence.key('class_axis')}"
        )
    is_told = evidence.has_usual_class_axis or evidence.hint.class_axis or evidence.setting("class_axis")
    if kind == "multilabel" and len(evidence.shape) > 2 and not is_told:
        doubts["kind"] = unclear_axis(evidence)
    if kind == "binary" and axis is not None and is_by_position(evidence, axis):
        axis = None
    columns = 1 if axis is None else evidence.shape[axis]
    classifies = kind != "regression" and bool(kind or evidence.wants_classes)
    is_sigmoid = columns == 1 or kind == "multilabel" or evidence.hint.family == "binary"
    form, is_guessed = find_form(evidence, axis, is_sigmoid, earlier, doubts) if classifies else (None, False)
    classes = evidence.labelling.classes if classifies else []
    if not classes and kind == "binary" and columns == 1 and evidence.hint.family == "hinge" and -1 in evidence.labels:
        classes = [-1, 1]
    configured = evidence.setting("ignore_label")
    ignored = evidence.labelling.ignored
    if kind == "regression" or not (classifies or evidence.is_decoded):
        ignored = [configured] if configured is not None and evidence.is_for_this_output("ignore_label") else []
    if configured is None and not evidence.is_masked and evidence.counts_padding(evidence.padding.values):
        doubts["is_masked"] = _hidden_mask(evidence)
    is_counted = kind in ("binary", "multiclass", "multilabel") and (form != "classes" or kind == "multilabel")
    description = Description(
        kind=kind,
        form=form,
        is_sigmoid=is_sigmoid and classifies,
        class_axis=axis if classifies else None,
        class_count=(columns if kind == "multilabel" else max(2, columns)) if is_counted else len(classes) or None,
        classes=classes,
        ignored=[label for label in ignored if label != PADDING_LABEL or PADDING_LABEL in evidence.labels],
        is_masked=evidence.is_masked,
        threshold=evidence.setting("threshold") or DEFAULT_THRESHOLD,
        blank=_find_blank(evidence, doubts),
    )
    is_provisional = axis is not None and evidence.shape[1:].count(columns) > 1 and evidence.hint.class_axis is None
    is_provisional |= is_guessed and is_sigmoid and evidence.hint.family is None
    return Reading(description, Labelling(classes, ignored), doubts, is_guessed, is_provisional)
