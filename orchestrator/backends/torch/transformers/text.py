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
from orchestrator.runtime.arrays import Ragged, dense, is_text, sliced
from orchestrator.runtime.labels import PADDING_LABEL, as_word

Task = Literal["sequence", "token", "causal"]
TOKENISED = ("input_ids", "attention_mask", "token_type_ids")
_USUAL_COLUMNS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("text", "text_pair"), ("tokens",), ("words",), ("text",), ("sentence",)),
)
_SETTINGS, _RULES = "tokenizer_config.json", "tokenizer.json"
# Marks the rows that we have padded only to batch them, and that must score as they would alone.
PADDED_BY_US = "was_padded"
# TRL marks with these the tokens that count.
COUNTED = ("completion_mask", "assistant_masks")
# A language model gives a score for its whole vocabulary at every position.
_MOST_OUTPUT_VALUES = 16_000_000


class SavedTokeniser(NamedTuple):
    digest: str | None = None
    tokeniser: Any = None
    # The lengths at which it last cut texts, and to which it last padded them.
    cut: int | None = None
    padded_to: int | None = None


def _as_it_was_saved(digest: str, tokeniser: Any, rules: Path) -> SavedTokeniser:
    """Transformers 5 builds a tokeniser anew from its class, which may have other rules than the file."""
    if not (hasattr(tokeniser, "backend_tokenizer") and rules.exists()):
        return SavedTokeniser(digest, tokeniser)
    saved = tokenizers.Tokenizer.from_file(str(rules))
    for part in ("normalizer", "pre_tokenizer", "model", "post_processor"):
        setattr(tokeniser.backend_tokenizer, part, getattr(saved, part))
    return SavedTokeniser(
        digest, tokeniser, (saved.truncation or {}).get("max_length"), (saved.padding or {}).get("length")
    )


class Tokenisers:
    """Loads each only once, since every checkpoint of a run brings the same."""

    def __init__(self) -> None:
        self._last: SavedTokeniser | None = None

    def load(self, place: Path | str, **options: Any) -> SavedTokeniser | None:
        """None if the folder has none."""
        digest = xxhash.xxh3_128(b"" if isinstance(place, Path) else place.encode())
        if isinstance(place, Path):
            if not (place / _SETTINGS).exists():
                return None
            for pattern in ("*token*", "vocab*", "merges*", "*.model"):
                for path in sorted(place.glob(pattern)):
                    digest.update(path.read_bytes())
        if self._last is None or self._last[0] != digest.hexdigest():
            try:
                tokeniser = transformers.AutoTokenizer.from_pretrained(place, **options)
            except (OSError, ValueError, TypeError, json.JSONDecodeError) as error:
                raise EvaluationError(f"cannot load the checkpoint's tokeniser: {describe(error)}") from error
            # Without its vocabulary it would load all the same, and know no word.
            if len(tokeniser) <= len(set(tokeniser.all_special_ids)) + 2:
                raise EvaluationError("the checkpoint's tokeniser lacks its vocabulary; copy all of its files")
            self._last = _as_it_was_saved(digest.hexdigest(), tokeniser, Path(place) / _RULES)
        return self._last


def _rows(array: Any) -> list[list[Any]]:
    """Each example's words or tags. Those in one text are separated by spaces."""
    if isinstance(array, Ragged):
        return [part.tolist() for part in np.split(array.values, array.starts[1:-1])]
    return array.tolist() if array.ndim > 1 else [as_word(text).split() for text in array.tolist()]


def _padded(rows: list[list[Any]], filler: Any, side: str = "right", least: int = 1) -> np.ndarray:
    width = max(least, *map(len, rows))
    fill = [[filler] * (width - len(row)) for row in rows]
    return np.array([rest + row if side == "left" else row + rest for row, rest in zip(rows, fill, strict=True)])


@dataclass(frozen=True, kw_only=True)
class TextPreparer(Preparer):
    task: Task
    digest: str | None
    tokeniser: Any = field(compare=False)
    longest: int | None
    # Whether the trainer saw longer texts than `longest`, which then is not where it cut them.
    is_cut_in_doubt: bool
    # None for a model that cannot tell padding from text, whose examples then go one by one.
    padding: int | None
    padded_to: int
    side: str
    outputs_per_token: int
    # All that `forward` names.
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

    def _texts(self, x: Any) -> list[Any]:
        if isinstance(x, dict):
            names = [name for name in x if is_text(x[name])]
            return [x[name] for name in self.columns(names, [], are_listed=len(x) == len(names))]
        if isinstance(x, tuple):
            return list(x)
        is_table = self.task != "token" and x.ndim == 2 and x.shape[1] in (1, 2)
        return list(x.T) if is_table else [x]

    def _tokenised(self, x: Any, y: Any) -> tuple[dict[str, list[list[int]]], Any]:
        if self.tokeniser is None:
            raise EvaluationError(
                f"the data is text, but the checkpoint has no {_SETTINGS}; give the Trainer the tokeniser as "
                "`processing_class`, or tokenise in a function in `data`"
            )
        columns, is_split = self._texts(x), self.task == "token"
        texts: list[Any] = [
            [list(map(as_word, row)) for row in _rows(c)] if is_split else list(map(as_word, c)) for c in columns
        ]
        encoded = self.tokeniser(
            *texts, is_split_into_words=is_split, truncation=bool(self.longest), max_length=self.longest
        )
        if any(len(ids) == self.longest for ids in encoded["input_ids"]):
            if self.is_cut_in_doubt:
                raise EvaluationError(
                    f"the saved tokeniser cuts texts at {self.longest} tokens, but the Trainer saw longer ones; "
                    "set `max_length` to where the trainer cut them"
                )
            self.warnings["cut"] = f"some texts reach the limit of {self.longest} tokens, and are cut there"
        if is_split and y is not None:
            y = [self._aligned(encoded.word_ids(at), texts[0][at], tags) for at, tags in enumerate(_rows(y))]
        return {name: encoded[name] for name in TOKENISED if name in encoded}, y

    @staticmethod
    def _aligned(word_of_token: list[int | None], words: list[str], tags: list[Any]) -> list[Any]:
        """A word's label counts once, at its first token."""
        if len(words) != len(tags):
            raise JobError(f"an example has {len(words)} words but {len(tags)} labels: {' '.join(words)!r:.60}")
        earlier = [None, *word_of_token]
        return [
            PADDING_LABEL if word in (None, earlier[at]) else tags[word or 0] for at, word in enumerate(word_of_token)
        ]

    def _as_tokens(self, x: Any, y: Any) -> tuple[dict[str, Any], Any]:
        """Padded, whether they came as text or as tokens."""
        x = x if isinstance(x, dict | tuple) or is_text(x) else {"input_ids": x}
        if isinstance(x, dict) and "input_ids" in x:
            given = {name: x[name] for name in self.input_names if name in x}
            if not isinstance(x["input_ids"], Ragged):
                return given, y
            rows = {name: _rows(array) for name, array in given.items()}
            y = _rows(y) if self.task != "sequence" and y is not None and y.ndim > 1 else y
        elif isinstance(x, tuple) and not is_text(x[0]):
            return dict(zip(TOKENISED, x, strict=False)), y
        else:
            if self.task == "causal" and self.label is not None:
                raise JobError(
                    "a language model is scored on whole texts, so `label` would go unused; remove it, or tokenise "
                    "in a function in `data` and give the prompt's tokens the label -100"
                )
            rows, y = self._tokenised(x, None if self.task == "causal" else y)
        rows.setdefault("attention_mask", [[1] * len(ids) for ids in rows["input_ids"]])
        fillers = {"input_ids": self.padding or 0}
        tokens = {name: _padded(each, fillers.get(name, 0), self.side, self.padded_to) for name, each in rows.items()}
        tokens[PADDED_BY_US] = np.full(len(rows["input_ids"]), self.padded_to == 1)
        return tokens, _padded(y, PADDING_LABEL, self.side, self.padded_to) if isinstance(y, list) else y

    @staticmethod
    def _next_tokens(x: dict[str, Any], y: Any) -> np.ndarray:
        """Each position's label is the token after it. Labels usually come unshifted, but may not."""
        ids = x["input_ids"]
        if y is None or y.shape != ids.shape:
            y = np.where(x.get("attention_mask", 1), ids, PADDING_LABEL)
        elif (y != ids)[y >= 0].any() and (y[:, :-1] == ids[:, 1:])[y[:, :-1] >= 0].all():
            return y
        for name in x.keys() & COUNTED:
            y = np.where(x[name], y, PADDING_LABEL)
        shifted = np.pad(y[:, 1:], [(0, 0), (0, 1)], constant_values=PADDING_LABEL)
        return np.where(x.get("attention_mask", 1), shifted, PADDING_LABEL)

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        x, y = self.split(x, y)
        # A table gives its labels under their column's name.
        x, y = self._as_tokens(x, next(iter(y.values())) if isinstance(y, dict) else y)
        y = self._next_tokens(x, None if y is None else dense(y)) if self.task == "causal" else y
        count, length = x["input_ids"].shape
        is_alone = self.padding is None and self.task != "causal" and "attention_mask" in x
        step = 1 if is_alone else max(1, _MOST_OUTPUT_VALUES // (length * self.outputs_per_token))
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            own_x, own_y = sliced((x, y), rows)
            if step < count and "attention_mask" in x:
                used = own_x["attention_mask"].any(0) | (np.arange(length) == 0) * (not own_x["attention_mask"].any())
                own_x = {name: each[:, used] if each.shape[1:2] == (length,) else each for name, each in own_x.items()}
                own_y = own_y[:, used] if self.task != "sequence" and own_y is not None else own_y
            yield rows, own_x, own_y
