"""What a model can ask to have done to its data before it is kept, such as tokenising."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.backends.shared.inputs import ImageShape

# A part of a batch: the slice of its rows, with their inputs and their labels.
Piece = tuple[slice, Any, Any]
LABEL_NAMES = ("labels", "label", "targets", "target", "y")


class Question(NamedTuple):
    """An example that a model is to answer in writing."""

    prompt: list[int]
    # The prompt as people read it, and the answer that is wanted.
    text: str
    reference: str
    # The tokens that the reference takes, with its end.
    room: int
    # The token with which a chat template ends the answer's turn, and the text that it puts before the answer.
    end: int | None = None
    lead: str = ""


class Answer(NamedTuple):
    """What a model has written, and whether it was stopped at the limit."""

    text: str
    is_cut: bool


@dataclass(frozen=True)
class Preparer:
    """Prepares batches for a model. Preparers that are equal produce the same data.

    This base class only takes the labels out of a dict that has them among the inputs.
    """

    # The job's `label`.
    label: Any = None
    # How to decode a folder of images. None leaves that to the preparer, which then gets their paths.
    images: ImageShape | None = None
    batch_size: int | None = None
    # The warnings that it has collected so far, by their subject.
    warnings: dict[str, str] = field(default_factory=dict, compare=False)

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str] | None:
        """Returns which of a table's columns to read by name. None means that all are stacked, as for any model."""
        return None

    def split(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Returns the inputs and the labels, after taking the labels out of `x` if they are there and `y` is None."""
        if y is not None or not isinstance(x, dict) or len(x) < 2:
            return x, y
        label_names = [self.label] if isinstance(self.label, str) else LABEL_NAMES
        for name in label_names:
            if name in x:
                return {key: value for key, value in x.items() if key != name}, x[name]
        return x, y

    def questions(self, x: Any, y: Any) -> list[Question] | None:
        """Returns what a model that writes is to answer in a batch as the data gave it, or None if there is nothing."""
        return None

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        """Yields the prepared batch, in one piece or in several."""
        yield slice(None), *self.split(x, y)
