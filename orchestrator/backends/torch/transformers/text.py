"""Tokenises text with the checkpoint's own tokeniser, and lines its labels up with the tokens."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tokenizers
import transformers
import xxhash

from orchestrator.backends.shared.preparing import Piece, Preparer
from orchestrator.core.errors import EvaluationError, JobError, describe, short_list
from orchestrator.runtime.arrays import Ragged, Structured, dense, is_text, leaves, sliced
from orchestrator.runtime.labels import PADDING_LABEL, as_word

Task = Literal["sequence", "token", "causal", "masked", "pair"]
# The tasks whose outputs score every word of the vocabulary.
LANGUAGE_TASKS = ("causal", "masked", "pair")
TOKENISED = ("input_ids", "attention_mask", "token_type_ids")
_USUAL_COLUMNS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("text", "text_pair"), ("tokens",), ("words",), ("text",), ("sentence",)),
)
_SETTINGS = "tokenizer_config.json"
_RULES = "tokenizer.json"
# Marks the rows that we have padded only to batch them, and that must score as they would alone.
PADDED_BY_US = "was_padded"
# Marks the rows whose first token has a label, though nothing predicts that token.
FIRST_IS_LABELLED = "first_is_labelled"
# TRL marks with these the tokens that count.
COUNTED = ("completion_mask", "assistant_masks")
# A language model gives a score for its whole vocabulary at every position.
MOST_OUTPUT_VALUES = 16_000_000


class SavedTokeniser(NamedTuple):
    """A checkpoint's tokeniser, with a digest of its files. All fields are None if there is none."""

    digest: str | None = None
    tokeniser: Any = None
    # The lengths at which it last cut texts, and to which it last padded them.
    cut: int | None = None
    padded_to: int | None = None


def _with_saved_rules(digest: str, tokeniser: Any, rules: Path) -> SavedTokeniser:
    """Gives the tokeniser the rules in its file, and returns it with the lengths that the file records.

    Transformers 5 builds a tokeniser anew from its class, which may have other rules than the file.
    """
    if not (hasattr(tokeniser, "backend_tokenizer") and rules.exists()):
        return SavedTokeniser(digest, tokeniser)
    saved = tokenizers.Tokenizer.from_file(str(rules))
    for part in ("normalizer", "pre_tokenizer", "model", "post_processor"):
        setattr(tokeniser.backend_tokenizer, part, getattr(saved, part))
    cut = (saved.truncation or {}).get("max_length")
    padded_to = (saved.padding or {}).get("length")
    return SavedTokeniser(digest, tokeniser, cut, padded_to)


def _digest_of(place: Path | str) -> str:
    """Returns a digest of the tokeniser's files in a folder, or of a model's name."""
    if not isinstance(place, Path):
        return xxhash.xxh3_128(place.encode()).hexdigest()
    digest = xxhash.xxh3_128()
    for pattern in ("*token*", "vocab*", "merges*", "*.model", "chat_template*", "additional_chat_templates/*"):
        for path in sorted(place.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class Tokenisers:
    """Loads tokenisers and keeps the last one, since every checkpoint of a run brings the same."""

    def __init__(self) -> None:
        self._last: SavedTokeniser | None = None

    def load(self, place: Path | str, **options: Any) -> SavedTokeniser | None:
        """Returns the tokeniser of a folder or a named model, or None if the folder has none."""
        if isinstance(place, Path) and not (place / _SETTINGS).exists():
            return None
        digest = _digest_of(place)
        if self._last is None or self._last.digest != digest:
            try:
                tokeniser = transformers.AutoTokenizer.from_pretrained(place, **options)
            except (OSError, ValueError, TypeError, json.JSONDecodeError) as error:
                raise EvaluationError(f"cannot load the checkpoint's tokeniser: {describe(error)}") from error
            # Without its vocabulary it would load all the same, and know no word.
            if len(tokeniser) <= len(set(tokeniser.all_special_ids)) + 2:
                raise EvaluationError("the checkpoint's tokeniser lacks its vocabulary; copy all of its files")
            self._last = _with_saved_rules(digest, tokeniser, Path(place) / _RULES)
        return self._last


def rows_of(array: Any) -> list[list[Any]]:
    """Returns each example's words, tags or ids as a list. Those in one text are separated by spaces."""
    if isinstance(array, Ragged):
        return [part.tolist() for part in np.split(array.values, array.starts[1:-1])]
    return array.tolist() if array.ndim > 1 else [as_word(text).split() for text in array.tolist()]


def padded(rows: list[list[Any]], filler: Any, side: str = "right", least: int = 1) -> np.ndarray:
    """Pads the rows on one side to the same length, which is at least `least`, and returns them as an array."""
    width = max(least, *map(len, rows))
    fill = [[filler] * (width - len(row)) for row in rows]
    return np.array([rest + row if side == "left" else row + rest for row, rest in zip(rows, fill, strict=True)])


def _are_shifted(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Returns whether each label that counts is already the next token, and not the token at its own position."""
    if not (labels != ids)[labels >= 0].any():
        return False
    but_last = labels[:, :-1]
    return bool((but_last == ids[:, 1:])[but_last >= 0].all())


@dataclass(frozen=True, kw_only=True)
class TextPreparer(Preparer):
    """Turns text or token ids into padded tokens, with labels that line up with the model's outputs."""

    task: Task
    digest: str | None
    tokeniser: Any = field(compare=False)
    longest: int | None
    # Whether the trainer saw longer texts than `longest`, which then is not where it cut them.
    is_cut_in_doubt: bool
    # None for a model that cannot tell padding from text, whose examples then run one by one.
    padding: int | None
    padded_to: int
    side: str
    outputs_per_token: int
    # The names of the inputs that are kept, which include all the parameters of `forward`.
    input_names: tuple[str, ...]

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str]:
        if "input_ids" in others:
            return [name for name in self.input_names if name in others]
        if len(texts) == 1 or (are_listed and len(texts) == 2):
            return texts
        if usual := next((names for names in _USUAL_COLUMNS if set(names) <= set(texts)), None):
            return list(usual)
        raise JobError(
            f"the model reads text, and the table's columns of text are {short_list(texts, 12) or 'none'}; "
            "name one in `features`, or two for a pair, and the labels' in `label`"
        )

    def text_columns(self, x: Any) -> list[Any]:
        """Returns the column of texts in the inputs, or the two columns of a pair."""
        if isinstance(x, dict):
            names = [name for name in x if is_text(x[name])]
            return [x[name] for name in self.columns(names, [], are_listed=len(x) == len(names))]
        if isinstance(x, tuple):
            return list(x)
        is_table = self.task != "token" and x.ndim == 2 and x.shape[1] in (1, 2)
        return list(x.T) if is_table else [x]

    @staticmethod
    def is_untokenised(x: Any) -> bool:
        return not (isinstance(x, dict) and "input_ids" in x) and any(map(is_text, leaves(x)))

    def require_tokeniser(self) -> None:
        if self.tokeniser is None:
            raise EvaluationError(
                f"the job deals in text, but the checkpoint has no {_SETTINGS}; give the Trainer the tokeniser as "
                "`processing_class`, or tokenise in a function in `data`"
            )

    def note_cut(self) -> None:
        """Notes that a text reaches the limit. Raises EvaluationError if the trainer cannot have cut it there."""
        if self.is_cut_in_doubt:
            raise EvaluationError(
                f"the saved tokeniser cuts texts at {self.longest} tokens, but the Trainer saw longer ones; "
                "set `max_length` to where the trainer cut them"
            )
        self.warnings["cut"] = f"some texts reach the limit of {self.longest} tokens, and are cut there"

    def _tokenise(self, x: Any, y: Any) -> tuple[dict[str, list[list[int]]], Any]:
        """Returns the tokens of the texts, not yet padded, and the labels. Those of words are moved to their tokens."""
        self.require_tokeniser()
        if any(
            isinstance(column.flat[0], Structured) for column in self.text_columns(x) if isinstance(column, np.ndarray)
        ):
            raise JobError("the model reads text, and its column holds objects; name one of text in `features`")
        is_split = self.task == "token"
        texts: list[Any] = []
        for column in self.text_columns(x):
            if is_split:
                texts.append([list(map(as_word, row)) for row in rows_of(column)])
            else:
                texts.append(list(map(as_word, column)))
        encoded = self.tokeniser(
            *texts, is_split_into_words=is_split, truncation=bool(self.longest), max_length=self.longest
        )
        if any(len(ids) == self.longest for ids in encoded["input_ids"]):
            self.note_cut()
        if is_split and y is not None:
            y = [self._align(encoded.word_ids(at), texts[0][at], tags) for at, tags in enumerate(rows_of(y))]
        return {name: encoded[name] for name in TOKENISED if name in encoded}, y

    @staticmethod
    def _align(word_of_token: list[int | None], words: list[str], tags: list[Any]) -> list[Any]:
        """Returns a label for each token. A word's label counts once, at its first token."""
        if len(words) != len(tags):
            raise JobError(f"an example has {len(words)} words but {len(tags)} labels: {' '.join(words)!r:.60}")
        labels = []
        previous_word = None
        for word in word_of_token:
            if word is None or word == previous_word:
                labels.append(PADDING_LABEL)
            else:
                labels.append(tags[word])
            previous_word = word
        return labels

    def _as_tokens(self, x: Any, y: Any) -> tuple[dict[str, Any], Any]:
        """Returns the padded tokens and their labels, whether the inputs came as text or as tokens."""
        if not isinstance(x, dict | tuple) and not is_text(x):
            x = {"input_ids": x}
        if isinstance(x, dict) and "input_ids" in x:
            given = {name: x[name] for name in self.input_names if name in x}
            if not isinstance(x["input_ids"], Ragged):
                return given, y
            rows = {name: rows_of(array) for name, array in given.items()}
            if self.task != "sequence" and y is not None and y.ndim > 1:
                y = rows_of(y)
        elif isinstance(x, tuple) and not is_text(x[0]):
            return dict(zip(TOKENISED, x, strict=False)), y
        else:
            if self.task == "causal" and self.label is not None:
                raise JobError(
                    "a language model's `label` must be the text of each completion; remove it to score whole texts"
                )
            if self.task == "masked":
                raise JobError(
                    "a masked model's loss depends on which tokens are masked; give it data that is masked already, "
                    "with `input_ids` and `labels`, as the trainer's collator makes them"
                )
            rows, y = self._tokenise(x, None if self.task == "causal" else y)
        rows.setdefault("attention_mask", [[1] * len(ids) for ids in rows["input_ids"]])
        fillers = {"input_ids": self.padding or 0}
        tokens = {name: padded(each, fillers.get(name, 0), self.side, self.padded_to) for name, each in rows.items()}
        tokens[PADDED_BY_US] = np.full(len(rows["input_ids"]), self.padded_to == 1)
        if isinstance(y, list):
            y = padded(y, PADDING_LABEL, self.side, self.padded_to)
        return tokens, y

    def own_labels(self, x: dict[str, Any]) -> np.ndarray:
        """Returns the labels of a language model whose data has none, which are its tokens."""
        return np.where(x.get("attention_mask", 1), x["input_ids"], PADDING_LABEL)

    def _next_tokens(self, x: dict[str, Any], y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns a language model's labels, where each position's is the token after it, and the first token's.

        The given labels usually come unshifted, but may not.
        """
        ids = x["input_ids"]
        if y is None or y.shape != ids.shape:
            y = self.own_labels(x)
        elif _are_shifted(y, ids):
            return y, np.full(len(y), PADDING_LABEL)
        for name in x.keys() & COUNTED:
            y = np.where(x[name], y, PADDING_LABEL)
        shifted = np.pad(y[:, 1:], [(0, 0), (0, 1)], constant_values=PADDING_LABEL)
        return np.where(x.get("attention_mask", 1), shifted, PADDING_LABEL), y[:, 0]

    def _trim_padding(self, x: dict[str, Any], y: Any, length: int) -> tuple[dict[str, Any], Any]:
        """Drops the positions that are padding in every one of these rows. At least one position stays."""
        used = x["attention_mask"].any(0)
        if not used.any():
            used = np.arange(length) == 0
        x = {name: each[:, used] if each.shape[1:2] == (length,) else each for name, each in x.items()}
        if self.task != "sequence" and y is not None:
            y = y[:, used]
        return x, y

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        x, y = self.split(x, y)
        if isinstance(y, dict):
            # A table gives its labels under their column's name.
            y = next(iter(y.values()))
        x, y = self._as_tokens(x, y)
        if self.task == "causal":
            y, first_labels = self._next_tokens(x, None if y is None else dense(y))
            x = x | {FIRST_IS_LABELLED: first_labels != PADDING_LABEL}
        count, length = x["input_ids"].shape
        runs_one_by_one = self.padding is None and self.task != "causal" and "attention_mask" in x
        step = 1 if runs_one_by_one else max(1, MOST_OUTPUT_VALUES // (length * self.outputs_per_token))
        for start in range(0, count, step):
            rows = slice(start, start + step)
            piece_x, piece_y = sliced((x, y), rows)
            if step < count and "attention_mask" in x:
                piece_x, piece_y = self._trim_padding(piece_x, piece_y, length)
            yield rows, piece_x, piece_y
