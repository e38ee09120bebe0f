"""Finding the cell that holds a point.

FEniCSx's own search accepts points outside a small mesh. It also takes each cell for the convex
hull of its nodes, which a curved cell or a hexahedron with warped faces is not.
"""

from typing import Any

import numpy as np
from dolfinx import geometry

_BULGE = 0.25  # How far a curved cell may reach beyond its nodes, relative to its size.
_CURVE_ERROR = 0.01  # How far it may then lie from the true boundary that a sensor sits on.
_SIMPLEX_AXES = {"triangle": 2, "tetrahedron": 3, "prism": 2}


def locate(mesh: Any, points: np.ndarray) -> list[int | None]:
    """Return a cell for each of the points (n, 3), or None for one outside the mesh."""
    dimension, degree = mesh.topology.dim, mesh.geometry.cmaps[0].degree
    is_affine = degree == 1 and mesh.ufl_cell().is_simplex
    tolerance = 1e-9 * np.ptp(mesh.geometry.x, axis=0).max()
    sizes = mesh.h(dimension, np.arange(mesh.topology.index_map(dimension).size_local))
    reach = tolerance + _BULGE * sizes * (degree > 1)
    tree = geometry.bb_tree(mesh, dimension, padding=reach.max())
    candidates = geometry.compute_collisions_points(tree, points)

    def cell_of(point: np.ndarray, near: np.ndarray) -> int | None:
        if len(near) == 0:
            return None
        to_hull = geometry.squared_distance(mesh, dimension, near, np.tile(point, (len(near), 1)))
        order = np.argsort(to_hull, kind="stable")
        gaps = {}
        for cell in near[order][to_hull[order] <= reach[near[order]] ** 2].tolist():
            gaps[cell] = 0.0 if is_affine else _gap(mesh, cell, point)
            if gaps[cell] <= tolerance:
                return cell
        close = [cell for cell, gap in gaps.items() if gap <= _CURVE_ERROR * sizes[cell]]
        return min(close, key=gaps.__getitem__, default=None)

    return [cell_of(point, np.sort(candidates.links(n))) for n, point in enumerate(points)]


def _gap(mesh: Any, cell: int, point: np.ndarray) -> float:
    """Return about how far a point is from a cell, and zero to rounding for one inside."""
    space, mapping = mesh.geometry.dim, mesh.geometry.cmaps[0]
    nodes = np.ascontiguousarray(mesh.geometry.x[mesh.geometry.dofmaps[0][cell], :space])
    try:
        reference = mapping.pull_back(point[None, :space], nodes).clip(0.0, 1.0)
    except RuntimeError:  # The cell's map has no inverse so far outside it.
        return np.inf
    simplex = reference[0, : _SIMPLEX_AXES.get(mesh.topology.cell_name(), 0)]
    simplex /= max(1.0, simplex.sum())
    return float(np.linalg.norm(mapping.push_forward(reference, nodes) - point[:space]))
