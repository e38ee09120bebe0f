"""The errors of observations, as a map that turns them into white noise."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.covariance import Scatter
from dinokit.data.space import Space
from dinokit.data.support.errors import InputError


class Noise:
    """The Gaussian errors of `size` observations.

    `given` is one standard deviation, one for each observation, or a covariance matrix. The mask
    `missing` marks observations that were not made, and whatever is given for them is ignored.

        >>> noise = Noise([0.5, 2.0, 1.0], 3, missing=[False, False, True])
        >>> noise.whiten(np.array([1.0, 1.0, np.nan]))
        array([2. , 0.5])
    """

    def __init__(self, given: ArrayLike, size: int, *, missing: ArrayLike | None = None) -> None:
        self.observed = np.full(size, True) if missing is None else ~np.asarray(missing, bool)
        """A mask of the observations that were made."""
        self.mean = np.zeros(size)
        """The expected error of each observation."""
        array = _numbers(given)
        is_matrix = size > 1 and array.shape == (size, size)
        if not is_matrix and (array.squeeze().ndim > 1 or array.size not in (1, size)):
            raise InputError(
                f"There are {' x '.join(map(str, array.shape))} noise values for {size} "
                "observations. Give one standard deviation, with a decimal point, or one for each "
                "sensor, or a covariance matrix."
            )
        own = _positive(array.diagonal() if is_matrix else array.ravel(), self.observed)
        self._std = np.sqrt(own) if is_matrix else own
        self._correlation = None
        if is_matrix:
            kept = array[np.ix_(self.observed, self.observed)]
            self._correlation = kept / np.outer(self._std, self._std)
            _require_definite(self._correlation)
        self._factor = np.empty((len(self._std), 0))

    @property
    def deviations(self) -> np.ndarray:
        """The standard deviation of each observation, and NaN where it is missing."""
        whole = np.full(len(self.observed), np.nan)
        whole[self.observed] = np.sqrt(self._std**2 + np.square(self._factor).sum(axis=1))
        return whole

    def without(self, missing: np.ndarray) -> Noise:
        """Return the same noise for fewer observations: `missing` marks those to leave out."""
        if missing.shape != self.observed.shape or (~missing & ~self.observed).any():
            raise InputError(
                f"The noise is given for {self.observed.sum()} of {len(self.observed)} "
                f"observations, and there are {np.sum(~missing)} of {len(missing)}."
            )
        kept, fewer = ~missing[self.observed], self._copy()
        fewer.observed, fewer._std, fewer._factor = ~missing, self._std[kept], self._factor[kept]
        if self._correlation is not None:
            fewer._correlation = self._correlation[np.ix_(kept, kept)]
        return fewer

    def _copy(self) -> Self:
        other = copy.copy(self)
        vars(other).pop("_root", None)
        vars(other).pop("_shrinkage", None)
        return other

    def plus(self, other: Scatter) -> Self:
        """Return the noise with another, independent error added, such as an operator's own."""
        total = self._copy()
        total.mean = self.mean + other.mean
        total._factor = np.hstack([self._factor, other.factor[self.observed]])
        total._std = np.sqrt(self._std**2 + other.unexplained[self.observed])
        if self._correlation is not None:
            shares = self._std / total._std
            total._correlation = self._correlation * np.outer(shares, shares)
            np.fill_diagonal(total._correlation, 1.0)
        return total

    def whiten(self, block: np.ndarray) -> np.ndarray:
        """Return W @ block, for a vector (size,) or columns (size, k), such as a Jacobian.

        W has a row for each observation that was made, and W C W^T = I for their covariance C.
        It is linear: `mean` is not taken off.
        """
        return self._shrink(self._standardize(block[self.observed]))

    def whiten_transposed(self, block: np.ndarray) -> np.ndarray:
        """Return W^T @ block."""
        whole = np.zeros((len(self.observed), *block.shape[1:]))
        whole[self.observed] = (self._solve(self._shrink(block), "T").T / self._std).T
        return whole

    def _standardize(self, block: np.ndarray) -> np.ndarray:
        return self._solve((block.T / self._std).T, "N")

    def _solve(self, block: np.ndarray, form: Any) -> np.ndarray:
        if self._correlation is None:
            return block
        return scipy.linalg.solve_triangular(self._root, block, trans=form, lower=True)

    @cached_property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(self._correlation)  # type: ignore[arg-type]

    @cached_property
    def _shrinkage(self) -> Callable[[np.ndarray], np.ndarray]:
        """Apply (I + F F^T)^(-1/2), for the standardized factor F."""
        vectors, singular, _ = np.linalg.svd(self._standardize(self._factor), full_matrices=False)
        scaled = vectors * (1 - 1 / np.hypot(1, singular))
        return lambda block: block - scaled @ (vectors.T @ block)

    def _shrink(self, block: np.ndarray) -> np.ndarray:
        return self._shrinkage(block) if self._factor.size else block


def noise_for(given: Any, values: np.ndarray, space: Space | None = None) -> Noise:
    """Return the noise of observed `values`, which are NaN where they are missing.

    `given` is a `Noise`, or what that or `spelt_noise` takes.
    """
    if given is None:
        raise InputError(
            "The observations need a noise. Give its standard deviation, as in --noise 0.01, or a "
            "column sigma in their file."
        )
    if isinstance(given, Noise):
        return given.without(np.isnan(values))
    return Noise(spelt_noise(given, values, space), len(values), missing=np.isnan(values))


def spelt_noise(noise: Any, values: np.ndarray, space: Space | None) -> Any:
    """Read a text such as "0.01", "0.01,0.02", "2%" or "pressure=100,flux=2%"."""
    if isinstance(noise, str) and "=" in noise:
        noise = dict(re.findall(r"(\w+)\s*=\s*([^=]*?)(?=[,;\s]+\w+\s*=|$)", noise))
    if isinstance(noise, Mapping) and space is not None:
        parts = space.split(values)
        unobserved = {name: np.nan for name, own in parts.items() if np.isnan(own).all()}
        given = {n: spelt_noise(own, parts[space[n].name], None) for n, own in noise.items()}
        return space.join(unobserved | given)
    if not isinstance(noise, str):
        return noise
    try:
        if noise.rstrip().endswith("%"):
            return float(noise.rstrip()[:-1]) / 100 * np.abs(values)
        return [float(word) for word in re.split(r"[,;\s]+", noise.strip("[] "))]
    except ValueError:
        raise InputError(
            f"The noise {noise} is neither a number nor a file. Give the standard deviation in "
            "the observations' units, such as 0.01, or a share of each value, such as 2%."
        ) from None


def _numbers(given: ArrayLike) -> np.ndarray:
    try:
        return np.atleast_1d(np.ma.filled(np.ma.asarray(given).astype(np.float64), np.nan))
    except TypeError, ValueError:
        raise InputError(f"The noise values must be numbers, not {given!r:.60}.") from None


def _positive(values: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the values of the observations that were made."""
    each = np.broadcast_to(values, observed.shape)
    if (bad := observed & ~(np.isfinite(each) & (each > 0))).any():
        place = int(np.argmax(bad))
        which = f" of sensor {place + 1} of {len(each)}" if len(values) > 1 else ""
        spelt = "NaN" if np.isnan(each[place]) else f"{each[place]:g}"
        raise InputError(f"The noise{which} is {spelt}. It must be positive and finite.")
    return each[observed]


def _require_definite(correlation: np.ndarray) -> None:
    is_symmetric = np.abs(correlation - correlation.T).max() < 1e-6
    if not (is_symmetric and np.linalg.eigvalsh(correlation)[0] > 1e-13):
        raise InputError(
            "The noise's covariance must be symmetric and positive definite. If it comes from few "
            "samples, add each sensor's own variance to its diagonal."
        )
