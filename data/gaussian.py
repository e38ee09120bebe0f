"""Gaussian priors that are stored as data: independent, dense, an expansion, or sparse."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.covariance import fit_scatter, with_finer_directions
from dinokit.data.prior import GaussianPrior, entrywise, finite_numbers
from dinokit.data.selected_inverse import covariance_diagonal
from dinokit.data.support.errors import InputError


class IndependentPrior(GaussianPrior):
    """Independent normal entries with a `mean` and a standard deviation `std`.

    Each is one number, or one for each entry. With single numbers the prior fits a part of any
    size, unless `size` says how many entries it has.

        >>> IndependentPrior(mean=4.0, std=2.0, size=3).variance()
        array([4., 4., 4.])
    """

    stored = ("mean", "std")

    def __init__(
        self, mean: ArrayLike = 0.0, std: ArrayLike = 1.0, *, size: int | None = None
    ) -> None:
        self.mean, self.std = entrywise(size, mean=mean, std=std)
        if (self.std < 0).any():
            raise InputError(f"The prior's std is {self.std.min():g}. It cannot be negative.")
        self.deviations = self.std

    @property
    def size(self) -> int:
        return len(self.mean)

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.std

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.std

    def variance(self) -> np.ndarray:
        return self.std**2

    def broadcast(self, dimension: int) -> IndependentPrior:
        return IndependentPrior(self.mean, self.std, size=dimension)


class DensePrior(GaussianPrior):
    """N(mean, root root^T), for a `mean` (n,) and a `root` (n, k) of any rank.

    With `std` (n,), each entry also varies alone by that standard deviation.

        >>> DensePrior.from_covariance([0, 0], [[4, 1], [1, 9]]).variance().round(12)
        array([4., 9.])
    """

    stored: tuple[str, ...] = ("mean", "root", "std")

    def __init__(self, mean: ArrayLike, root: ArrayLike, std: ArrayLike | None = None) -> None:
        self.mean = finite_numbers(mean, "mean")
        # In the order of a stored copy, so that both round alike.
        self.root = np.asarray(finite_numbers(root, "root"), order="C")
        if self.root.ndim != 2 or self.mean.shape != self.root.shape[:1]:
            raise InputError(
                f"A prior's mean has the shape (dM,) and its root (dM, k), not {self.mean.shape} "
                f"and {self.root.shape}."
            )
        self.std = None if std is None else entrywise(len(self.mean), std=std)[0]

    @staticmethod
    def from_covariance(mean: ArrayLike, covariance: ArrayLike) -> DensePrior:
        """Return N(mean, covariance), for a symmetric matrix with no negative eigenvalue."""
        matrix = np.atleast_2d(finite_numbers(covariance, "covariance"))
        if matrix.shape != (len(matrix),) * 2 or (matrix.diagonal() < 0).any():
            raise InputError("A prior's covariance must be square, with no negative variance.")
        std = np.sqrt(matrix.diagonal())
        std[std == 0] = 1.0
        correlation = matrix / np.outer(std, std)  # Its eigenvalues do not depend on the units.
        values, vectors = np.linalg.eigh(correlation)
        if np.abs(correlation - correlation.T).max() > 1e-6 or values[0] < -1e-6 * values[-1]:
            raise InputError("A prior's covariance must be symmetric, with no negative eigenvalue.")
        kept = values > 1e-14 * values[-1]
        root = std[:, None] * vectors[:, kept] * np.sqrt(values[kept])
        return DensePrior(entrywise(len(matrix), mean=mean)[0], root[:, ::-1])

    @staticmethod
    def from_samples(parameters: ArrayLike) -> DensePrior:
        """Return the Gaussian with the mean and the covariance of the rows (samples, n).

        Fewer than five rows for each entry cannot show a whole covariance. It is then shrunk by
        cross-validation, and the variance that the rows leave unexplained is kept, on finer scales.
        """
        rows = finite_numbers(parameters, "samples")
        if rows.ndim != 2 or len(rows) < 2:
            raise InputError(f"A prior needs two or more rows of samples, not {rows.shape}.")
        if len(rows) < 5 * rows.shape[1]:
            if (found := fit_scatter(rows)).factor.shape[1] == rows.shape[1]:
                return DensePrior(found.mean, found.factor)
            mean, root, unexplained = with_finer_directions(found, rows)
            return DensePrior(mean, root, np.sqrt(unexplained))
        root = (rows - (mean := rows.mean(axis=0))) / np.sqrt(len(rows) - 1)
        return DensePrior(mean, np.transpose(np.linalg.qr(root, mode="r")))

    @property
    def size(self) -> int:
        return self.root.shape[1] + (0 if self.std is None else len(self.std))

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        if self.std is None:
            return rows @ self.root.T
        shared, alone = np.split(rows, [self.root.shape[1]], axis=-1)
        return shared @ self.root.T + alone * self.std

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        shared = rows @ self.root
        return shared if self.std is None else np.concatenate([shared, rows * self.std], axis=-1)

    def variance(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self.root, self.root) + (
            0 if self.std is None else self.std**2
        )

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        # BLAS rounds differently with the place of an array in memory, and so from rank to rank.
        m = self.mean + np.einsum("ij,j", self.root, rng.standard_normal(self.root.shape[1]))
        return m if self.std is None else m + self.std * rng.standard_normal(len(m))


class ExpansionPrior(DensePrior):
    """A truncated expansion: m = mean + sum_k std_k w_k modes_k, for standard normal w_k.

    `modes` (k, n) has one in each row, `std` is one number or one for each mode, and `mean` one
    number or one for each entry.

        >>> x = np.linspace(0, 1, 50)
        >>> ExpansionPrior([np.cos(np.pi * k * x) for k in (1, 2, 3)], std=[1, 0.25, 0.1]).size
        3
    """

    stored_as = DensePrior

    def __init__(self, modes: ArrayLike, std: ArrayLike = 1.0, *, mean: ArrayLike = 0.0) -> None:
        rows = finite_numbers(modes, "modes")
        if rows.ndim != 2:
            raise InputError(
                f"The prior's modes have the shape {rows.shape}. Give one in each row."
            )
        (sizes,), (centre,) = entrywise(len(rows), std=std), entrywise(rows.shape[1], mean=mean)
        super().__init__(centre, rows.T * sizes)


class SparsePrior(GaussianPrior):
    """N(mean, K^-1 W K^-1), for sparse positive definite K (`stiffness`) and W (`weight`).

    A bi-Laplacian prior has the mass matrix as W. With K = W, K is any sparse precision matrix.

        >>> precision = scipy.sparse.diags_array([4.0, 25.0], format="csr")
        >>> SparsePrior([0, 0], precision, precision).variance()
        array([0.25, 0.04])
    """

    stored = ("mean", "stiffness", "weight")

    def __init__(
        self, mean: ArrayLike, stiffness: scipy.sparse.csr_array, weight: scipy.sparse.csr_array
    ) -> None:
        self.mean, self.stiffness, self.weight = finite_numbers(mean, "mean"), stiffness, weight
        if {tuple(stiffness.shape), tuple(weight.shape)} != {self.mean.shape * 2}:
            raise InputError(
                f"The prior's matrices must be square, like its mean {self.mean.shape}."
            )

    @property
    def size(self) -> int:
        return len(self.mean)

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return self._solve(self._weight_root @ rows.T).T

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return (self._weight_root.T @ self._solve(rows.T)).T

    def apply_covariance(self, block: np.ndarray) -> np.ndarray:
        return self._solve(self.weight @ self._solve(block))

    def gram_factors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (solved := self._solve(rows.T)).T, (self.weight @ solved).T

    def variance(self) -> np.ndarray:
        return self._variance.copy()

    @cached_property
    def _variance(self) -> np.ndarray:
        return covariance_diagonal(self.stiffness, self.weight)

    def _solve(self, block: np.ndarray) -> np.ndarray:
        return self._factor.solve(np.asarray(block, dtype=np.float64))

    @cached_property
    def _factor(self) -> Any:
        return _factor_definite(self.stiffness)

    @cached_property
    def _weight_root(self) -> scipy.sparse.csr_array:
        return sparse_root(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the factorization behind when a dataset goes to a worker process."""
        return {key: value for key, value in vars(self).items() if key != "_factor"}


def sparse_root(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Return R with R R^T = matrix. Without pivoting, its LU factors are L and D L^T."""
    factor = _factor_definite(matrix)
    root = factor.L @ scipy.sparse.diags_array(np.sqrt(factor.U.diagonal()))
    return scipy.sparse.csr_array(root)[factor.perm_r]


def _factor_definite(matrix: scipy.sparse.csr_array) -> Any:
    options = {"SymmetricMode": True}
    return scipy.sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, options=options)
