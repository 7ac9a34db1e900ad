"""Batches as NumPy holds them: dense, ragged or sparse arrays, alone or in dicts and tuples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Rows = slice | np.ndarray


def leaves(structure: Any) -> list[Any]:
    """Dicts go in the order of their keys, as in Keras. None is left out."""
    if isinstance(structure, dict):
        structure = tuple(structure[key] for key in sorted(structure))
    if isinstance(structure, tuple):
        return [leaf for part in structure for leaf in leaves(part)]
    return [] if structure is None else [structure]


def mapped(function: Callable[[Any], Any], structure: Any) -> Any:
    if isinstance(structure, dict):
        return {key: mapped(function, part) for key, part in structure.items()}
    if isinstance(structure, tuple):
        return tuple(mapped(function, part) for part in structure)
    return None if structure is None else function(structure)


def sliced(structure: Any, rows: Rows) -> Any:
    return mapped(lambda array: array[rows], structure)


def joined(parts: list[Any]) -> Any:
    """The rows of several structures of dense arrays, as one."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(joined(list(each)) for each in zip(*parts, strict=True))
    return None if first is None else np.concatenate(parts)


def is_text(array: Any) -> bool:
    return array.dtype.kind in "OSU"


def aligned(array: np.ndarray, rank: int) -> np.ndarray:
    """With axes added at the end, so that it broadcasts from the examples' axis on."""
    return array.reshape(array.shape + (1,) * max(0, rank - array.ndim))


@dataclass(frozen=True, eq=False)
class _Packed:
    """Row `i` has the values from `starts[i]` up to `starts[i + 1]`."""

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
        """Where the values of these rows are, and where each row then starts."""
        firsts = self.starts[:-1][rows]
        lengths = self.starts[1:][rows] - firsts
        starts = starts_of(lengths)
        return np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1]), starts


def starts_of(lengths: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Ragged(_Packed):
    """Rows of differing length. Its values may be ragged in turn."""

    # The user asked for padding, as `[?]` does in a TFRecord's `features`.
    may_be_padded: bool = False

    @classmethod
    def of(cls, rows: Any) -> "Ragged":
        filled = [np.asarray(row) for row in rows if len(row)]
        return cls(np.concatenate(filled) if filled else np.zeros(0, int), starts_of([len(row) for row in rows]))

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
        """Which positions of `dense` hold a value."""
        return np.arange(max(length, self.lengths.max(initial=0))) < self.lengths[:, None]

    def dense(self, padding: int = 0, length: int = 0) -> np.ndarray:
        values, filled = dense(self.values, padding), self.filled(length)
        fill = b"" if is_text(values) else padding if values.dtype.kind == "i" else 0
        array = np.full(filled.shape + values.shape[1:], fill, values.dtype)
        array[filled] = values
        return array


@dataclass(frozen=True, eq=False)
class Sparse(_Packed):
    # For each value, its place within its row.
    places: np.ndarray
    row_shape: tuple[int, ...]

    @classmethod
    def of(cls, indices: np.ndarray, values: np.ndarray, shape: Any) -> "Sparse":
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
        fill = b"" if is_text(self) else padding if self.dtype.kind == "i" else 0
        array = np.full(self.shape, fill, self.dtype)
        array[tuple(self.indices.T)] = self.values
        return array


def dense(array: Any, padding: int = 0) -> np.ndarray:
    return array.dense(padding) if isinstance(array, Ragged | Sparse) else array


def values_of(array: Any) -> np.ndarray:
    return values_of(array.values) if isinstance(array, Ragged | Sparse) else array


def agree(expected: np.ndarray, found: np.ndarray, tolerance: float, share_of_size: float = 0.1) -> bool:
    """Returns whether two outputs are equal to within that share of the first one's spread.

    `share_of_size` says how much of its largest value is added to that spread, which may be 0.
    """
    if expected.shape != found.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    finite = expected[np.isfinite(expected)]
    scale = np.ptp(finite) + share_of_size * np.abs(finite).max() if finite.size else 0
    return np.allclose(expected, found, rtol=0, atol=tolerance * scale, equal_nan=True)
