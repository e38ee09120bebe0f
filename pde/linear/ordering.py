"""An order of elimination that keeps the factors sparse, and meets no zero on the diagonal."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sksparse.cholmod import metis, symbfact

_GLOBAL_DEGREE = 6  # An unknown with so many times the usual neighbours belongs to no one place.
_LEFT_AFTER_GLOBALS = 12


class Tree(NamedTuple):
    """The elimination tree, children before parents."""

    order: np.ndarray
    """The unknown that each step eliminates."""
    parent: np.ndarray
    counts: np.ndarray
    """The number of entries in each column of L."""


def elimination_tree(
    pattern: sparse.csr_array, unknowns: np.ndarray, constraints: np.ndarray
) -> Tree:
    """Order `unknowns` by nested dissection. `constraints` marks those with a zero diagonal."""
    ones = np.ones(pattern.nnz, dtype=np.float32)
    whole = sparse.csr_array((ones, pattern.indices, pattern.indptr), pattern.shape)
    whole = (whole + whole.T + sparse.eye_array(whole.shape[0], dtype=np.float32)).sign()
    graph = whole[unknowns][:, unknowns]
    order = metis(graph.T)
    if constraints.any():
        order = _delay_constraints(order, graph, whole[unknowns], constraints)
    counts, _, parent, post = symbfact(graph[order][:, order].T)[:4]
    new_place = np.append(np.argsort(post), -1)
    return Tree(order[post], new_place[parent[post]], counts[post].astype(np.int64))


def _delay_constraints(
    order: np.ndarray, graph: sparse.csr_array, reach: sparse.csr_array, constraints: np.ndarray
) -> np.ndarray:
    """Move each constraint behind enough of its neighbours for its pivot to be nonzero.

    A continuous pressure waits for the velocities whose support lies within its own, which are
    those that make the element stable. A constraint of one cell waits for all of the cell. One on
    the whole domain, such as a zero mean, comes just before the end: without it, the rest of the
    matrix may be singular. `reach` is `graph` with the columns of the fixed unknowns too.
    """
    place, degree = np.argsort(order).astype(np.float64), np.diff(reach.indptr)
    is_global = constraints & (degree >= _GLOBAL_DEGREE * np.median(degree))
    local, free = np.flatnonzero(constraints & ~is_global), np.flatnonzero(~constraints)
    shared = (reach[local] @ reach[free].T).multiply(graph[local][:, free]).tocoo()
    waiting, awaited = local[shared.row], free[shared.col]
    within = shared.data == degree[awaited]
    spans_cells = np.zeros(len(order), dtype=bool)
    spans_cells[waiting[within & (degree[awaited] < degree[waiting])]] = True
    needed = within | ~spans_cells[waiting]
    np.maximum.at(place, waiting[needed], place[awaited[needed]] + 0.5)
    for unknown in np.flatnonzero(is_global):
        neighbours = graph[[unknown]].indices
        places = np.sort(place[neighbours[~is_global[neighbours]]])
        if len(places):
            place[unknown] = places[-1 - min(_LEFT_AFTER_GLOBALS, len(places) // 4)] + 0.25
    return np.argsort(place, kind="stable")
