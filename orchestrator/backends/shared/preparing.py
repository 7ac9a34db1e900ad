"""What a model can ask to have done to its data before it is kept, such as tokenising."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.shared.inputs import ImageShape

# Which rows of the batch it is, with their inputs and their labels.
Piece = tuple[slice, Any, Any]
LABEL_NAMES = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Preparer:
    """Equal ones give the same data. This one only takes the labels out of a dict that has them among the inputs."""

    # The job's `label`.
    label: Any = None
    # How to decode a folder of images. None leaves that to the preparer, which then gets their paths.
    images: ImageShape | None = None
    batch_size: int | None = None
    # It adds to them as it works, by their subject.
    warnings: dict[str, str] = field(default_factory=dict, compare=False)

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str] | None:
        """Of those that a table offers, the ones to read by name. None stacks them all, as for any model."""
        return None

    def split(self, x: Any, y: Any) -> tuple[Any, Any]:
        names = [self.label] if isinstance(self.label, str) else LABEL_NAMES
        name = next((name for name in names if isinstance(x, dict) and len(x) > 1 and name in x), None)
        if name is None or y is not None:
            return x, y
        return {key: value for key, value in x.items() if key != name}, x[name]

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        yield slice(None), *self.split(x, y)
