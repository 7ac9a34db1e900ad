"""Generates answers with the library's `generate`, in batches of prompts of like lengths."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch

from orchestrator.backends.shared.preparing import Answer, Question
from orchestrator.backends.torch.transformers.finished_rows import dropping_finished_rows
from orchestrator.backends.torch.transformers.text import padded
from orchestrator.core.errors import JobError, describe, did_you_mean

_MOST_ROWS = 128
# A batch's keys and values may take this much memory.
_CACHE_BYTES = 512_000_000
# A batch takes no prompt that would be padded by more than this share, and by more than these tokens.
_MOST_PADDING = 0.3
_HARMLESS_PADDING = 12
# Padding costs less before an encoder, whose keys and values are not copied for each new token.
_MOST_PADDING_OF_A_SOURCE = 0.5
_TRIAL_TOKENS = 8
# With these, an answer depends on the tokens or the length of a padded prompt. The first apply only without an encoder.
_READ_THE_PROMPT = ("repetition_penalty", "no_repeat_ngram_size", "min_length", "bad_words_ids", "sequence_bias")
_READ_THE_SOURCE = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")
# With these, the model is run on other rows than one for each prompt.
_RUN_OTHER_ROWS = ("num_beams", "guidance_scale")
_DO_NOTHING: tuple[Any, ...] = (None, 0, 1, [])


def _as_list(tokens: Any) -> list[int]:
    if tokens is None:
        return []
    return list(tokens) if isinstance(tokens, list | tuple) else [tokens]


class Writer:
    """Answers questions with one checkpoint. Each answer is the one that its prompt would get alone."""

    def __init__(
        self,
        module: Any,
        network: Any,
        tokeniser: Any,
        options: dict[str, Any],
        most_rows: int | None,
        turn_ends: list[int],
    ) -> None:
        """`network` is the model inside an adapter, and `options` is the job's `generate`."""
        self._module = module
        self._network = network
        self._tokeniser = tokeniser
        self._config = network.config.get_text_config()
        self._own = network.generation_config
        self._has_encoder = network.config.is_encoder_decoder
        self._most_rows = most_rows or _MOST_ROWS
        for name in options:
            if not hasattr(self._own, name) or name.startswith("_"):
                raise JobError(f"`generate` has no argument {name!r}{did_you_mean(name, vars(self._own))}")
        # An adapter lacks the end tokens that the trainer gave its base, but its tokeniser and its template have them.
        ends = list(dict.fromkeys(_as_list(self._own.eos_token_id) + _as_list(tokeniser.eos_token_id) + turn_ends))
        self._options: dict[str, Any] = {"do_sample": False, "use_cache": True, "eos_token_id": ends or None} | options
        self._ends = _as_list(self._options["eos_token_id"])
        self._padding = next(iter(_as_list(tokeniser.pad_token_id) + self._ends), 0)
        self._max_new_tokens = self._options.pop("max_new_tokens", None)
        self._max_length = self._options.pop("max_length", None)
        self._options |= {"pad_token_id": self._padding, "num_return_sequences": 1}

    def _setting(self, name: str) -> Any:
        return self._options.get(name, getattr(self._own, name, None))

    def _limit_for(self, prompt: list[int], room: int) -> int:
        """Returns the most tokens that a prompt's answer may have. `room` is enough for the longest reference."""
        before = 1 if self._has_encoder else len(prompt)
        if self._max_new_tokens:
            limit = self._max_new_tokens
        elif self._max_length:
            limit = self._max_length - before
        else:
            own_length = (self._own.max_length or 0) - before if self._has_encoder else 0
            limit = max(room, self._own.max_new_tokens or own_length)
        positions = getattr(self._config, "max_position_embeddings", None)
        return min(limit, positions - before) if positions else limit

    def _generate(self, prompts: list[list[int]], limit: int, **more: Any) -> Any:
        # Without an encoder the answer follows the prompt, so the padding goes before that.
        side = "right" if self._has_encoder else "left"
        ids = torch.tensor(padded(prompts, self._padding, side))
        mask = torch.tensor(padded([[1] * len(prompt) for prompt in prompts], 0, side))
        options = self._options | {"max_new_tokens": limit, "return_dict_in_generate": True} | more
        if self._setting("stop_strings"):
            options["tokenizer"] = self._tokeniser
        try:
            with torch.no_grad():
                return self._module.generate(input_ids=ids, attention_mask=mask, **options)
        except (ValueError, TypeError) as error:
            raise JobError(f"cannot generate; check `generate`: {describe(error, 400)}") from error

    def _without_finished_rows(self, count: int) -> AbstractContextManager[dict[str, Any]]:
        if any(self._setting(name) not in _DO_NOTHING for name in _RUN_OTHER_ROWS):
            return nullcontext({})
        return dropping_finished_rows(self._network, count, self._ends)

    @cached_property
    def _may_pad(self) -> bool:
        """Whether padding leaves an answer as it is, by the settings and by a try with and without."""
        names = _READ_THE_SOURCE if self._has_encoder else _READ_THE_PROMPT + _READ_THE_SOURCE
        if any(self._setting(name) not in _DO_NOTHING for name in names) or self._setting("no_repeat_ngram_size") == 1:
            return False
        longer = [token for token in range(1, _TRIAL_TOKENS + 2) if token != self._padding][:_TRIAL_TOKENS]
        shorter = longer[: _TRIAL_TOKENS // 2]
        options = {"output_logits": True, "num_beams": 1, "do_sample": False}
        with suppress(Exception):
            alone, among = (self._generate(batch, 2, **options).logits for batch in ([shorter], [shorter, longer]))
            return all(torch.allclose(a[0], b[0], rtol=1e-3, atol=1e-3) for a, b in zip(alone, among, strict=False))
        return False

    def _rows_that_fit(self, tokens: int) -> int:
        """Returns how many sequences of this length a batch may have."""
        layers = getattr(self._config, "num_hidden_layers", 1)
        bytes_per_token = 2 * 4 * layers * getattr(self._config, "hidden_size", 1)
        beams = self._setting("num_beams") or 1
        return max(1, min(self._most_rows, _CACHE_BYTES // (bytes_per_token * tokens * beams)))

    def _batches(self, prompts: list[list[int]], limits: list[int]) -> Iterator[list[int]]:
        """Yields the indices of each batch's prompts, the longest first."""
        share = _MOST_PADDING_OF_A_SOURCE if self._has_encoder else _MOST_PADDING
        batch: list[int] = []
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            if batch:
                width = len(prompts[batch[0]])
                padding = width - len(prompts[index])
                has_room = len(batch) < self._rows_that_fit(width + max(0, limits[batch[0]]))
                is_alike = limits[index] == limits[batch[0]] and padding <= max(_HARMLESS_PADDING, share * width)
                if not (has_room and is_alike and (not padding or self._may_pad)):
                    yield batch
                    batch = []
            batch.append(index)
        if batch:
            yield batch

    def _answer(self, tokens: list[int], limit: int, lead: str) -> Answer:
        """Decodes a row's new tokens, up to its end. `lead` is the template's text, and no part of the answer."""
        ends = [place for place, token in enumerate(tokens) if token in self._ends]
        if ends:
            tokens = tokens[: ends[0] + 1]
        has_stopped = bool(ends) or (bool(self._setting("stop_strings")) and tokens[-1] == self._padding)
        is_end_forced = self._setting("forced_eos_token_id") is not None
        is_cut = len(tokens) >= limit and (is_end_forced or not has_stopped)
        text = self._tokeniser.decode(tokens, skip_special_tokens=True).strip()
        return Answer(text.removeprefix(lead).strip(), is_cut)

    def answers(self, questions: Sequence[Question], room: int) -> Iterator[dict[int, Answer]]:
        """Yields the answers of each batch, by the index of their question."""
        prompts = [question.prompt for question in questions]
        limits = [self._limit_for(prompt, room) for prompt in prompts]
        for batch in self._batches(prompts, limits):
            limit = limits[batch[0]]
            if limit < 1:
                # The prompt alone fills the model.
                yield dict.fromkeys(batch, Answer("", is_cut=True))
                continue
            with self._without_finished_rows(len(batch)) as options:
                sequences = self._generate([prompts[index] for index in batch], limit, **options).sequences
            before = 1 if self._has_encoder else len(prompts[batch[0]])
            rows = sequences[:, before:].tolist()
            yield {
                index: self._answer(tokens, limit, questions[index].lead)
                for index, tokens in zip(batch, rows, strict=True)
            }
