"""Prepares what models that write text are trained on: prompts with completions, chats, and sources with targets."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import jinja2
import numpy as np

from orchestrator.backends.shared.preparing import Piece, Question
from orchestrator.backends.torch.transformers.text import MOST_OUTPUT_VALUES, TextPreparer, padded, rows_of
from orchestrator.backends.torch.transformers.training import Tuning
from orchestrator.core.errors import EvaluationError, JobError, describe, short_list
from orchestrator.runtime.arrays import Ragged, Structured, is_text
from orchestrator.runtime.labels import PADDING_LABEL, as_word

Example = dict[str, Any]
Messages = list[dict[str, Any]]
_TEMPLATE_OPTIONS = "chat_template_kwargs"
_ID_COLUMN = re.compile(r"(.*[_ -])?id", re.IGNORECASE)
_SOURCES = (
    "source",
    "src",
    "input",
    "inputs",
    "input_text",
    "prompt",
    "question",
    "article",
    "document",
    "dialogue",
    "text",
)
_TARGETS = (
    "target",
    "tgt",
    "output",
    "target_text",
    "completion",
    "answer",
    "summary",
    "highlights",
    "reference",
    "label",
)


def _cell(value: Any) -> Any:
    return json.loads(value) if isinstance(value, Structured) else as_word(value)


def _examples_in(columns: dict[str, Any]) -> list[Example]:
    """Returns the rows of these columns of text, with conversations as the lists that they stand for."""
    cells = [list(map(_cell, np.ravel(column).tolist())) for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


def _only_column(part: Any, key: str) -> Any:
    """Returns the one column of a batch's inputs or labels. Raises JobError if it has several."""
    columns = list(part.values()) if isinstance(part, dict) else [part]
    if len(columns) != 1 or isinstance(part, tuple) or columns[0].size != len(columns[0]):
        raise JobError(f"the model takes one text for each example there; name its column in `{key}`")
    return columns[0]


def _shared_start(first: list[int], second: list[int]) -> int:
    """Returns how many tokens at the start are the same in both."""
    return sum(takewhile(bool, map(int.__eq__, first, second)))


def _checked_messages(messages: Any) -> Messages:
    are_objects = isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)
    if not are_objects or not all("role" in each for each in messages):
        raise JobError(f'a conversation must be a list of objects with "role" and "content", not {messages!r:.80}')
    return messages


def _content_of(message: dict[str, Any]) -> str:
    content = message.get("content", "")
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)


def _as_shown(messages: Messages) -> str:
    """Returns the messages before an answer as one text."""
    if len(messages) == 1:
        return _content_of(messages[0])
    return "\n".join(f"{message['role']}: {_content_of(message)}" for message in messages)


@dataclass(frozen=True, kw_only=True)
class CausalPreparer(TextPreparer):
    """Reads prompts and chats as TRL's SFTTrainer does. Other data goes the way of any text."""

    tuning: Tuning | None
    # Whether a metric needs to know which tokens count.
    needs_labels: bool
    # The plain Trainer's collator counts no token with the padding's id, even where that is the end token's too.
    ignores_padding_token: bool

    def own_labels(self, x: dict[str, Any]) -> np.ndarray:
        labels = super().own_labels(x)
        padding = getattr(self.tokeniser, "pad_token_id", None) if self.ignores_padding_token else None
        return np.where(labels == padding, PADDING_LABEL, labels)

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str]:
        if "input_ids" not in others:
            for_template = [name for name in texts if name == "tools" or name.startswith(_TEMPLATE_OPTIONS)]
            if {"prompt", "completion"} <= set(texts):
                return ["prompt", "completion", *for_template]
            if "messages" in texts:
                return ["messages", *for_template]
            if self.tuning and self.tuning.text_column in texts:
                return [self.tuning.text_column]
            if len(texts) > 1 and not are_listed and "text" not in texts:
                raise JobError(
                    f"the table's columns of text are {short_list(texts, 12)}; name the prompt's in `features` and "
                    "the completion's in `label`, or write the texts that the trainer saw as `prompt` and `completion`"
                )
        return super().columns(texts, others, are_listed=are_listed)

    def _examples(self, x: Any, y: Any) -> list[Example] | None:
        """Returns a batch's rows with `prompt` and `completion`, `messages` or `text`, or None if it is tokenised."""
        x, y = self.split(x, y)
        if isinstance(x, dict) and ("messages" in x or {"prompt", "completion"} <= x.keys()):
            return _examples_in({name: column for name, column in x.items() if is_text(column)})
        if not self.is_untokenised(x):
            return None
        if y is not None and is_text(labels := _only_column(y, "label")):
            return _examples_in({"prompt": _only_column(x, "features"), "completion": labels})
        texts = self.text_columns(x)
        return _examples_in({"text": texts[0]}) if self.tuning and len(texts) == 1 else None

    def _encode(self, text: str) -> list[int]:
        start = self.tokeniser.bos_token
        return self.tokeniser(text, add_special_tokens=not (start and text.startswith(start)))["input_ids"]

    def _ended(self, text: str) -> str:
        end = self.tokeniser.eos_token or ""
        return text if text.endswith(end) else text + end

    def _render(self, messages: Messages, example: Example, **options: Any) -> Any:
        """Returns a conversation's tokens. The library renders the checkpoint's template, in its sandbox."""
        if not self.tokeniser.chat_template:
            raise EvaluationError(
                "the data holds conversations, but the checkpoint's tokeniser has no chat template; save the "
                "trainer's tokeniser with it, or give `prompt` and `completion` as text"
            )
        tools = example.get("tools") or None
        own = dict(example.get(_TEMPLATE_OPTIONS) or {})
        own |= {
            name.partition(".")[2]: value for name, value in example.items() if name.startswith(f"{_TEMPLATE_OPTIONS}.")
        }
        # The data may set a template's variables, but may not bring a template of its own.
        options |= {"chat_template": None, "tools": json.loads(tools) if isinstance(tools, str) else tools}
        try:
            return self.tokeniser.apply_chat_template(messages, tokenize=True, return_dict=True, **(own | options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            shown = _as_shown(messages)
            raise EvaluationError(f"the chat template fails on {shown!r:.80}: {describe(error, 300)}") from error

    def _chat_of(self, example: Example) -> tuple[Messages, int] | None:
        """Returns an example's conversation and the place of its answer in that, or None if it is plain text."""
        if "completion" in example:
            parts = example["prompt"], example["completion"]
            if all(isinstance(part, str) for part in parts):
                return None
            prompt, completion = map(_checked_messages, parts)
            return prompt + completion, len(prompt)
        if "messages" not in example:
            return None
        messages = _checked_messages(example["messages"])
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        return messages, max(turns, default=0)

    def _prompt_tokens(self, example: Example) -> list[int]:
        if chat := self._chat_of(example):
            messages, answer_at = chat
            return self._render(messages[:answer_at], example, add_generation_prompt=True)["input_ids"]
        return self._encode(example["prompt"])

    def _whole_tokens(self, example: Example) -> tuple[list[int], list[int]]:
        """Returns an example's tokens, and for each whether the template gives it to the assistant, if that counts."""
        chat = self._chat_of(example)
        if chat is None:
            text = example["text"] if "text" in example else example["prompt"] + example["completion"]
            ids = self._encode(self._ended(text))
            return ids, [1] * len(ids)
        marks_turns = bool(self.needs_labels and self.tuning and self.tuning.counts_only_the_assistant)
        rendered = self._render(chat[0], example, return_assistant_tokens_mask=marks_turns)
        marks = rendered["assistant_masks"] if marks_turns else [1] * len(rendered["input_ids"])
        if not any(marks):
            raise EvaluationError(
                "the trainer counted only the assistant's tokens, but the checkpoint's chat template does not mark "
                "them; train with one that has {% generation %} in `chat_template_path`, give the trainer's "
                "tokenised set as `data`, or keep only text metrics in `metrics`"
            )
        return rendered["input_ids"], marks

    @property
    def _kept(self) -> slice:
        """The tokens of an example that the trainer has kept."""
        keeps_the_end = self.tuning and self.tuning.keeps_the_end
        return slice(-self.longest, None) if keeps_the_end and self.longest else slice(self.longest)

    def _labelled(self, example: Example) -> tuple[list[int], list[int]]:
        """Returns an example's tokens and its labels, cut as the trainer cut them."""
        ids, marks = self._whole_tokens(example)
        start = 0
        if "completion" in example and not (self.tuning and self.tuning.counts_the_prompt):
            # A token may span the prompt's end and the completion's start.
            start = _shared_start(self._prompt_tokens(example), ids)
        labels = [token if marks[place] and place >= start else PADDING_LABEL for place, token in enumerate(ids)]
        if not self.longest or len(ids) <= self.longest:
            return ids, labels
        if self.needs_labels:
            self.note_cut()
        return ids[self._kept], labels[self._kept]

    def _as_trl_feeds(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Returns tokenised rows of unequal lengths as TRL cuts them, and without a mask that it has ignored."""
        x, y = self.split(x, y)
        if not (self.tuning and isinstance(x, dict) and "input_ids" in x):
            return x, y
        if self.tuning.counts_the_prompt:
            x = {name: column for name, column in x.items() if name != "completion_mask"}

        def cut(column: Any) -> Any:
            if isinstance(column, dict):
                return {name: cut(each) for name, each in column.items()}
            return Ragged.of([row[self._kept] for row in rows_of(column)]) if isinstance(column, Ragged) else column

        return cut(x), cut(y)

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        examples = self._examples(x, y)
        if examples is None:
            return super().__call__(*self._as_trl_feeds(x, y))
        self.require_tokeniser()
        ids, labels = zip(*map(self._labelled, examples), strict=True)
        return super().__call__({"input_ids": Ragged.of(ids)}, Ragged.of(labels))

    def _end_of_turn(self, turn: list[int]) -> int | None:
        """Returns the last token of a turn that is not white space, if it is a special one."""
        last = next((token for token in reversed(turn) if self.tokeniser.decode([token]).strip()), None)
        is_hidden = last is not None and not self.tokeniser.decode([last], skip_special_tokens=True)
        return last if is_hidden else None

    def _question(self, example: Example) -> Question:
        if chat := self._chat_of(example):
            messages, answer_at = chat
            if not answer_at:
                raise JobError(
                    f"the conversation {_as_shown(messages)!r:.80} has no turn to answer; correct or remove it"
                )
            shown = _as_shown(messages[:answer_at])
            reference = _content_of(messages[answer_at])
            whole = self._render(messages[: answer_at + 1], example)["input_ids"]
        else:
            shown = example["prompt"]
            reference = example["completion"].removesuffix(self.tokeniser.eos_token or "")
            whole, _ = self._whole_tokens(example)
        prompt = self._prompt_tokens(example)
        if not prompt:
            raise JobError(f"the answer {reference!r:.60} has an empty prompt; correct or remove that example")
        turn = whole[_shared_start(prompt, whole) :]
        question = Question(prompt, shown, reference.strip(), len(turn))
        if not chat:
            return question
        as_written = self.tokeniser.decode(turn, skip_special_tokens=True).strip()
        lead = as_written.removesuffix(question.reference) if as_written.endswith(question.reference) else ""
        return question._replace(end=self._end_of_turn(turn), lead=lead.strip())

    def questions(self, x: Any, y: Any) -> list[Question] | None:
        examples = self._examples(x, y)
        if not examples or not {"completion", "messages"} & examples[0].keys():
            return None
        return list(map(self._question, examples))


@dataclass(frozen=True, kw_only=True)
class PairPreparer(TextPreparer):
    """Reads an encoder-decoder's sources and targets, as text or as tokens."""

    # Where the saved tokeniser last cut texts, which were most likely the targets.
    saved_cut: int | None
    # Whether nothing says if the sources were cut there too.
    are_sources_in_doubt: bool

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str]:
        if "input_ids" in others:
            return [name for name in ("input_ids", "attention_mask") if name in others]
        if not are_listed:
            texts = [name for name in texts if not _ID_COLUMN.fullmatch(name)]
        if len(texts) == 1:
            return texts
        sources = [name for name in texts if name.lower() in _SOURCES]
        targets = [name for name in texts if name.lower() in _TARGETS]
        # The fields of one object, such as a translation's, are in the order of the alphabet.
        if len(texts) == 2 and self.label is None and not any("." in name for name in texts):
            is_reversed = targets == texts[:1] or sources == texts[1:]
            return texts[::-1] if is_reversed and not are_listed else texts
        raise JobError(
            f"the model reads a source and a target, and the table's columns of text are "
            f"{short_list(texts, 12) or 'none'}; name the source in `features` and the target in `label`"
        )

    def _texts(self, x: Any, y: Any) -> tuple[list[str], list[str]]:
        if y is None and isinstance(x, dict) and len(x) == 2:
            x, y = x.values()
        if y is None or not is_text(_only_column(y, "label")):
            raise JobError("an encoder-decoder needs the text of each target; name its column in `label`")
        examples = _examples_in({"source": _only_column(x, "features"), "target": _only_column(y, "label")})
        if not all(isinstance(text, str) for example in examples for text in example.values()):
            raise JobError("an encoder-decoder reads texts, and not conversations; name two columns of text")
        return [example["source"] for example in examples], [example["target"] for example in examples]

    def _tokenised(self, sources: list[str], targets: list[str]) -> tuple[list[list[int]], list[list[int]]]:
        self.require_tokeniser()
        cut = self.saved_cut or self.longest
        ids = self.tokeniser(sources, truncation=bool(self.longest), max_length=self.longest)["input_ids"]
        labels = self.tokeniser(text_target=targets, truncation=bool(cut), max_length=cut)["input_ids"]
        longest = max(map(len, ids))
        if self.are_sources_in_doubt and self.saved_cut and longest > self.saved_cut:
            raise EvaluationError(
                f"the saved tokeniser last cut texts at {self.saved_cut} tokens, which may have been the targets "
                "alone, and some sources are longer; set `max_length` to where the trainer cut the sources"
            )
        if longest == self.longest:
            self.note_cut()
        return ids, labels

    def _tokens(self, x: Any, y: Any) -> tuple[list[list[int]], list[list[int]]]:
        """Returns each example's source without its padding, and its labels."""
        if self.is_untokenised(x):
            return self._tokenised(*self._texts(x, y))
        if y is None:
            raise JobError("an encoder-decoder needs the tokens of each target; give them as `labels`")
        given = x if isinstance(x, dict) else {"input_ids": x}
        ids = rows_of(given["input_ids"])
        if "attention_mask" in given:
            masks = rows_of(given["attention_mask"])
            ids = [np.compress(mask, row).tolist() for row, mask in zip(ids, masks, strict=True)]
        return ids, rows_of(next(iter(y.values())) if isinstance(y, dict) else y)

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        ids, labels = self._tokens(*self.split(x, y))
        step = max(1, MOST_OUTPUT_VALUES // (max(1, *map(len, labels)) * self.outputs_per_token))
        for start in range(0, len(ids), step):
            rows = slice(start, start + step)
            targets = padded(labels[rows], PADDING_LABEL)
            mask = padded([[1] * len(row) for row in ids[rows]], 0)
            # The model makes its decoder's inputs from the labels.
            yield (
                rows,
                {"input_ids": padded(ids[rows], self.padding or 0), "attention_mask": mask, "labels": targets},
                targets,
            )

    def _decoded(self, rows: list[list[int]]) -> list[str]:
        return [self.tokeniser.decode([token for token in row if token >= 0], skip_special_tokens=True) for row in rows]

    def questions(self, x: Any, y: Any) -> list[Question]:
        self.require_tokeniser()
        x, y = self.split(x, y)
        ids, labels = self._tokens(x, y)
        if self.is_untokenised(x):
            sources, targets = self._texts(x, y)
            labels = self.tokeniser(text_target=targets)["input_ids"]
        else:
            sources, targets = self._decoded(ids), self._decoded(labels)
        return [
            Question(prompt, source, target.strip(), sum(token >= 0 for token in tokens))
            for prompt, source, target, tokens in zip(ids, sources, targets, labels, strict=True)
        ]
