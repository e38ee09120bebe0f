"""Solving A x + W^T y = b with W x = 0 on several ranks, where the first owns the multipliers y."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dinokit.pde.linear.choice import choose_solver
from dinokit.pde.linear.interface import Block, Factor, numbered
from dinokit.pde.linear.sharing import Sharing


class SolverWithMultipliers:
    """`rows` is this rank's term of W. `groups` and `sharing` are those of the unknowns `order`."""

    def __init__(
        self,
        pattern: sparse.csr_array,
        order: np.ndarray,
        rows: np.ndarray,
        petsc: str,
        groups: np.ndarray,
        sharing: Sharing,
    ) -> None:
        self.order, count, size = order, len(rows), len(order)
        border = sparse.csr_array(rows[:, order])
        self._border, places = border.data, numbered(border)
        places.data += pattern.nnz
        # The multipliers go between a rank's own unknowns and its ghosts.
        mixed = np.insert(np.arange(size), sharing.owned, size + np.arange(count))
        blocks = [[numbered(pattern)[order][:, order], places.T], [places, None]]
        whole = sparse.block_array(blocks, format="csr")[mixed][:, mixed]
        self._positions = whole.data - 1
        self._padding = sparse.eye_array(size + count, size, format="csr")[mixed]
        first = sharing.starts[1]
        ghosts = sharing.ghosts + count * (sharing.ghosts >= first)
        if sharing.comm.rank > 0:
            ghosts = np.concatenate([first + np.arange(count), ghosts])
        own = 1 + max(sharing.gathered(groups.max(initial=0))) + np.arange(count)
        self._inner = choose_solver(
            whole,
            np.arange(size + count),
            petsc,
            groups=np.concatenate([groups, own])[mixed],
            sharing=Sharing(size + count, sharing.comm, ghosts),
        )

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        entries = np.concatenate([values, self._border])[self._positions]
        return _PaddedFactor(self._inner.factor(entries), self._padding)


@dataclass(frozen=True, eq=False)
class _PaddedFactor(Factor):
    inner: Factor
    padding: sparse.csr_array

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        return self.padding.T @ self.inner.solve(self.padding @ b, transpose=transpose)

    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        padded = left @ self.padding.T, self.padding @ b
        return self.inner.solve_and_apply(*padded, transpose=transpose)
