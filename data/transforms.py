"""Priors that pass a Gaussian through a function, entry by entry."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.gaussian import IndependentPrior
from dinokit.data.prior import GaussianPrior, Prior, entrywise, finite_numbers
from dinokit.data.support.errors import InputError


class TransformedPrior(Prior):
    """A prior of one Gaussian `base`. A new one defines `transform` and `slope`."""

    stored: tuple[str, ...] = ("base",)

    def __init__(self, base: GaussianPrior) -> None:
        if not isinstance(base, GaussianPrior):
            raise InputError(
                f"A {type(self).__name__} transforms a Gaussian prior, such as BiLaplacianPrior or "
                f"IndependentPrior, and not a {type(base).__name__}."
            )
        self.base = base

    @property
    def latent(self) -> GaussianPrior:
        return self.base

    def broadcast(self, dimension: int) -> Self:
        other = copy.copy(self)
        other.base = self.base.broadcast(dimension).latent
        for cached in ("centre", "mean", "gaussian", "bounded"):
            vars(other).pop(cached, None)
        return other


class LogNormalPrior(TransformedPrior):
    """m = exp(g), for the Gaussian prior `base` of g. It suits a positive quantity in its own unit.

    >>> permeability = LogNormalPrior(IndependentPrior(mean=np.log(1e-15), std=0.5))
    >>> bool(permeability.sample(np.random.default_rng(0))[0] > 0)
    True
    """

    def transform(self, g: np.ndarray) -> np.ndarray:
        return np.exp(g)

    def slope(self, g: np.ndarray) -> np.ndarray:
        return np.exp(g)

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (first := np.exp(mean + variance / 2)), first**2 * np.expm1(variance)

    @property
    def logarithmic(self) -> np.ndarray:
        return np.full(self.dimension, True)

    @property
    def gaussian(self) -> GaussianPrior:
        return self.base


class BoundedPrior(TransformedPrior):
    """m = lower + (upper - lower) Phi(g), for the Gaussian prior `base` of g.

    Phi is the standard normal distribution function, so m is uniform where g has the mean 0 and the
    variance 1. Each bound is one number, or one for each entry.

        >>> BoundedPrior(IndependentPrior(std=0.5), lower=0.1, upper=0.4).centre
        array([0.25])
    """

    stored = ("base", "lower", "upper")

    def __init__(self, base: GaussianPrior, lower: ArrayLike, upper: ArrayLike) -> None:
        super().__init__(base)
        self.lower, self.upper = entrywise(None, lower=lower, upper=upper)
        if not (self.lower < self.upper).all():
            raise InputError("A prior's lower bound must be below its upper bound, at every entry.")
        if len(self.lower) > 1:
            self.base = base.broadcast(len(self.lower)).latent

    def transform(self, g: np.ndarray) -> np.ndarray:
        return (self.lower + (self.upper - self.lower) * scipy.special.ndtr(g)).clip(max=self.upper)

    def slope(self, g: np.ndarray) -> np.ndarray:
        return (self.upper - self.lower) * _density(g)


class UniformPrior(BoundedPrior):
    """Independent entries, each uniform between `lower` and `upper`.

    Each is one number, or one for each entry. With single numbers the prior fits a part of any
    size, unless `size` says how many entries it has.

        >>> UniformPrior(0, 6, size=2).variance().round(9)
        array([3., 3.])
    """

    stored_as = BoundedPrior

    def __init__(self, lower: ArrayLike, upper: ArrayLike, *, size: int | None = None) -> None:
        super().__init__(IndependentPrior(size=size), lower, upper)


class LevelSetPrior(TransformedPrior):
    """Regions of constant `values`, between the levels `thresholds` of a Gaussian field g.

    m is `values[0]` where g is below `thresholds[0]`, `values[1]` from there to the next, and so
    on. Each step is smoothed over about `width` in g, by default a tenth of the standard deviation
    of g, so that inference can follow derivatives. `width=0` gives sharp regions.

        >>> rock = LevelSetPrior(IndependentPrior(size=2), values=[3, 12], width=0)
        >>> rock.transform(np.array([-0.1, 0.1]))
        array([ 3., 12.])
    """

    stored = ("base", "values", "thresholds", "width")

    def __init__(
        self,
        base: GaussianPrior,
        values: ArrayLike,
        thresholds: ArrayLike = 0.0,
        *,
        width: float | None = None,
    ) -> None:
        super().__init__(base)
        self.values = finite_numbers(values, "values").ravel()
        self.thresholds = finite_numbers(thresholds, "thresholds").ravel()
        if len(self.values) != len(self.thresholds) + 1 or (np.diff(self.thresholds) <= 0).any():
            raise InputError(
                f"A level-set prior with {len(self.values)} values needs rising thresholds, one "
                f"fewer than the values, and has {self.thresholds.tolist()}."
            )
        self.width = 0.1 * float(np.median(base.deviations)) if width is None else float(width)
        if not 0 <= self.width < np.inf:
            raise InputError(f"The prior's width is {width}. It must be 0 or positive.")
        self.is_smooth = self.width > 0

    def transform(self, g: np.ndarray) -> np.ndarray:
        if not self.is_smooth:
            return self.values[np.searchsorted(self.thresholds, g, side="right")]
        return self.values[0] + self._steps(scipy.special.ndtr, g)

    def slope(self, g: np.ndarray) -> np.ndarray:
        return self._steps(_density, g) / self.width if self.is_smooth else np.zeros_like(g)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.full(self.dimension, self.values.min()), np.full(
            self.dimension, self.values.max()
        )

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.is_smooth:
            return super().moments(mean, variance)
        deviation = np.sqrt(variance).clip(min=1e-300)
        below = scipy.special.ndtr((self.thresholds[:, None] - mean) / deviation)
        chances = np.diff(below, axis=0, prepend=0.0, append=1.0)
        first = self.values @ chances
        return first, (np.square(self.values[:, None] - first) * chances).sum(axis=0)

    def smoothed(self) -> LevelSetPrior:
        return self if self.is_smooth else LevelSetPrior(self.base, self.values, self.thresholds)

    def _steps(self, shape: Callable[[np.ndarray], np.ndarray], g: np.ndarray) -> np.ndarray:
        return shape((g[..., None] - self.thresholds) / self.width) @ np.diff(self.values)


def _density(g: np.ndarray) -> np.ndarray:
    return np.exp(-np.square(g) / 2) / np.sqrt(2 * np.pi)
