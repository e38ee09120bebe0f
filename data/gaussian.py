"""Gaussian priors as linear maps of white noise, built from what a model file holds."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.selected_inverse import covariance_diagonal
from dinokit.data.support.errors import InputError


class GaussianPrior(ABC):
    """The distribution of m = mean + S w for standard normal w. Its covariance is S S^T."""

    mean: np.ndarray
    size: int
    """The length of w."""

    @abstractmethod
    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        """Return S w for a vector (size,) or for each row of (k, size)."""

    @abstractmethod
    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        """Return S^T g for a vector (dM,) or for each row of (k, dM)."""

    @property
    @abstractmethod
    def variance(self) -> np.ndarray:
        """The exact variance of each entry of m."""

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one parameter, (dM,)."""
        return self.mean + self.apply_root(rng.standard_normal(self.size))


class SparsePrior(GaussianPrior):
    """N(mean, K^-1 W K^-1) for sparse symmetric positive definite K and W."""

    def __init__(
        self, mean: np.ndarray, stiffness: scipy.sparse.csr_array, weight: scipy.sparse.csr_array
    ):
        self.mean, self.size = np.asarray(mean, dtype=np.float64), len(mean)
        self._stiffness, self._weight = stiffness, weight

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return self._solver.solve(self._weight_root @ rows.T).T

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return (self._weight_root.T @ self._solver.solve(rows.T)).T

    @cached_property
    def variance(self) -> np.ndarray:
        return covariance_diagonal(self._stiffness, self._weight)

    @cached_property
    def _solver(self) -> Any:
        return factor_definite(self._stiffness)

    @cached_property
    def _weight_root(self) -> scipy.sparse.csr_array:
        """R with R R^T = W. Without pivoting, the LU factors of W are L and D L^T."""
        factor = factor_definite(self._weight)
        root = factor.L @ scipy.sparse.diags_array(np.sqrt(factor.U.diagonal()))
        return scipy.sparse.csr_array(root)[factor.perm_r]


class DensePrior(GaussianPrior):
    """N(mean, root root^T), for a root (dM, size) of any rank."""

    def __init__(self, mean: ArrayLike, root: ArrayLike) -> None:
        self.mean, self._root = np.asarray(mean, np.float64), np.asarray(root, np.float64)
        if self._root.ndim != 2 or self.mean.shape != self._root.shape[:1]:
            raise InputError(
                f"A prior's mean has the shape (dM,) and its root (dM, k), not {self.mean.shape} "
                f"and {self._root.shape}."
            )
        if not (np.isfinite(self.mean).all() and np.isfinite(self._root).all()):
            raise InputError("The prior's mean or root holds NaN or infinity.")
        self.size = self._root.shape[1]

    @classmethod
    def from_samples(cls, parameters: ArrayLike) -> DensePrior:
        """Return the Gaussian with the mean and the covariance of the rows (samples, dM)."""
        rows = np.asarray(parameters, np.float64)
        if rows.ndim != 2 or len(rows) < 2:
            raise InputError(f"A prior needs two or more rows of samples, not {rows.shape}.")
        mean = rows.mean(axis=0)
        root = (rows - mean) / np.sqrt(len(rows) - 1)
        return cls(mean, (np.linalg.qr(root, mode="r") if len(rows) > len(mean) else root).T)

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self._root.T

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self._root

    @cached_property
    def variance(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self._root, self._root)


def factor_definite(matrix: scipy.sparse.csr_array) -> Any:
    """Return the LU factors of a symmetric positive definite matrix, without pivoting."""
    options = {"SymmetricMode": True}
    return scipy.sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, options=options)
