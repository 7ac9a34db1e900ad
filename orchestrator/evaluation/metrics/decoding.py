"""Decodes outputs and labels to token ids, and through a vocabulary to text."""

from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import EvaluationError, JobError, did_you_mean
from orchestrator.core.files.textfiles import ENCODING_ADVICE, read_lines, unicode_encoding
from orchestrator.core.paths import absolute
from orchestrator.evaluation.metrics.view import View
from orchestrator.runtime.arrays import is_text

_WORD_START = "▁"
Tokens = list[int] | str


def _token_on(line: str) -> str:
    # SentencePiece and others put a count after a tab.
    if token := line.partition("\t")[0].strip():
        return token
    # A line of spaces alone is the space token.
    return " " if " " in line else ""


def _read_tokens(path: Path, code_page: str | None) -> list[str]:
    """Returns the token on each line of a vocabulary. Raises JobError if the file's encoding is unknown."""
    lines = read_lines(path, "vocabulary", code_page)
    if not (code_page or unicode_encoding(path)):
        raise JobError(f"{path} is not Unicode; {ENCODING_ADVICE}")
    return [_token_on(line) for line in lines]


class Vocabulary:
    """A file of tokens. A line's number from 0 is its token's id, so a stray line shifts all that follow."""

    def __init__(self, path: Path, code_page: str | None = None) -> None:
        self._path = path
        self._lines = _read_tokens(path, code_page)

    def tokens(self, classes: int | None, *, ctc: bool) -> list[str]:
        """Returns the tokens in the order of their ids. The model's number of classes settles if blank lines count.

        Raises EvaluationError if no reading of the file fits that number.
        """
        lines = self._lines
        filled = [line for line in lines if line]
        if classes is None:
            if len(filled) < len(lines):
                raise EvaluationError(
                    f"{self._path}, line {lines.index('') + 1} is blank, which could be a token or nothing; "
                    "remove it, or write a token such as <pad>"
                )
            return lines
        # With CTC, one blank line could be the blank class or a stray line.
        is_ambiguous = ctc and len(lines) == classes == len(filled) + 1
        if not is_ambiguous:
            readings = (filled, lines, [line for line in filled if line != " "])
            # CTC's blank need not have a line.
            sizes = (classes, classes - 1) if ctc else (classes,)
            for size in sizes:
                for tokens in readings:
                    if len(tokens) == size:
                        return tokens
        if len(lines) == len(filled) < classes and " " not in lines[0].strip() and not ctc and classes % 8 == 0:
            return lines  # Output layers are often padded to a round size.
        blank = f", line {lines.index('') + 1} being blank" if "" in lines else ""
        raise EvaluationError(
            f"{self._path} has {len(lines)} lines{blank}, but the model has {classes} classes; "
            f"line 1 ({lines[0]!r:.40}) must be the token with id 0, with no title or header above it"
        )


def _token_ids(array: np.ndarray) -> np.ndarray:
    """Returns a row of ids for each example, taking the highest score where there are scores for classes."""
    if array.ndim == 3 and array.shape[-1] > 1:
        return array.argmax(-1)
    return array.reshape(len(array), -1)


class Decoder:
    """Turns a batch's labels into references and its outputs into hypotheses, as a job's settings say."""

    def __init__(self, job: DatasetJob, base: Path) -> None:
        self._job = job
        self._vocabulary = Vocabulary(absolute(job.vocabulary, base), job.encoding) if job.vocabulary else None
        self._names = {entry.name for entry in job.metric_entries}
        self._by_classes: dict[int | None, list[str]] = {}
        if isinstance(job.end_token, str) and not self._vocabulary and not job.end_token.isdecimal():
            raise JobError("`end_token` is a word, so it needs `vocabulary`; or give its id")

    def is_needed_for(self, view: View) -> bool:
        """Returns whether outputs and labels are texts or sequences to decode, and not classes by position."""
        is_sequence = view.description.blank is not None or self._job.end_token is not None or self._vocabulary
        has_text = is_text(view.outputs) or (is_text(view.labels) and view.outputs.ndim > view.labels.ndim + 1)
        return bool(is_sequence or has_text)

    def _is_ctc(self, view: View) -> bool:
        asks_for_it = "label_error_rate" in self._names if self._job.ctc is None else self._job.ctc
        return asks_for_it or view.description.blank is not None

    def _tokens(self, view: View) -> list[str]:
        """Returns the vocabulary as it fits this output, or an empty list if the job has none."""
        if self._vocabulary is None:
            return []
        classes = view.outputs.shape[-1] if view.outputs.ndim == 3 and view.outputs.dtype.kind == "f" else None
        if classes not in self._by_classes:
            self._by_classes[classes] = self._vocabulary.tokens(classes, ctc=self._is_ctc(view))
        return self._by_classes[classes]

    def _end_id(self, tokens: list[str]) -> int | None:
        """Returns the id of the job's end token, if it has one. Raises JobError if the vocabulary lacks it."""
        end = self._job.end_token
        if isinstance(end, str) and end in tokens:
            return tokens.index(end)
        if isinstance(end, str) and not end.isdecimal():
            raise JobError(f"`end_token` is {end!r}, which is not in {self._job.vocabulary}{did_you_mean(end, tokens)}")
        return None if end is None else int(end)

    def _rows(
        self, array: np.ndarray, shown: np.ndarray | None, end: int | None, blank: int | None, *, collapse: bool
    ) -> list[Tokens]:
        """Returns each example's text, or its ids up to the end token without padding and blanks.

        `shown` says which positions count, and `collapse` merges repeated ids first.
        """
        if is_text(array):
            if array.size != len(array):
                raise EvaluationError(f"text must be one string for each example, not shape {array.shape}")
            return [item.decode("utf-8", "replace") if isinstance(item, bytes) else str(item) for item in array.ravel()]
        ids = _token_ids(array)
        if array.ndim > 3 or (ids != np.round(ids)).any():
            raise EvaluationError(
                f"shape {array.shape} of {array.dtype} is neither token ids nor scores (examples, positions, classes)"
            )
        rows: list[Tokens] = []
        for index, row in enumerate(ids.astype(np.int64)):
            if shown is not None:
                row = row[shown[index]]
            if collapse and row.size:
                row = row[np.append(True, row[1:] != row[:-1])]
            kept = row[(row >= 0) & (row != blank)].tolist()
            if end in kept:
                kept = kept[: kept.index(end)]
            rows.append(kept)
        return rows

    def _shown(self, view: View) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Returns the positions that count in the labels, and those in the outputs. None means all."""
        if self._job.end_token is None:
            view.reading.require("is_masked")
        labels = view.labels
        outputs = view.outputs
        mask = view.seen.mask
        in_outputs = mask if mask is not None and mask.ndim == 2 else None
        if is_text(labels) or labels.ndim < 2:
            return None, in_outputs
        ids = _token_ids(labels)
        in_labels = ~view.reading.labelling.is_ignored(ids)
        # Scores that were given the reference token by token have a position for each of its own.
        if view.description.blank is None and outputs.ndim == 3 and outputs.shape[:2] == ids.shape:
            if in_outputs is not None:
                in_labels = in_labels & in_outputs
            if self._job.end_token is None:
                in_outputs = in_labels
        return in_labels, in_outputs

    def comparable(self, view: View) -> list[tuple[Tokens, Tokens]]:
        """Returns pairs of a reference and a hypothesis, as ids unless either is text."""
        sides: Any = self.sequences(view)
        if any(isinstance(rows[0], str) for rows in sides):
            sides = self.texts(view)
        return list(zip(*sides, strict=True))

    def sequences(self, view: View) -> tuple[list[Tokens], list[Tokens]]:
        """Returns the references and the hypotheses. Greedy CTC decoding merges repeats, then drops blanks."""
        outputs = view.outputs
        end = self._end_id(self._tokens(view))
        blank = view.reading.require("blank").blank if self._is_ctc(view) else None

        in_labels, in_outputs = self._shown(view)
        references = self._rows(view.labels, in_labels, end, blank, collapse=False)
        hypotheses = self._rows(outputs, in_outputs, end, blank, collapse=blank is not None)
        largest = max((max(row, default=0) for row in references if not isinstance(row, str)), default=0)
        if outputs.ndim == 3 and 1 < outputs.shape[-1] <= largest:
            raise EvaluationError(
                f"the label {largest} is outside the model's {outputs.shape[-1]} classes; check the labels"
            )
        return references, hypotheses

    def _text(self, row: Tokens, tokens: list[str], separator: str) -> str:
        """Returns one row as text. Without a vocabulary, its ids stand for words."""
        if isinstance(row, str):
            return row
        if not tokens:
            return " ".join(map(str, row))
        if row and max(row) >= len(tokens):
            raise EvaluationError(
                f"the token id {max(row)} is outside {self._job.vocabulary}, which has {len(tokens)} tokens"
            )
        return separator.join(tokens[index] for index in row).replace(_WORD_START, " ").strip()

    def texts(self, view: View) -> tuple[list[str], list[str]]:
        """Returns the references and the hypotheses as text. Raises JobError if that needs a missing vocabulary."""
        tokens = self._tokens(view)
        separator = self._job.separator
        references, hypotheses = self.sequences(view)
        are_strings = [isinstance(rows[0], str) for rows in (references, hypotheses)]
        if not tokens and not all(are_strings) and (any(are_strings) or {"cer", "chrf"} & self._names):
            raise JobError(
                "token ids become text through a vocabulary; set `vocabulary` to a file with one token on each line"
            )
        blank = view.description.blank
        if blank is not None and tokens and len(tokens) < view.outputs.shape[-1]:
            tokens = [*tokens[:blank], "", *tokens[blank:]]
        if separator is None:
            spells_out = self._is_ctc(view) or " " in tokens or any(token.startswith(_WORD_START) for token in tokens)
            separator = "" if spells_out else " "
        reference_texts = [self._text(row, tokens, separator) for row in references]
        hypothesis_texts = [self._text(row, tokens, separator) for row in hypotheses]
        return reference_texts, hypothesis_texts
