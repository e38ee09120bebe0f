"""A fast factorization where it is safe, and pivoted LU where it is not."""

import weakref
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dinokit.pde.linear import elimination, stability, substitution
from dinokit.pde.linear.fronts import analyse
from dinokit.pde.linear.interface import COLUMNS_AT_ONCE, Block, Factor, Solver, Submatrix
from dinokit.pde.linear.ordering import Tree
from dinokit.pde.linear.sharing import Sharing
from dinokit.pde.linear.simd import aligned_empty, aligned_rows, arrays, padded, plain

_HARMLESS_GROWTH, _CURABLE_GROWTH = 1e4, 1e9
_SUSPECT_PIVOT = 1e-8


class DirectSolver:
    """Judges each matrix by its values, so that no choice depends on an earlier sample.

    A symmetric matrix gets L D L^T and any other L D U, without pivoting. The rounding errors of
    that grow with |L| |D| |U|. If they have grown a little, each solve is refined once. If they
    have grown much, the matrix goes to MUMPS.
    """

    def __init__(
        self, pattern: sparse.csr_array, unknowns: np.ndarray, groups: np.ndarray, tree: Tree
    ) -> None:
        self._pattern, self.order = pattern, unknowns
        self.fronts, self._entries = analyse(pattern, unknowns, tree)
        self._groups, self._group_count = groups[tree.order].astype(np.int32), groups.max() + 1
        self.rows_at_once = int((self.fronts.rows_at + self.fronts.stride).max())
        self._triangles = np.empty((2, len(self._entries.above)))
        self._scratch = np.empty(len(self._entries.above), dtype=np.int32)
        self._work = aligned_rows(0, (self.fronts.work_at + self.fronts.stride**2).max())
        self._spare_panels: dict[int, np.ndarray] = {}

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        values = plain(values)
        rows, links = np.empty((3, len(self.order))), np.zeros((self._group_count,) * 2, np.int32)
        symmetric = stability.split(
            self._entries, values, self._groups, self._triangles, rows, links, self._scratch
        )
        frontal = self._eliminate(sides=1 if symmetric else 2)
        inverses, sizes, terms = frontal.inverses, rows[0], rows[0]
        if not (symmetric and ((inverses > 0).all() or (inverses < 0).all())):
            terms, work = np.zeros_like(sizes), aligned_empty(self.rows_at_once)
            stability.sum_magnitudes(self.fronts, frontal.panels, inverses, terms, work)
        with np.errstate(all="ignore"):
            growth, cancellation = (terms / sizes).max(), abs(inverses) * terms
        factor: Factor = frontal
        if not (growth <= _CURABLE_GROWTH and np.isfinite(cancellation).all()):
            factor = RefinedFactor(self._pivoting.factor(values), self._cut(values))
        elif growth > _HARMLESS_GROWTH:
            factor = RefinedFactor(frontal, self._cut(values))
        weakest = int(cancellation.argmax())
        if not cancellation[weakest] < 1 / _SUSPECT_PIVOT:
            stability.require_regular(self._cut(values), factor, self.fronts.order[weakest])
        else:
            frontal.is_regular = True
        return factor

    def _eliminate(self, *, sides: int) -> FrontalFactor:
        if len(self._work) < sides:
            self._work = aligned_rows(sides, self._work.shape[1])
            self._work[:] = 0.0
        # New memory costs a page fault for every few rows, so a factor's is used again.
        if (panels := self._spare_panels.pop(sides, None)) is None:
            panels = aligned_rows(sides, self.fronts.panel_at[-1])
        factor = FrontalFactor(self, panels, np.empty(len(self.order)))
        weakref.finalize(factor, self._spare_panels.__setitem__, sides, panels)
        work = self._work[:sides]
        elimination.factor(
            self.fronts, self._entries, self._triangles, work, panels, factor.inverses
        )
        return factor

    @cached_property
    def block_workspace(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for a block of solutions, and for a front's rows, its ancestors' and one more."""
        rows = len(self.order), int(self.fronts.slots.max()) + 2
        return aligned_empty(rows[0] * COLUMNS_AT_ONCE), aligned_empty(rows[1] * COLUMNS_AT_ONCE)

    @cached_property
    def _cut(self) -> Submatrix:
        return Submatrix(self._pattern, self.order, self.order)

    @cached_property
    def _pivoting(self) -> Solver:
        from dinokit.pde.linear.petsc import PIVOTED_LU, PetscSolver

        # Scaled by the matching of the largest product, whatever the units.
        options = f"{PIVOTED_LU} -mat_mumps_icntl_6 5 -mat_mumps_icntl_8 -2"
        return PetscSolver(self._pattern, self.order, options, Sharing(len(self.order)))


@dataclass(eq=False)
class FrontalFactor(Factor):
    """The panels and inverse pivots of `elimination.factor`."""

    solver: DirectSolver
    panels: np.ndarray
    inverses: np.ndarray
    _takes_any_width = True

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        """Return A^-1 b, or A^-T b, for a vector."""
        self._require_rows(len(b))
        b, x = plain(b), np.empty(len(b))
        work = aligned_empty(self.solver.rows_at_once + len(b))
        work[: -len(b)] = 0.0
        lower, upper = self._triangles(transpose)
        substitution.solve_vector(self.solver.fronts, lower, self.inverses, upper, b, x, work)
        return x

    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        size, count = b.shape
        self._require_rows(size, left.shape[1])
        fronts, (flat, work) = self.solver.fronts, self.solver.block_workspace
        (lower, upper), loads = self._triangles(transpose), _loads(b)
        after, out = arrays(left.tocsc()), aligned_rows(left.shape[0], padded(count))
        out.fill(0.0)
        for start in range(0, count, COLUMNS_AT_ONCE):
            some = substitution.Loads(*loads, start, min(start + COLUMNS_AT_ONCE, count))
            y = flat[: size * padded(some.stop - start)].reshape(size, -1)
            reached, needed = np.zeros((2, len(fronts.parent)), dtype=np.int32)
            substitution.forward_block(fronts, lower, some, y, reached, work)
            substitution.backward_block(
                fronts, upper, self.inverses, y, reached, after, out, start, needed, work
            )
        return out[:, :count]

    def _triangles(self, transpose: bool) -> tuple[np.ndarray, np.ndarray]:
        return (self.panels[0], self.panels[-1]) if transpose else (self.panels[-1], self.panels[0])

    def _require_rows(self, *counts: int) -> None:
        """The compiled code checks no index."""
        if set(counts) != {len(self.inverses)}:
            raise ValueError(f"The sizes {counts} do not fit {len(self.inverses)} unknowns.")


@dataclass(frozen=True, eq=False)
class RefinedFactor(Factor):
    """A factor of `matrix` whose solves get one step of iterative refinement."""

    rough: Factor
    matrix: sparse.csr_array

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        """Return A^-1 b, or A^-T b, for a vector."""
        x = self.rough.solve(b, transpose=transpose)
        return x + self.rough.solve(self._residual(b, x, transpose), transpose=transpose)

    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        everything = sparse.eye_array(b.shape[0], format="csc")
        x = np.ascontiguousarray(self.rough.solve_and_apply(everything, b, transpose=transpose))
        rest = self._residual(b if isinstance(b, np.ndarray) else b.toarray(), x, transpose)
        return left @ x + self.rough.solve_and_apply(left, rest, transpose=transpose)

    def _residual(self, b: np.ndarray, x: np.ndarray, transpose: bool) -> np.ndarray:
        return b - (self.matrix.T if transpose else self.matrix) @ x


def _loads(b: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int]:
    """Return a block as the first fields of `substitution.Loads`."""
    if not isinstance(b, np.ndarray):
        return *arrays(b.tocsr()), 0, 0
    nothing = np.empty(0, dtype=np.int32)
    if b.flags.f_contiguous:
        return nothing, nothing, plain(b.T).ravel(), 1, len(b)
    return nothing, nothing, plain(b).ravel(), b.shape[1], 1
