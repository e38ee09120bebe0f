"""The Gauss-Newton Hessian I + A^T A, for the derivative A of the whitened residual.

A is an array, or a `scipy.sparse.linalg.LinearOperator` where it is too large to form.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

_NEGLIGIBLE = 1e-6  # Leaving out an eigenvalue changes no variance by more than this fraction.
_NEGLIGIBLE_IF_APPLIED = 1e-3
_FIRST_WIDTH, _OVERSAMPLING = 64, 16


class Spectrum(NamedTuple):
    """A^T A = directions.T @ diag(eigenvalues) @ directions, with orthonormal rows."""

    eigenvalues: np.ndarray
    directions: np.ndarray


def solve_hessian(a: Any, gradient: np.ndarray) -> np.ndarray:
    """Return (I + A^T A)^-1 gradient."""
    if not isinstance(a, np.ndarray):
        shape = (len(gradient),) * 2
        hessian = scipy.sparse.linalg.LinearOperator(
            shape, lambda v: v + a.T @ (a @ v), dtype=float
        )
        return scipy.sparse.linalg.cg(hessian, gradient, rtol=1e-6)[0]
    if np.vdot(a, a) > 1e9:  # A product of A with itself would lose the identity to rounding.
        values, directions = _whole_spectrum(a)
        along = directions @ gradient
        outside = gradient - along @ directions
        return outside + (along / (1 + values) - directions @ outside) @ directions
    if len(a) >= len(gradient):
        return np.linalg.solve(a.T @ a + np.eye(len(gradient)), gradient)
    return gradient - np.linalg.solve(a @ a.T + np.eye(len(a)), a @ gradient) @ a


def spectrum(a: Any, rank: int | None, rng: np.random.Generator) -> Spectrum:
    """Return the eigenpairs of A^T A that matter, largest first, and at most `rank` of them."""
    if isinstance(a, np.ndarray):
        values, directions = _whole_spectrum(a)
    else:
        values, directions = _leading_spectrum(a, rank, rng)
    kept = slice(min(int(np.sum(values > _NEGLIGIBLE)), rank or len(values)))
    return Spectrum(values[kept], np.ascontiguousarray(directions[kept]))


def _whole_spectrum(a: np.ndarray) -> Spectrum:
    vectors, singular, _ = np.linalg.svd(a.T, full_matrices=False)
    return Spectrum(singular**2, vectors.T)


def _leading_spectrum(a: Any, rank: int | None, rng: np.random.Generator) -> Spectrum:
    """Widen a randomized range of A until it holds `rank` directions, or all that matter."""
    widest = min(*a.shape, rank + _OVERSAMPLING if rank else a.shape[0])
    basis, rows = np.empty((a.shape[0], 0)), np.empty((0, a.shape[1]))
    while True:
        block = a @ rng.standard_normal((a.shape[1], min(widest - len(rows), _FIRST_WIDTH)))
        block = a @ np.linalg.qr(a.T @ _orthogonal_to(basis, block)).Q
        block = _orthogonal_to(basis, block)
        basis, rows = np.hstack([basis, block]), np.vstack([rows, (a.T @ block).T])
        found = _whole_spectrum(rows)
        if len(rows) >= widest or found.eigenvalues[-_OVERSAMPLING] < _NEGLIGIBLE_IF_APPLIED:
            return found


def _orthogonal_to(basis: np.ndarray, block: np.ndarray) -> np.ndarray:
    return np.linalg.qr(np.hstack([basis, block])).Q[:, basis.shape[1] :]
