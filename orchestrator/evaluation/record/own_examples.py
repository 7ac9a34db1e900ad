"""Keeps the examples that a `python` job records itself, and turns their numbers into metrics."""

import math
import operator
from contextlib import suppress
from typing import Any

import numpy as np

from orchestrator.analysis import paired
from orchestrator.analysis.examples import pack, pack_column
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError
from orchestrator.core.formatting import storable
from orchestrator.core.secrets import hide_in_text
from orchestrator.evaluation.record.texts import TextRoom
from orchestrator.evaluation.returned import as_number
from orchestrator.protocol.messages import Result
from orchestrator.protocol.records import OWN_NUMBER, OWN_TEXT, ROW, Record, RecordHeader


def _checked_id(id_: Any) -> int | str:
    """Returns an example's id as a whole number or as text. Raises EvaluationError if it is neither."""
    if isinstance(id_, str) and len(id_) <= limits.EXAMPLE_ID_CHARACTERS:
        return hide_in_text(storable(str(id_)))
    with suppress(TypeError):
        return operator.index(id_)
    raise EvaluationError(
        f"an example's id must be a whole number or a text of up to {limits.EXAMPLE_ID_CHARACTERS} characters, "
        f"not the {type(id_).__name__} {id_!r:.60}"
    )


class OwnExamples:
    """The examples of one evaluation. An example may lack some of the values that others have."""

    def __init__(self) -> None:
        # Each example's place in the order of recording, by its id.
        self._places: dict[str, int] = {}
        self._are_ids_numbers = True
        # These hold the values of each name by the place of their example.
        self._numbers: dict[str, dict[int, float]] = {}
        self._texts: dict[str, dict[int, str]] = {}
        self._room = TextRoom()

    def __len__(self) -> int:
        return len(self._places)

    @property
    def number_names(self) -> list[str]:
        return list(map(storable, self._numbers))

    def add(self, id_: Any, values: dict[str, Any]) -> None:
        """Records one example. Raises EvaluationError for a repeated id, for an unfit value, or past a limit."""
        id_ = _checked_id(id_)
        if str(id_) in self._places:
            raise EvaluationError(f"the example {id_!r:.60} was recorded twice; give each example an id of its own")
        if len(self) >= limits.PAIRED_EXAMPLES:
            raise EvaluationError(f"the job recorded over {limits.PAIRED_EXAMPLES} examples, which is the limit")
        place = self._places[str(id_)] = len(self)
        self._are_ids_numbers &= isinstance(id_, int) and abs(id_) < 2**63
        for name, value in values.items():
            if isinstance(value, str):
                self._texts.setdefault(name, {})[place] = hide_in_text(self._room.kept_part(value))
            elif value is not None:
                self._numbers.setdefault(name, {})[place] = as_number(
                    value, f"an example's {name!r}, unless it is text,"
                )
            if name in self._numbers and name in self._texts:
                raise EvaluationError(
                    f"{name!r} is a number in some examples and text in others; use None for no value"
                )
        if len(self._numbers) + len(self._texts) > limits.VALUES_PER_EXAMPLE:
            raise EvaluationError(
                f"the examples have over {limits.VALUES_PER_EXAMPLE} names of values, which is the limit"
            )

    def add_to(self, result: Result) -> None:
        """Adds each number's mean to the scores, and the examples to the record.

        They are sorted by id, so that two evaluations pair up in whatever order they met them.
        """
        ids = np.array(list(self._places), np.int64 if self._are_ids_numbers else str)
        order = np.argsort(ids, kind="stable").tolist()
        ids = ids[order]
        example_set = paired.fingerprint(ids)
        answers = {}
        for name, numbers in self._numbers.items():
            values = np.array([numbers.get(place, math.nan) for place in order])
            is_given = np.array([place in numbers for place in order])
            with np.errstate(all="ignore"):
                result.scores["default", storable(name)] = float(values[is_given].mean())
            outcomes = paired.pack(example_set, np.where(is_given, values, 0), is_given.astype(float))
            result.outcomes["default", storable(name)] = outcomes
            answers[OWN_NUMBER + storable(name)] = values
        for name, texts in self._texts.items():
            answers[OWN_TEXT + storable(name)] = np.array([texts.get(place) for place in order], object)
        header = RecordHeader(len(ids))
        result.records["default"] = Record(header, example_set, {ROW: pack_column(ids)}, pack(answers, compress=True))
