"""An array whose rows are read when they are asked for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class LazyArray:
    """Indexed like a numpy array. Only the rows that the first index picks are read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[np.ndarray], np.ndarray]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def row_bytes(self) -> int:
        """The size of one row in memory."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def blocks(self) -> Iterator[np.ndarray]:
        """Read all rows in order, about `BLOCK_BYTES` at a time."""
        return (self[rows] for rows in row_slices(len(self), self.row_bytes))

    def mean_row(self) -> np.ndarray:
        """Return the mean over the rows."""
        return np.asarray(sum(rows.sum(axis=0) for rows in self.blocks())) / len(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (row for block in self.blocks() for row in block)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype=dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis or first is None:
            return self[:][key]
        rows = _positions(len(self), first)
        block = self.read_rows(np.ravel(rows))
        if isinstance(first, slice):
            return block[(slice(None), *rest)]
        if not rest:
            return block.reshape(np.shape(rows) + self.shape[1:])[()]
        return block[(np.arange(len(block)).reshape(np.shape(rows)), *rest)]


def row_slices(count: int, row_bytes: int, size: int = BLOCK_BYTES) -> Iterator[slice]:
    """Cut `count` rows into runs of about `size` bytes, and of one row at least."""
    step = max(1, size // max(1, row_bytes))
    return (slice(start, start + step) for start in range(0, count, step))


def _positions(count: int, key: Any) -> Any:
    """Return `np.arange(count)[key]`, for the usual keys without making all positions."""
    if isinstance(key, slice):
        return np.arange(*key.indices(count))
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        if not -count <= key < count:
            raise IndexError(f"There is no row {key} among {count} rows.")
        return int(key) % count
    if isinstance(key, np.ndarray) and key.dtype.kind == "i" and ((key >= 0) & (key < count)).all():
        return key
    return np.arange(count)[key]
