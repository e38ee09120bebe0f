"""Unknowns that lie on several ranks, each of which holds those of its own piece of the mesh.

A solution has the same value on every rank that holds an unknown. A load or a matrix is what each
rank assembles on its own cells, and stands for the sum over the ranks. So a matrix times a
solution is a load without any message, and only solves and inner products are collective.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Sharing:
    """Which of a rank's `size` unknowns belong to others. Its own come first.

    Without a communicator there are no others. With one, every method is collective.
    """

    size: int
    comm: Any = None
    ghosts: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """The others' unknowns, by their numbers when all ranks count their own in turn."""

    @cached_property
    def owned(self) -> int:
        """The number of this rank's own unknowns."""
        return self.size - len(self.ghosts)

    @cached_property
    def starts(self) -> np.ndarray:
        """The number of each rank's first unknown, and the count of all at the end."""
        return np.cumsum([0, *self.gathered(self.owned)])

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number of each unknown among those of all ranks."""
        first = self.starts[0 if self.comm is None else self.comm.rank]
        return np.concatenate([first + np.arange(self.owned), self.ghosts])

    def gathered(self, own: Any) -> list[Any]:
        """Return what each rank passes."""
        return [own] if self.comm is None else self.comm.allgather(own)

    def total(self, own: Any) -> Any:
        """Return the sum of a number or a small array over the ranks, rounded alike on each."""
        return own if self.comm is None else sum(self.comm.allgather(own))

    def is_finite(self, values: np.ndarray) -> bool:
        """Return whether no rank has NaN or infinity among its values."""
        return not self.total(not np.isfinite(values).all())

    def summed(self, load: np.ndarray) -> np.ndarray:
        """Return the own rows of the sum of a vector or a block."""
        own = np.array(load[: self.owned], dtype=np.float64)
        for rows, added in self._to_owners(load):
            own[rows] += added
        return own

    def spread(self, own: np.ndarray) -> np.ndarray:
        """Return the solution whose own rows are these."""
        if self.comm is None:
            return own
        whole = np.empty((self.size, *own.shape[1:]), dtype=own.dtype)
        whole[: self.owned] = own
        borrowed, lent = self._routes
        for rows, values in zip(
            borrowed, self.comm.alltoall([own[at] for at in lent]), strict=True
        ):
            whole[rows] = values
        return whole

    def summed_matrix(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return the own rows of the sum of a square matrix, with `numbers` as their columns."""
        if self.comm is None:
            return matrix
        columns = self.numbers.astype(matrix.indices.dtype)[matrix.indices]
        shape = self.size, self.starts[-1]
        wide = sparse.csr_array((matrix.data, columns, matrix.indptr), shape)
        places = sparse.eye_array(self.owned, format="csc")
        added = sum(places[:, rows] @ part for rows, part in self._to_owners(wide))
        own = wide[: self.owned] + sparse.csr_array(added)
        own.sort_indices()
        return own

    def part(self, kept: np.ndarray) -> Sharing:
        """Return the sharing of the unknowns `kept`, which rise and on which all ranks agree."""
        if self.comm is None:
            return Sharing(len(kept))
        own, numbers = kept[kept < self.owned], np.full(self.owned, -1)
        numbers[own] = sum(self.gathered(len(own))[: self.comm.rank]) + np.arange(len(own))
        return Sharing(len(kept), self.comm, self.spread(numbers)[kept[len(own) :]])

    def _to_owners(self, load: Any) -> list[tuple[np.ndarray, Any]]:
        """Send each ghost's row to its owner, and return the rows that arrive with their places."""
        if self.comm is None:
            return []
        borrowed, lent = self._routes
        return list(zip(lent, self.comm.alltoall([load[at] for at in borrowed]), strict=True))

    @cached_property
    def _routes(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each rank, the rows here that it owns, and the own rows that it holds too."""
        owners = np.searchsorted(self.starts, self.ghosts, side="right") - 1
        places = [np.flatnonzero(owners == rank) for rank in range(self.comm.size)]
        wanted = [self.ghosts[at] - start for at, start in zip(places, self.starts, strict=False)]
        return [self.owned + at for at in places], self.comm.alltoall(wanted)
