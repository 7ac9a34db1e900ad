"""Keeps texts for the record of a set's examples, within its bounds."""

from difflib import SequenceMatcher

import numpy as np

from orchestrator.core import limits
from orchestrator.core.formatting import shortened, storable
from orchestrator.evaluation.answering import Written
from orchestrator.protocol.records import INPUT, LABEL

# Comparing two texts takes time that grows with the square of their length.
_COMPARED_CHARACTERS = 500


class TextRoom:
    """The room that is left for one kind of text in a record."""

    def __init__(self) -> None:
        self._left = limits.RECORDED_TEXT_CHARACTERS

    def kept_part(self, text: str) -> str:
        """Returns as much of the text as the limits allow. An ellipsis marks a cut."""
        room = max(0, min(limits.EXAMPLE_TEXT_CHARACTERS, self._left))
        kept = text if len(text) <= room else text[:room] + "…"
        self._left -= len(kept)
        return storable(kept)


def _unlikeness(reference: str, answer: str) -> float:
    """Returns 0 for an answer that equals its reference, and up to 1 for one that shares no character with it."""
    return 1 - SequenceMatcher(None, reference[:_COMPARED_CHARACTERS], answer[:_COMPARED_CHARACTERS], False).ratio()


class WrittenTexts:
    """Turns a set's written answers into the arrays of its record."""

    def __init__(self, count: int | None, *, wants_exact_match: bool) -> None:
        """`count` is the number of examples, among which the room is shared out if it is known."""
        self._share = min(limits.EXAMPLE_TEXT_CHARACTERS, limits.RECORDED_TEXT_CHARACTERS // (count or 1)) - len(" … ")
        self._wants_exact_match = wants_exact_match
        self._rooms = {name: TextRoom() for name in (INPUT, LABEL, "prediction")}

    def _kept(self, name: str, texts: list[str]) -> np.ndarray:
        return np.array([self._rooms[name].kept_part(shortened(text, self._share)) for text in texts], object)

    def arrays(self, written: Written) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns what every checkpoint shares of these examples, and what this one has answered."""
        inputs = [question.text for question in written.questions]
        references = [question.reference for question in written.questions]
        texts = [answer.text for answer in written.answers]
        answers = {
            "prediction": self._kept("prediction", texts),
            "is_cut": np.array([answer.is_cut for answer in written.answers]),
            "badness": np.array(list(map(_unlikeness, references, texts)), np.float32),
        }
        if self._wants_exact_match:
            answers["is_right"] = np.array(list(map(str.__eq__, references, texts)))
        return {INPUT: self._kept(INPUT, inputs), LABEL: self._kept(LABEL, references)}, answers
