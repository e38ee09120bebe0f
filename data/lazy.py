"""An array whose rows are read when they are asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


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

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype=dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis or first is None:
            return self[:][key]
        rows = np.arange(len(self))[first]
        block = self.read_rows(np.ravel(rows))
        if isinstance(first, slice):
            return block[(slice(None), *rest)]
        if not rest:
            return block.reshape(np.shape(rows) + self.shape[1:])[()]
        return block[(np.arange(len(block)).reshape(np.shape(rows)), *rest)]
