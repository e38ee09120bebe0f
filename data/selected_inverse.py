"""The diagonal of K^-1 W K^-1, without a solve for each entry."""

from itertools import pairwise

import numpy as np
import scipy

_SMALLEST_BLOCK = 32


def covariance_diagonal(
    stiffness: scipy.sparse.csr_array, weight: scipy.sparse.csr_array
) -> np.ndarray:
    """Return diag(K^-1 W K^-1) to rounding, for symmetric positive definite K and W.

    It is minus the derivative of diag((K + t W)^-1) at t = 0, which an imaginary t gives without
    cancellation. In a banded order the matrix is block tridiagonal, and the diagonal blocks of
    its inverse follow from one sweep down and one up: O(size x bandwidth^2) operations.
    """
    # With a unit diagonal, the step suits rows in any units.
    scale = scipy.sparse.diags_array(stiffness.diagonal() ** -0.5)
    stiffness, weight = scale @ stiffness @ scale, scale @ weight @ scale
    step = 1e-30 / weight.diagonal().max()
    matrix = scipy.sparse.csr_array(stiffness + 1j * step * weight)
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(matrix)
    matrix = matrix[order][:, order]
    blocks = _blocks(matrix)
    inverses = [np.linalg.inv(matrix[blocks[0], blocks[0]].toarray())]
    for above, block in pairwise(blocks):
        coupling = matrix[block, above]
        schur = matrix[block, block].toarray() - coupling @ (coupling @ inverses[-1]).T
        inverses.append(np.linalg.inv(schur))
    diagonal, inverse = np.empty(len(order)), inverses.pop()
    diagonal[order[blocks[-1]]] = inverse.diagonal().imag
    for below, block in pairwise(reversed(blocks)):
        own = inverses.pop()
        gain = matrix[below, block] @ own
        inverse = own + gain.T @ inverse @ gain
        diagonal[order[block]] = inverse.diagonal().imag
    return -diagonal / step * scale.diagonal() ** 2


def _blocks(matrix: scipy.sparse.csr_array) -> list[slice]:
    """Cut the rows into runs of which each is coupled to its two neighbours only."""
    size = matrix.shape[0]
    reach = np.maximum.accumulate(np.maximum.reduceat(matrix.indices, matrix.indptr[:-1])) + 1
    ends = [0, min(_SMALLEST_BLOCK, size)]
    while (end := ends[-1]) < size:
        ends.append(min(max(reach[end - 1], end + _SMALLEST_BLOCK), size))
    return [slice(*pair) for pair in pairwise(ends)]
