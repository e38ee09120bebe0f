"""A grid that is laid over a mesh, and the matrices between their values."""

from typing import NamedTuple

import numpy as np
import scipy

from dinokit.data import Part
from dinokit.data.grids import Grid, points_of
from dinokit.data.transfer import lumped

_FINER, _MOST_POINTS_PER_NODE, _REACH = 0.8, 8, 1.2


class Overlay(NamedTuple):
    """Both matrices are (points of the grid, nodes). Far outside the mesh their rows are zero."""

    grid: Grid
    reading: scipy.sparse.csr_array
    """Takes nodal values to their means around each point."""
    writing: scipy.sparse.csr_array
    """Its transpose interpolates from the grid."""


def overlay(field: Part) -> Overlay:
    """Return a grid that is a little finer than the usual cell of a scalar field."""
    points = _points(field)
    gaps, step = _spacings(points)
    axes = tuple(np.linspace(0, span, 1 + max(1, round(span / step))) for span in points.max(0))
    places = points_of(axes)
    # Each node shares its mass among the points nearby, so that derivatives by it follow that mass.
    radii = _REACH * np.maximum(gaps, step)
    near = scipy.spatial.KDTree(places).query_ball_point(points, radii)
    rows, nodes = np.concatenate(near), np.repeat(np.arange(len(points)), list(map(len, near)))
    hats = 1 - np.linalg.norm(places[rows] - points[nodes], axis=1) / radii[nodes]
    masses = hats * (lumped(field) / np.bincount(nodes, hats))[nodes]
    sums = np.bincount(rows, masses)
    # Points beyond the boundary get little mass, and fade out.
    entries = masses / np.maximum(sums, np.median(sums[sums > 0]) / 2)[rows], (rows, nodes)
    reading = scipy.sparse.csr_array(entries, shape=(len(places), len(points)))
    knots = tuple(np.pad(axis, 1, mode="edge") for axis in axes)
    writing = scipy.interpolate.NdBSpline.design_matrix(points.copy("C"), knots, 1).T.tocsr()
    writing.resize(reading.shape)
    return Overlay(Grid(axes, np.arange(len(places))), reading, writing)


def _points(field: Part) -> np.ndarray:
    """Return the nodes in units of their extent, rounded so that no unit changes the grid."""
    assert field.points is not None
    span = np.ptp(field.points, axis=0)
    return ((field.points - field.points.min(axis=0)) / span.max())[
        :, span > 1e-9 * span.max()
    ].round(9)


def _spacings(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return how far the nodes lie apart around each, and the step of the grid."""
    distinct, dimension = np.unique(points, axis=0), points.shape[1]
    count = min(2 * dimension, len(distinct) - 1)
    gaps = scipy.spatial.KDTree(distinct).query(points, range(2, count + 2))[0].mean(axis=1)
    finest = (points.max(axis=0).prod() / (_MOST_POINTS_PER_NODE * len(points))) ** (1 / dimension)
    return gaps, float(max(_FINER * np.median(gaps), finest))
