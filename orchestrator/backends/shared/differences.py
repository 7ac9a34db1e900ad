"""Collects and reports the differences that keep a checkpoint from fitting a model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.core.errors import EvaluationError, short_list

# This matches the state that only training needs. A checkpoint may hold it although the model does not.
TRAINING_STATE = re.compile(
    r"(^|/)((\w*_)?(optimizer|optimiser)s?(_\d+)?|_?(compiled?_)?metrics(_\w+)?|\w*_(tracker|metric)"
    r"|keras_api|_?seed_generators?|_random_generator|save_counter)(/|$)"
)
NO_AVERAGES = 'weights = "ema" is set, but the checkpoint stores no moving averages of the model\'s weights'


class DoesNotFit(EvaluationError):
    """The checkpoint's weights differ from the model's in their names or shapes."""


@dataclass
class Differences:
    """The weights in which a checkpoint and a model differ. It is false if there are none."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))

    def compare_shapes(self, name: str, stored: Iterable[int], wanted: Iterable[int | None]) -> None:
        """Notes the weight as reshaped if its stored shape is not the wanted one."""
        stored = tuple(stored)
        wanted = tuple(wanted)
        if stored != wanted:
            self.reshaped.append(f"{name} is {stored} in the checkpoint but {wanted} in the model")

    def check(self, advice: str = "") -> None:
        """Raises DoesNotFit if there is any difference. `advice` is added to the end of the message."""
        if not self:
            return
        headings = ("missing from the checkpoint", "unexpected in the checkpoint", "another shape", "renamed")
        parts = [
            f"{heading}: {short_list(items, 4)}"
            for heading, items in zip(headings, vars(self).values(), strict=True)
            if items
        ]
        raise DoesNotFit(f"the checkpoint does not fit the model; {'; '.join(parts)}{advice}")
