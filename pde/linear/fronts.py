"""The symbolic half of the multifrontal method: everything that depends on the pattern alone."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dinokit.pde.linear.interface import numbered
from dinokit.pde.linear.ordering import Tree
from dinokit.pde.linear.simd import entry_point, padded

# Merging a child into its parent stores some zeros and saves passing on a Schur complement.
_ZEROS_ALLOWED = 64
_SHARE_OF_ZEROS_ALLOWED = 0.02


class Fronts(NamedTuple):
    """The elimination tree cut into dense fronts, children before parents.

    Unknowns are numbered in elimination order. Front `s` eliminates `first[s]:first[s + 1]` and
    passes a Schur complement for the unknowns `border[border_at[s]:border_at[s + 1]]` on to its
    parent. A front is the upper triangle of a square array at `work_at[s]` of the workspace,
    with rows `stride[s]` apart. Its eliminated rows stay, as a panel that starts at `panel_at[s]`.
    """

    order: np.ndarray
    """The caller's number for each unknown."""
    first: np.ndarray
    border: np.ndarray
    border_at: np.ndarray
    in_parent: np.ndarray
    """For each entry of `border`, its position in the parent's front."""
    parent: np.ndarray
    stride: np.ndarray
    work_at: np.ndarray
    panel_at: np.ndarray
    rows_at: np.ndarray
    """Where a front's rows start in the workspace of a solve with a vector."""
    slots: np.ndarray
    """From `first[s] + border_at[s]` on, where each of a front's rows lies in the workspace of a
    solve with a block. That holds the pivots' rows of one front, behind those of its ancestors."""


class Entries(NamedTuple):
    """The upper triangle of the reordered matrix, row by row. Each row starts on the diagonal."""

    indptr: np.ndarray
    columns: np.ndarray
    above: np.ndarray
    """The position of each entry in the matrix's `data`, or -1 if it has none."""
    below: np.ndarray
    """The same for its mirror image."""
    in_front: np.ndarray
    """Its column in its row's front."""


def analyse(pattern: sparse.csr_array, unknowns: np.ndarray, tree: Tree) -> tuple[Fronts, Entries]:
    """Plan the factorization of `pattern[unknowns][:, unknowns]`."""
    rows = unknowns[tree.order]
    positions = numbered(pattern)[rows][:, rows]
    diagonal = sparse.eye_array(len(rows), dtype=np.int64)
    upper = sparse.triu(positions + positions.T * 2**31 + diagonal * 2**62, format="csr")
    upper.sort_indices()
    indptr, columns = upper.indptr.astype(np.intp), upper.indices.astype(np.int32)
    above, below = (((upper.data >> shift) % 2**31 - 1).astype(np.int32) for shift in (0, 31))
    entries = Entries(indptr, columns, above, below, np.empty_like(columns))

    first = _cut_into_fronts(tree.parent, tree.counts)
    last, pivots = first[1:] - 1, np.diff(first)
    front_of = np.repeat(np.arange(len(last)), pivots)
    parent = np.append(front_of, -1)[tree.parent[last]]
    border_at = np.concatenate([[0], np.cumsum(tree.counts[last] - 1)])
    stride = padded(pivots + np.diff(border_at))
    fronts = Fronts(
        order=tree.order.astype(np.int32),
        first=first,
        border=np.empty(border_at[-1], dtype=np.int32),
        border_at=border_at,
        in_parent=np.empty(border_at[-1], dtype=np.int32),
        parent=parent,
        stride=stride,
        work_at=_workspace_offsets(parent, stride**2),
        panel_at=np.concatenate([[0], np.cumsum(pivots * stride)]),
        rows_at=_workspace_offsets(parent, stride),
        slots=np.empty(len(rows) + border_at[-1], dtype=np.int32),
    )
    by_column = numbered(upper).tocsc()
    starts = by_column.indptr.astype(np.intp)
    owners, ends = front_of[by_column.indices], border_at[:-1].copy()
    _find_borders(fronts, starts, owners, by_column.data - 1, ends, entries.in_front)
    numbers = np.arange(len(rows))
    slot_of = (_workspace_offsets(parent, pivots) - first[:-1])[front_of] + numbers
    fronts.slots[:] = slot_of[np.insert(fronts.border, border_at[front_of], numbers)]
    return fronts, entries


@entry_point
def _find_borders(
    fronts: Fronts,
    starts: np.ndarray,
    owners: np.ndarray,
    numbers: np.ndarray,
    ends: np.ndarray,
    in_front: np.ndarray,
) -> None:
    """Put each unknown on the borders between its column's entries and its own front."""
    first, border = fronts.first, fronts.border
    for unknown in range(len(starts) - 1):
        for e in range(starts[unknown], starts[unknown + 1]):
            s, places, asking = owners[e], in_front, numbers[e]
            while True:
                if unknown < first[s + 1]:
                    places[asking] = unknown - first[s]
                    break
                known = ends[s] > fronts.border_at[s] and border[ends[s] - 1] == unknown
                if not known:
                    border[ends[s]] = unknown
                    ends[s] += 1
                places[asking] = first[s + 1] - first[s] + ends[s] - 1 - fronts.border_at[s]
                if known:
                    break
                s, places, asking = fronts.parent[s], fronts.in_parent, ends[s] - 1


def _cut_into_fronts(parent: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the first unknown of each front, and the number of unknowns at the end."""
    size = len(parent)
    nested = (parent[:-1] == np.arange(1, size)) & (counts[:-1] == counts[1:] + 1)
    starts = np.flatnonzero(np.concatenate([[True], ~nested])).tolist()
    first, end, height, zeros = [], size, int(counts[starts[-1]]), 0
    for start, stop in zip(starts[-2::-1], starts[:0:-1], strict=True):
        merged_height = height + stop - start
        merged_zeros = zeros + (stop - start) * (merged_height - int(counts[start]))
        allowed = _ZEROS_ALLOWED + _SHARE_OF_ZEROS_ALLOWED * (end - start) * merged_height
        if stop <= parent[stop - 1] < end and merged_zeros <= allowed:
            height, zeros = merged_height, merged_zeros
        else:
            first.append(stop)
            end, height, zeros = stop, int(counts[start]), 0
    return np.array([0, *first[::-1], size])


def _workspace_offsets(parent: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Place each front behind its ancestors, the only others that are in use along with it."""
    offsets = np.zeros(len(parent), dtype=np.intp)
    for front in range(len(parent) - 1, -1, -1):
        if (above := parent[front]) >= 0:
            offsets[front] = offsets[above] + sizes[above]
    return offsets
