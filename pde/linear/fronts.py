"""The symbolic half of the multifrontal method: everything that depends on the pattern alone."""

import os
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sksparse.cholmod import CholeskyFactor, symbfact

from dinokit.data import InputError
from dinokit.pde.linear.interface import numbered
from dinokit.pde.linear.simd import padded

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

    first: np.ndarray
    border: np.ndarray
    border_at: np.ndarray
    in_parent: np.ndarray
    """For each entry of `border`, its position in the parent's front."""
    parent: np.ndarray
    stride: np.ndarray
    work_at: np.ndarray
    panel_at: np.ndarray
    entry_at: np.ndarray
    """Front `s` receives the matrix entries `entry_at[s]:entry_at[s + 1]` of `Analysis.upper`."""
    entry_place: np.ndarray
    """Where each of those entries goes in its front."""


class Analysis(NamedTuple):
    """A plan for factoring every matrix with one pattern."""

    order: np.ndarray
    """The row of the given matrix that each unknown stands for."""
    fronts: Fronts
    upper: np.ndarray
    """Positions in the matrix's `data` of the reordered upper triangle."""
    mirror: np.ndarray
    """For each of these, the positions of its mirror image and of its two diagonal entries."""
    workspace_size: int


def analyse(pattern: sparse.csr_array, unknowns: np.ndarray) -> Analysis:
    """Plan the factorization of `pattern[unknowns][:, unknowns]`, a symmetric pattern."""
    positions = numbered(pattern)
    ordering = CholeskyFactor(_graph(positions, unknowns), order="metis")
    _require_memory(int(ordering.colcount.sum(dtype=np.int64)))
    order = unknowns[ordering.perm]
    _, _, column_parent, _, factor = symbfact(_graph(positions, order), return_factor=True)
    factor = sparse.csr_array(factor)
    factor.sort_indices()
    size = len(order)

    first = _cut_into_fronts(column_parent, np.diff(factor.indptr))
    last, pivots = first[1:] - 1, np.diff(first)
    front_of = np.repeat(np.arange(len(last)), pivots)
    factor = factor[last]  # A front's border is the pattern of its last row, less the diagonal.
    border = np.delete(factor.indices, factor.indptr[:-1]).astype(np.intp)
    border_at = factor.indptr - np.arange(len(first))
    border_sizes = np.diff(border_at)
    parent = np.where(column_parent[last] < 0, -1, front_of[column_parent[last]])
    stride = padded(pivots + border_sizes)
    keys = np.repeat(np.arange(len(last)), border_sizes) * size + border

    def position(front: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        on_border = np.searchsorted(keys, front * size + unknown) - border_at[front] + pivots[front]
        return np.where(unknown <= last[front], unknown - first[front], on_border)

    reordered = positions[order][:, order]
    upper, lower = (sparse.triu(matrix, format="csr") for matrix in (reordered, reordered.T))
    rows = np.repeat(np.arange(size), np.diff(upper.indptr))
    owner = front_of[rows]
    sizes = (pivots + border_sizes) * stride
    work_at = _workspace_offsets(parent, sizes)
    fronts = Fronts(
        first=first,
        border=border.astype(np.uint32),
        border_at=border_at,
        in_parent=position(np.repeat(parent, border_sizes), border).astype(np.uint32),
        parent=parent,
        stride=stride,
        work_at=work_at,
        panel_at=np.concatenate([[0], np.cumsum(pivots * stride)]),
        entry_at=upper.indptr[first].astype(np.intp),
        entry_place=((rows - first[owner]) * stride[owner] + position(owner, upper.indices)),
    )
    diagonal = upper.data[upper.indptr[:-1]]
    mirror = np.stack([lower.data, diagonal[rows], diagonal[upper.indices]], axis=1)
    upper_at, mirror_at = (at.astype(np.uint32) - 1 for at in (upper.data, mirror))
    return Analysis(order, fronts, upper_at, mirror_at, int((work_at + sizes).max()))


def _require_memory(entries: int) -> None:
    needed, present = 32 * entries, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present or entries >= 2**31:
        raise InputError(
            f"Factoring this problem takes about {needed / 1e9:.0f} GB, and the machine has "
            f"{present / 1e9:.0f} GB. Choose an iterative solver, for example with "
            "--set petsc='-ksp_type gmres -pc_type gamg'."
        )


def _graph(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csc_array:
    return sparse.csc_array(matrix[rows][:, rows], dtype=np.float64)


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
