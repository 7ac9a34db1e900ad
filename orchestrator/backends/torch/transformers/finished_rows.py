"""Spares a model the rows of a batch whose answers have ended. The library's `generate` runs them until all have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import StoppingCriteria
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache


def _can_lose_rows(arguments: dict[str, Any]) -> bool:
    """Returns whether the arguments of a forward pass, and its cache, hold only what we know how to take rows from."""
    cache: Any = arguments.get("past_key_values")
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]
    kinds = {type(layer) for part in parts for layer in getattr(part, "layers", [None])}
    are_tables = all(value.ndim <= 2 for value in arguments.values() if isinstance(value, torch.Tensor))
    is_mask_plain = not isinstance(arguments.get("attention_mask"), dict)
    return are_tables and is_mask_plain and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class _RowDropper(StoppingCriteria):
    """Hooks that give the model only the rows that go on, and give `generate` back all of them."""

    def __init__(self, count: int, ends: list[int]) -> None:
        self._ends = torch.tensor(ends, dtype=torch.long)
        self._has_ended = torch.zeros(count, dtype=torch.bool)
        self._rows_in_cache = torch.arange(count)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        """Notes the rows whose new token is an end."""
        self._has_ended |= torch.isin(input_ids[:, -1], self._ends)
        return self._has_ended.clone()

    def _rows_of(self, value: Any) -> Any:
        if hasattr(value, "last_hidden_state"):
            return type(value)(last_hidden_state=value.last_hidden_state[self._rows_in_cache])
        has_rows = isinstance(value, torch.Tensor) and value.ndim == 2 and len(value) == len(self._has_ended)
        return value[self._rows_in_cache] if has_rows else value

    def before_forward(self, _: Any, positional: tuple, arguments: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        goes_on = ~self._has_ended[self._rows_in_cache]
        if goes_on.any() and not goes_on.all() and _can_lose_rows(arguments):
            arguments["past_key_values"].batch_select_indices(goes_on.nonzero()[:, 0])
            self._rows_in_cache = self._rows_in_cache[goes_on]
        if len(self._rows_in_cache) == len(self._has_ended):
            return positional, arguments
        return positional, {name: self._rows_of(value) for name, value in arguments.items()}

    def after_forward(self, _: Any, __: tuple, returned: Any) -> None:
        logits = returned.logits
        if len(logits) < len(self._has_ended):
            # `generate` writes padding in the rows that have ended, whatever their scores.
            returned.logits = logits.new_zeros((len(self._has_ended), *logits.shape[1:]))
            returned.logits[self._rows_in_cache] = logits


@contextmanager
def dropping_finished_rows(network: Any, count: int, ends: list[int]) -> Iterator[dict[str, Any]]:
    """Yields the arguments for one call of `generate`, on `count` rows and without beams."""
    dropper = _RowDropper(count, ends)
    with (
        network.register_forward_pre_hook(dropper.before_forward, with_kwargs=True),
        network.register_forward_hook(dropper.after_forward),
    ):
        yield {"stopping_criteria": [dropper]}
