"""Finding the cell that holds a point, and the values of a function space there.

FEniCSx's own search has tolerances in absolute lengths. It also takes each cell for the convex
hull of its nodes, which a curved cell or a hexahedron with warped faces is not.
"""

import contextlib
from typing import Any

import numpy as np
from dolfinx import fem, geometry
from scipy import sparse

from dinokit.data import InputError

_BULGE = 0.25  # How far a curved cell may reach beyond its nodes, relative to its size.
_CURVE_ERROR = 0.01  # How far it may then lie from the true boundary that a sensor sits on.
_SIMPLEX_AXES = {"triangle": 2, "tetrahedron": 3, "prism": 2}


def locate(mesh: Any, points: np.ndarray) -> np.ndarray:
    """Return a cell for each of the points (n, dimension), or -1 for one outside the mesh.

    Of several cells that share a point, it is the first.
    """
    dimension, degree, x = mesh.topology.dim, mesh.geometry.cmaps[0].degree, mesh.geometry.x
    points, is_simplex = in_space(points), mesh.ufl_cell().is_simplex
    tolerance = 1e-9 * np.ptp(x, axis=0).max() + 1e-15 * np.abs(x).max()
    nodes = mesh.geometry.dofmaps[0]
    sizes = np.linalg.norm(np.ptp(x[nodes], axis=1), axis=1)
    padding = tolerance + _BULGE * sizes.max() * (degree > 1)
    near = geometry.compute_collisions_points(
        geometry.bb_tree(mesh, dimension, padding=padding), points
    )
    which, cells = np.repeat(np.arange(len(points)), np.diff(near.offsets)), near.array
    origins = x[nodes[cells, 0]]
    corners = (x[nodes[cells]] - origins[:, None]) / sizes[cells, None, None]
    targets = (points[which] - origins) / sizes[cells, None]
    if degree == 1 and is_simplex:
        gaps, allowed = _simplex_gaps(corners[:, 1:], targets), 0.0
    else:
        gaps, allowed = np.full(len(cells), np.inf), _CURVE_ERROR * (degree > 1 or dimension == 3)
        outside = np.maximum(corners.min(axis=1) - targets, targets - corners.max(axis=1))
        for pair in np.flatnonzero(outside.max(axis=1) <= _BULGE):
            gaps[pair] = _gap(mesh, corners[pair], targets[pair])
    gaps[gaps * sizes[cells] <= tolerance] = 0.0
    ranked = np.lexsort((cells, gaps, which))
    best = ranked[np.diff(which[ranked], prepend=-1) > 0]
    found = np.full(len(points), -1, dtype=np.int32)
    found[which[best]] = np.where(gaps[best] <= allowed, cells[best], -1)
    return found


def point_values(
    space: fem.FunctionSpace, points: np.ndarray, cells: np.ndarray
) -> sparse.csr_array:
    """Return the matrix from a space that is not mixed to its values, point by point.

    Basis functions that share none of the cells are evaluated together.
    """
    function, block, size = fem.Function(space), space.dofmap.bs, space.value_size
    points, nodes, values = in_space(points), space.dofmap.list[cells], function.x.array
    weights = np.zeros((len(points), size, nodes.shape[1], block))
    turns = np.random.default_rng(0).permutation(len(values) // block).astype(np.float64)
    while np.isfinite(waiting := turns[nodes]).any():
        is_next = np.isfinite(turns)
        is_next[nodes[waiting > waiting.min(axis=1, keepdims=True)]] = False
        at, local = np.nonzero(is_next[nodes])
        for component in range(block):
            values[:] = 0.0
            values[component::block] = is_next
            found = function.eval(points[at], cells[at])
            weights[at, :, local, component] = found.reshape(len(at), size)
        turns[is_next] = np.inf
    columns = np.broadcast_to(nodes[:, None, :, None] * block + np.arange(block), weights.shape)
    starts = np.arange(len(points) * size + 1) * (nodes.shape[1] * block)
    shape = (len(points) * size, len(values))
    matrix = sparse.csr_array((weights.ravel(), columns.flatten(), starts), shape)
    matrix.eliminate_zeros()
    return matrix


def reference_points(mesh: Any, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the coordinates of each point in the reference cell, for the cell that holds it."""
    mapping = mesh.geometry.cmaps[0]
    nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][cells], : mesh.geometry.dim]
    sizes = np.linalg.norm(np.ptp(nodes, axis=1), axis=1)[:, None, None]
    pairs = ((own - nodes[:, :1]) / sizes for own in (points[:, None], nodes))
    return np.vstack([mapping.pull_back(*pair) for pair in zip(*pairs, strict=True)])


def in_space(points: np.ndarray) -> np.ndarray:
    """Return the points with three coordinates each."""
    return np.pad(points, ((0, 0), (0, 3 - points.shape[1])))


def as_point(given: Any, mesh: Any, what: str) -> np.ndarray:
    """Return the three coordinates of a point or a vector that a user gives."""
    with contextlib.suppress(TypeError, ValueError):
        point = np.atleast_1d(np.array(given, dtype=np.float64))
        if point.shape in ((mesh.geometry.dim,), (3,)) and np.isfinite(point).all():
            return in_space(point[None])[0]
    raise InputError(f"{what} needs {mesh.geometry.dim} finite coordinates, not {given!r:.60}.")


def _simplex_gaps(edges: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return about how far each target is from the simplex with these edges from the origin."""
    places = np.einsum("nx,nxe->ne", targets, np.linalg.pinv(edges)).clip(min=0.0)
    places /= np.maximum(1.0, places.sum(axis=1, keepdims=True))
    return np.linalg.norm(np.einsum("ne,nex->nx", places, edges) - targets, axis=1)


def _gap(mesh: Any, nodes: np.ndarray, point: np.ndarray) -> float:
    """Return about how far a point is from any other cell, and zero to rounding for one inside."""
    space, mapping = mesh.geometry.dim, mesh.geometry.cmaps[0]
    nodes = np.ascontiguousarray(nodes[:, :space])
    try:
        reference = mapping.pull_back(point[None, :space], nodes).clip(0.0, 1.0)
    except RuntimeError:  # The cell's map has no inverse so far outside it.
        return np.inf
    simplex = reference[0, : _SIMPLEX_AXES.get(mesh.topology.cell_name(), 0)]
    simplex /= max(1.0, simplex.sum())
    return float(np.linalg.norm(mapping.push_forward(reference, nodes) - point[:space]))
