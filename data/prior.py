"""A prior is a map from white noise to the parameter: affine, and then perhaps pointwise."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data.support.errors import InputError

_LARGEST_EXACT, _DRAWS = 10_000, 200
_NODES = np.linspace(-8, 8, 321)


class Prior(ABC):
    """The distribution of m = transform(g), for the Gaussian g = `latent`.mean + S w.

    w is white noise: independent standard normal numbers. `transform` acts on each entry alone.
    Methods take one vector, or one in each row.

        >>> from dinokit.data import UniformPrior
        >>> prior = UniformPrior([0, 10], [1, 20])
        >>> prior.from_white(np.zeros(prior.size))
        array([ 0.5, 15. ])
    """

    @property
    @abstractmethod
    def latent(self) -> GaussianPrior:
        """The distribution of g."""

    @abstractmethod
    def transform(self, g: np.ndarray) -> np.ndarray:
        """Return m."""

    @abstractmethod
    def slope(self, g: np.ndarray) -> np.ndarray:
        """Return the derivative of each entry of m by that of g."""

    is_gaussian = False
    """Whether `transform` changes nothing."""
    is_smooth = True
    """Whether `transform` has no jumps."""

    @property
    def size(self) -> int:
        """The length of w."""
        return self.latent.size

    @property
    def dimension(self) -> int:
        """The length of m."""
        return len(self.latent.mean)

    @cached_property
    def centre(self) -> np.ndarray:
        """The m of w = 0."""
        return self.transform(self.latent.mean)

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean of m."""
        return self.moments(self.latent.mean, self.latent.variance())[0]

    def variance(self) -> np.ndarray:
        """Return the exact variance of each entry of m."""
        return self.moments(self.latent.mean, self.latent.variance())[1]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the greatest value of each entry, which may be infinite."""
        lower, upper = (self.transform(np.full(self.dimension, end)) for end in (-np.inf, np.inf))
        return lower, upper

    @cached_property
    def bounded(self) -> np.ndarray:
        """A mask of the entries with bounds or levels. The others are Gaussian or log-normal."""
        return np.isfinite(self.bounds()[1])

    def from_white(self, w: np.ndarray) -> np.ndarray:
        """Return the m of the white noise w."""
        return self.transform(self.latent.mean + self.latent.apply_root(w))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one parameter, (dimension,), with no randomness other than `rng`."""
        return self.transform(self.latent.sample(rng))

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of m, for a Gaussian g with these."""
        weights = np.exp(-(_NODES**2) / 2)
        centre, deviation = self.transform(mean), np.sqrt(variance)
        first, second = np.zeros_like(centre), np.zeros_like(centre)
        for node, weight in zip(_NODES, weights / weights.sum(), strict=True):
            change = self.transform(mean + node * deviation) - centre
            first, second = first + weight * change, second + weight * change**2
        return centre + first, (second - first**2).clip(min=0)

    @property
    def logarithmic(self) -> np.ndarray | None:
        """A mask of the entries that bases and operators take the logarithm of, if any."""
        return None

    @cached_property
    def gaussian(self) -> GaussianPrior:
        """The Gaussian that stands for m, after those logarithms, in bases and in errors.

        It has each entry's own mean and variance, and the correlations of g.
        """
        latent = self.latent
        mean, variance = self.moments(latent.mean, latent.deviations**2)
        ratios = np.sqrt(variance) / np.where(latent.deviations > 0, latent.deviations, 1.0)
        return _Stretched(mean, ratios, latent)

    def smoothed(self) -> Prior:
        """Return a prior with the same g whose `transform` has no jumps, for a search to follow."""
        return self

    def broadcast(self, dimension: int) -> Prior:
        """Return the prior for so many entries. One that was given by single numbers fits any."""
        if dimension != self.dimension:
            raise InputError(
                f"The prior has {self.dimension} entries, where {dimension} are needed. Build it "
                "on the same space or mesh."
            )
        return self


class GaussianPrior(Prior):
    """The distribution of m = mean + S w. Its covariance is C = S S^T.

    A new one defines `mean`, `size`, `apply_root`, `apply_root_transposed` and `variance`.

        >>> from dinokit.data import IndependentPrior
        >>> IndependentPrior(std=[2, 3]).apply_covariance(np.eye(2))
        array([[4., 0.],
               [0., 9.]])
    """

    is_gaussian = True

    @abstractmethod
    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        """Return S w."""

    @abstractmethod
    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        """Return S^T times a vector of the parameter's length."""

    @abstractmethod
    def variance(self) -> np.ndarray:
        """Return the exact variance of each entry of m."""

    def apply_covariance(self, block: np.ndarray) -> np.ndarray:
        """Return C @ block, for a block (dimension, k)."""
        return self.apply_root(self.apply_root_transposed(block.T)).T

    def gram_factors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return A and B, each with a row for each of `rows`, such that A B^T = rows C rows^T."""
        return (whitened := self.apply_root_transposed(rows)), whitened

    @cached_property
    def deviations(self) -> np.ndarray:
        """The standard deviation of each entry: exact where that is quick, else from 200 draws."""
        if self.size <= _LARGEST_EXACT:
            return np.sqrt(self.variance())
        rng = np.random.default_rng(0)
        blocks = (rng.standard_normal((10, self.size)) for _ in range(_DRAWS // 10))
        return np.sqrt(sum(np.square(self.apply_root(w)).sum(axis=0) for w in blocks) / _DRAWS)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.mean + self.apply_root(rng.standard_normal(self.size))

    @property
    def latent(self) -> GaussianPrior:
        return self

    @property
    def gaussian(self) -> GaussianPrior:
        return self

    def transform(self, g: np.ndarray) -> np.ndarray:
        return g

    def slope(self, g: np.ndarray) -> np.ndarray:
        return np.ones_like(g)

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return mean, variance


@dataclass(eq=False)
class _Stretched(GaussianPrior):
    """Another Gaussian's departures from its mean, each times its own factor."""

    centre_of_mass: np.ndarray
    factors: np.ndarray
    base: GaussianPrior

    def __post_init__(self) -> None:
        self.mean, self.deviations = self.centre_of_mass, self.factors * self.base.deviations

    @property
    def size(self) -> int:
        return self.base.size

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return self.factors * self.base.apply_root(rows)

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return self.base.apply_root_transposed(self.factors * rows)

    def variance(self) -> np.ndarray:
        return self.factors**2 * self.base.variance()


def finite_numbers(values: ArrayLike, what: str) -> np.ndarray:
    """Return a prior's argument as a float64 array, or raise if it is not finite numbers."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise InputError(f"The prior's {what} must be numbers, not {values!r:.60}.") from None
    if not np.isfinite(array).all():
        raise InputError(f"The prior's {what} holds NaN or infinity.")
    return array


def entrywise(dimension: int | None, **arguments: Any) -> list[np.ndarray]:
    """Return equally long vectors, from arguments that are one number or one for each entry."""
    arrays = [np.atleast_1d(finite_numbers(value, name)) for name, value in arguments.items()]
    length = max(array.size for array in arrays) if dimension is None else dimension
    for name, array in zip(arguments, arrays, strict=True):
        if array.shape not in ((1,), (length,)) or length < 1:
            raise InputError(
                f"The prior's {name} has the shape {array.shape}. Give one number, or {length}."
            )
    return [np.resize(array, length) for array in arrays]
