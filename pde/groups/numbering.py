"""Finding a rank's degrees of freedom among those of the same space on the whole mesh."""

from functools import cached_property
from typing import Any

import basix.ufl
import numpy as np
from dolfinx import fem
from scipy.spatial import KDTree

from dinokit.data import InputError
from dinokit.pde.fem.spaces import size_of
from dinokit.pde.generation.ranks import together

_OTHER_CELLS = (
    "The problem's mesh on several ranks has other cells than on one. Let it depend on `comm` only "
    "in how it is shared out: read it from a file if need be."
)


class Cells:
    """The corners of a mesh's cells."""

    def __init__(self, mesh: Any) -> None:
        self.x = mesh.geometry.x.copy()
        self.corners = mesh.geometry.dofmaps[0][:, : mesh.ufl_cell().num_vertices].copy()

    @cached_property
    def tolerance(self) -> float:
        """How far apart rounding can put two copies of a point."""
        return float(1e-10 * np.ptp(self.x) + 1e-14 * np.abs(self.x).max())

    def find(self, others: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return the number here of each other cell, and whether its corners have another order."""
        gaps, found = self._tree.query(others._centres(), distance_upper_bound=self.tolerance)
        if not np.isfinite(gaps).all():
            raise InputError(_OTHER_CELLS)
        is_turned = np.zeros(len(gaps), dtype=bool)
        for ours, theirs in zip(self.corners[found].T, others.corners.T, strict=True):
            is_turned |= (np.abs(self.x[ours] - others.x[theirs]) > self.tolerance).any(axis=1)
        return np.asarray(found), is_turned

    def _centres(self) -> np.ndarray:
        return sum(self.x[column] for column in self.corners.T) / self.corners.shape[1]

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._centres(), balanced_tree=False, compact_nodes=False)


class Numbering:
    """The degrees of freedom of each cell of a space, without the space's mesh."""

    def __init__(self, space: fem.FunctionSpace, cells: dict[int, Cells]) -> None:
        """`cells` has those of the meshes that were seen before, and gets this one's."""
        if id(space.mesh) not in cells:
            cells[id(space.mesh)] = Cells(space.mesh)
        self._cells, self._nodes = cells[id(space.mesh)], space.dofmap.list.copy()
        self._block, self.size = space.dofmap.bs, size_of(space)
        self.has_signs = bool(space.element.needs_dof_transformations)
        """Whether basis functions have a sign, which follows the ranks' numbers of the vertices."""
        self._weights = None
        if not space.ufl_element().is_mixed and space.element.interpolation_ident:
            linear = basix.ufl.element("P", space.mesh.basix_cell(), 1)
            self._weights = np.asarray(linear.tabulate(0, space.element.interpolation_points))[0]

    def find(self, piece: Numbering) -> np.ndarray:
        """Return the number here of each degree of freedom of a rank's piece of the space."""
        cells, is_turned = self._cells.find(piece._cells)
        found = self._nodes[cells]
        if is_turned.any() and found.shape[1] > 1:  # As on a submesh of facets.
            ours, theirs = self._points(cells[is_turned]), piece._points(is_turned)
            gaps = np.abs(theirs[:, :, None] - ours[:, None]).max(axis=3)
            if gaps.min(axis=2).max() > self._cells.tolerance:
                raise InputError(_OTHER_CELLS)
            found[is_turned] = np.take_along_axis(found[is_turned], gaps.argmin(axis=2), 1)
        nodes = np.zeros(piece.size // self._block, dtype=np.int32)
        nodes[piece._nodes] = found
        return (self._block * nodes[:, None] + np.arange(self._block, dtype=np.int32)).ravel()

    def _points(self, cells: np.ndarray) -> np.ndarray:
        if self._weights is None:
            raise InputError(_OTHER_CELLS)
        return self._weights @ self._cells.x[self._cells.corners[cells]]


def find_pieces(comm: Any, whole: Numbering | None, space: fem.FunctionSpace) -> list[np.ndarray]:
    """Return `whole.find` of each rank's `space` on the first rank, which has it. Collective."""
    pieces = comm.gather(Numbering(space, {}))
    return together(comm, lambda: [] if whole is None else [whole.find(one) for one in pieces])
