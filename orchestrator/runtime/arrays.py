"""Batches as NumPy holds them: dense, ragged or sparse arrays, alone or in dicts and tuples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Rows = slice | np.ndarray


class Structured(str):
    """The JSON of a cell that holds objects, such as a conversation. As text, it goes wherever a batch's cells do."""


def leaves(structure: Any) -> list[Any]:
    """Lists the arrays in a structure. Dicts are read in the order of their keys, as in Keras, and None is skipped."""
    if isinstance(structure, dict):
        structure = tuple(structure[key] for key in sorted(structure))
    if isinstance(structure, tuple):
        return [leaf for part in structure for leaf in leaves(part)]
    return [] if structure is None else [structure]


def mapped(function: Callable[[Any], Any], structure: Any) -> Any:
    """Returns the same structure with the function applied to each array."""
    if isinstance(structure, dict):
        return {key: mapped(function, part) for key, part in structure.items()}
    if isinstance(structure, tuple):
        return tuple(mapped(function, part) for part in structure)
    return None if structure is None else function(structure)


def sliced(structure: Any, rows: Rows) -> Any:
    """Returns the same structure with only these rows of each array."""
    return mapped(lambda array: array[rows], structure)


def joined(parts: list[Any]) -> Any:
    """Concatenates the rows of several like structures of dense arrays."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(joined(list(members)) for members in zip(*parts, strict=True))
    return None if first is None else np.concatenate(parts)


def is_text(array: Any) -> bool:
    return array.dtype.kind in "OSU"


def aligned(array: np.ndarray, rank: int) -> np.ndarray:
    """Adds axes at the end of an array up to this rank, so that it broadcasts from the examples' axis on."""
    return array.reshape(array.shape + (1,) * max(0, rank - array.ndim))


@dataclass(frozen=True, eq=False)
class _Packed:
    """Rows whose values lie in one array. Row `i` has those from `starts[i]` up to `starts[i + 1]`."""

    values: Any
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def row_of_each_value(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.lengths)

    def astype(self, dtype: Any, copy: bool = False) -> Any:
        return replace(self, values=self.values.astype(dtype, copy=copy))

    def _pick(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the values of these rows lie, and where each row starts once they are taken out."""
        firsts = self.starts[:-1][rows]
        lengths = self.starts[1:][rows] - firsts
        starts = starts_of(lengths)
        positions = np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])
        return positions, starts


def _fill_value(values: Any, padding: int) -> bytes | int:
    """Returns what stands in the empty positions of a dense array. Only signed integers get `padding`."""
    if is_text(values):
        return b""
    return padding if values.dtype.kind == "i" else 0


def starts_of(lengths: Any) -> np.ndarray:
    """Returns where each row of these lengths starts, followed by where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Ragged(_Packed):
    """An array whose rows differ in length. Its values may be ragged in turn."""

    # The user asked for padding, as `[?]` does in a TFRecord's `features`.
    may_be_padded: bool = False

    @classmethod
    def of(cls, rows: Any) -> "Ragged":
        """Packs a sequence of rows."""
        filled = [np.asarray(row) for row in rows if len(row)]
        values = np.concatenate(filled) if filled else np.zeros(0, int)
        return cls(values, starts_of([len(row) for row in rows]))

    @property
    def shape(self) -> tuple[int | None, ...]:
        return len(self), None, *self.values.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: Rows) -> "Ragged":
        picked, starts = self._pick(rows)
        return replace(self, values=self.values[picked], starts=starts)

    def filled(self, length: int = 0) -> np.ndarray:
        """Returns a mask of the positions in `dense` that hold a value."""
        return np.arange(max(length, self.lengths.max(initial=0))) < self.lengths[:, None]

    def dense(self, padding: int = 0, length: int = 0) -> np.ndarray:
        """Pads the rows to the longest one, or to `length` if that is more."""
        values = dense(self.values, padding)
        filled = self.filled(length)
        array = np.full(filled.shape + values.shape[1:], _fill_value(values, padding), values.dtype)
        array[filled] = values
        return array


@dataclass(frozen=True, eq=False)
class Sparse(_Packed):
    """An array of a fixed shape that stores only some of its positions."""

    # For each value, its place within its row.
    places: np.ndarray
    row_shape: tuple[int, ...]

    @classmethod
    def of(cls, indices: np.ndarray, values: np.ndarray, shape: Any) -> "Sparse":
        """Packs values that are given with their coordinates, in any order."""
        order = np.lexsort(indices.T[::-1])
        starts = starts_of(np.bincount(indices[:, 0], minlength=shape[0]))
        return cls(values[order], starts, indices[order, 1:], tuple(map(int, shape[1:])))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def indices(self) -> np.ndarray:
        return np.column_stack([self.row_of_each_value, self.places]).astype(np.int64)

    def __getitem__(self, rows: Rows) -> "Sparse":
        picked, starts = self._pick(rows)
        return Sparse(self.values[picked], starts, self.places[picked], self.row_shape)

    def dense(self, padding: int = 0) -> np.ndarray:
        array = np.full(self.shape, _fill_value(self, padding), self.dtype)
        array[tuple(self.indices.T)] = self.values
        return array


def dense(array: Any, padding: int = 0) -> np.ndarray:
    """Returns any array as a dense one, with a ragged or sparse one padded."""
    return array.dense(padding) if isinstance(array, Ragged | Sparse) else array


def values_of(array: Any) -> np.ndarray:
    """Returns the values that any array holds, without padding."""
    return values_of(array.values) if isinstance(array, Ragged | Sparse) else array


def agree(expected: np.ndarray, found: np.ndarray, tolerance: float, share_of_size: float = 0.1) -> bool:
    """Returns whether two outputs are equal to within `tolerance` times the spread of the expected one.

    The spread may be 0, so `share_of_size` times the largest absolute value is added to it.
    """
    if expected.shape != found.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    finite = expected[np.isfinite(expected)]
    scale = 0
    if finite.size:
        scale = np.ptp(finite) + share_of_size * np.abs(finite).max()
    return np.allclose(expected, found, rtol=0, atol=tolerance * scale, equal_nan=True)
