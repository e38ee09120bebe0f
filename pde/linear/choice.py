"""Picking a linear solver."""

import functools
import logging
import math
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data.support.launchers import launch
from dinokit.data.support.limits import memory_limit
from dinokit.pde.linear.direct import DirectSolver
from dinokit.pde.linear.interface import Factor, Solver, numbered
from dinokit.pde.linear.ordering import elimination_tree
from dinokit.pde.linear.sharing import Sharing

logger = logging.getLogger(__name__)

_BYTES_PER_ENTRY = 32  # Of L: both triangles, the fronts, and the rest of the process.
_FOR_INTERFACES = 2.5  # What MUMPS adds for the unknowns between the ranks' pieces.
# A solve by multigrid takes as long, for each entry of the matrix, as so many operations of a
# factorization. Setting it up takes as long as a few solves.
_OPERATIONS_OF_A_SOLVE, _SOLVES_OF_A_SET_UP = 5000, 3


def choose_solver(
    pattern: sparse.csr_array,
    unknowns: np.ndarray,
    petsc: str,
    *,
    groups: np.ndarray | None = None,
    sharing: Sharing | None = None,
    solves: float = math.inf,
) -> Solver:
    """Return the solver that the PETSc options name, or without any the default one.

    `groups` gives each of the `unknowns` the number of its unit, and `sharing` says which of them
    other ranks hold too. `solves` is about how many each matrix will serve.
    """
    sharing = sharing or Sharing(len(unknowns))
    if petsc.strip():
        from dinokit.pde.linear.petsc import PetscSolver

        return PetscSolver(pattern, unknowns, petsc, sharing)
    groups = np.zeros(len(unknowns), dtype=np.intp) if groups is None else groups
    return DefaultSolver(pattern, unknowns, groups, sharing, solves)


class DefaultSolver:
    """Factors a matrix, unless that would not fit in memory or take longer than iterating.

    On one rank, the order of elimination depends on where the diagonal is zero, so there is a plan
    for each such set. Nearly every problem has just one.
    """

    def __init__(
        self,
        pattern: sparse.csr_array,
        unknowns: np.ndarray,
        groups: np.ndarray,
        sharing: Sharing,
        solves: float,
    ) -> None:
        self.order, self._is_alone = unknowns, sharing.comm is None
        self._diagonal_at = numbered(pattern).diagonal()[unknowns] - 1
        plan = functools.partial(_plan, pattern, unknowns, groups, sharing, solves)
        self._solver_for = functools.lru_cache(2)(plan)

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        constraints = np.zeros(len(self.order), dtype=bool)
        if self._is_alone:
            constraints = (values[self._diagonal_at] == 0) | (self._diagonal_at < 0)
        return self._solver_for(constraints.tobytes()).factor(values)


def _plan(
    pattern: sparse.csr_array,
    unknowns: np.ndarray,
    groups: np.ndarray,
    sharing: Sharing,
    solves: float,
    constraints: bytes,
) -> Solver:
    needed, operations, share = 0.0, 0.0, memory_limit(launch().local_size)
    if len(unknowns):
        tree = elimination_tree(pattern, unknowns, np.frombuffer(constraints, dtype=bool))
        more = _FOR_INTERFACES if sharing.comm else 1
        needed = _BYTES_PER_ENTRY * tree.counts.sum() * more
        operations = np.square(tree.counts, dtype=float).sum() * more
    fits = not sharing.total(bool(needed > share))
    iterating = _OPERATIONS_OF_A_SOLVE * (solves + _SOLVES_OF_A_SET_UP) * sharing.total(pattern.nnz)

    def make(factors: bool) -> Any:
        if factors and sharing.comm is None:
            return DirectSolver(pattern, unknowns, groups, tree)
        from dinokit.pde.linear.large import LargeSolver

        return LargeSolver(pattern, unknowns, groups, sharing, factors=factors)

    if not fits:
        logger.info(
            "A factorization would take %.1f GB, and each process has %.1f GB. Iterating instead.",
            needed / 1e9,
            share / 1e9,
        )
    elif sharing.total(operations) > iterating:
        from dinokit.pde.linear.large import HastySolver

        return HastySolver(make(factors=False), lambda: make(factors=True))
    return make(fits)
