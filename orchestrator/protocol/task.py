"""What a job's outputs and labels mean. A worker settles it, the daemon stores it, and every metric reads it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from orchestrator.core.errors import short_list

Kind = Literal["binary", "multiclass", "multilabel", "regression"]
# "scores" were fitted to labels of 0 and 1, but may leave that range. "classes" are the model's own choice.
Form = Literal["logits", "log-probabilities", "probabilities", "scores", "classes"]
# Whether a job may take our shortcuts, such as tuned graphs, batches side by side and episodes in lockstep.
Route = Literal["fast", "plain"]
Label = int | float | str
DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class Description:
    """What one output of a model means. `kind` and `form` are None where they are in doubt or have no meaning."""

    kind: Kind | None = None
    form: Form | None = None
    # Whether each logit becomes a probability by itself, and not through a softmax with the others.
    is_sigmoid: bool = False
    # It counts from the examples' axis, which is 0. It is None when the outputs have no axis for classes.
    class_axis: int | None = None
    class_count: int | None = None
    classes: list[Label] = field(default_factory=list)
    ignored: list[Label] = field(default_factory=list)
    is_masked: bool = False
    threshold: float = DEFAULT_THRESHOLD
    blank: int | None = None

    def __str__(self) -> str:
        parts: list[str] = [self.kind or "not needed by its metrics"]
        if self.class_count:
            names = f" ({short_list(self.classes)})" if self.classes else ""
            axis = "" if self.class_axis is None else f" on axis {self.class_axis}"
            noun = "labels" if self.kind == "multilabel" else "classes"
            parts.append(f"{self.class_count} {noun}{names}{axis}")
        if self.form:
            parts.append(f"outputs are {self.form}")
        if self.kind in ("binary", "multilabel") and self.form != "classes":
            parts.append(f"threshold {self.threshold:g}")
        if self.is_masked:
            parts.append("masked positions do not count")
        if self.ignored:
            parts.append(f"ignores the label {' and '.join(map(str, self.ignored))}")
        if self.blank is not None:
            parts.append(f"CTC's blank is {self.blank}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Settled:
    """What a job's first evaluation found, and its later ones must agree with."""

    # The key is the output's name in `metrics`, which is empty for a job that scores one output.
    descriptions: dict[str, Description] = field(default_factory=dict)
    # The columns of a table, in the order in which they made up the model's input.
    columns: list[str] = field(default_factory=list)
    # What the second opinion found. None until there has been one.
    route: Route | None = field(default=None, compare=False)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | None) -> "Settled":
        stored = json.loads(text or "{}")
        descriptions = {name: Description(**fields) for name, fields in stored.pop("descriptions", {}).items()}
        return cls(descriptions, **stored)

    def contradicts(self, other: "Settled") -> bool:
        """Returns whether the two read an output differently. What only one of them had to decide is no difference."""
        for name, ours in self.descriptions.items():
            theirs = other.descriptions.get(name)
            if not theirs:
                continue
            for key in ("kind", "form", "class_axis", "classes"):
                our_value = getattr(ours, key)
                their_value = getattr(theirs, key)
                if our_value and their_value and our_value != their_value:
                    return True
        return False

    def lines(self) -> list[str]:
        """Returns a line of text for each output."""
        return [f"{name}: {output}" if name else str(output) for name, output in self.descriptions.items()]
