"""A prior, given the values of some of its parts."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data.prior import GaussianPrior, Prior, finite_numbers
from dinokit.data.space import Space
from dinokit.data.support.errors import InputError

_BISECTIONS, _FARTHEST = 60, 40.0


def given_parts(prior: Prior, space: Space, known: Mapping[str, ArrayLike]) -> Prior:
    """Return the prior of the whole parameter when the parts `known` have these values."""
    if not known:
        return prior
    values: dict[str, Any] = {
        space[name].name: finite_numbers(v, f"known {name}") for name, v in known.items()
    }
    if set(values) == set(space.names):
        raise InputError("Every part of the parameter is known. For its outputs, use `predict`.")
    whole = space.join(
        dict.fromkeys(space.names, np.nan) | {n: v.ravel() for n, v in values.items()}
    )
    return _Given(prior, whole)


def latent_of(prior: Prior, m: np.ndarray) -> np.ndarray:
    """Return the g whose transform is m, for a vector or rows."""
    if prior.is_gaussian:
        return m
    return prior.latent.mean + _standard_scores(prior, m) * prior.latent.deviations


def _standard_scores(prior: Prior, m: np.ndarray) -> np.ndarray:
    """Return (g - mean) / deviation for the values m, by bisection of the transform."""
    base, scores, step = prior.latent, np.zeros(m.shape), _FARTHEST
    for _ in range(_BISECTIONS):
        is_low = prior.transform(base.mean + scores * base.deviations) < m
        scores = scores + np.where(is_low, 1, -1) * (step := step / 2)
    return scores


class _Given(Prior):
    """`values` is NaN at the entries that stay random."""

    def __init__(self, prior: Prior, values: np.ndarray) -> None:
        self._prior, self._values, self._free = prior, values, np.isnan(values)
        self.is_smooth, self.is_gaussian = prior.is_smooth, prior.is_gaussian

    @cached_property
    def latent(self) -> GaussianPrior:
        base, free = self._prior.latent, self._free
        probe = np.random.default_rng(0).standard_normal(len(free)) * ~free
        mean, directions = base.mean, np.empty((0, base.size))
        if base.apply_covariance(probe[:, None])[free].any():  # The known parts tell of the others.
            entries = np.flatnonzero(~free & (base.deviations > 0))
            picks = (np.arange(len(free)) == entries[:, None]) / base.deviations[entries, None]
            left, sizes, right = np.linalg.svd(base.apply_root_transposed(picks), False)
            directions = right[kept := sizes > 1e-8 * sizes[0]]
            along = (
                _standard_scores(self._prior, self._values)[entries] @ left[:, kept] / sizes[kept]
            )
            mean = mean + base.apply_root(along @ directions)
        if self.is_gaussian:
            mean = np.where(free, mean, self._values)
        return _Narrowed(base, mean, directions, free)

    def transform(self, g: np.ndarray) -> np.ndarray:
        return np.where(self._free, self._prior.transform(g), self._values)

    def slope(self, g: np.ndarray) -> np.ndarray:
        return self._prior.slope(g) * self._free

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._prior.moments(mean, variance)
        return np.where(self._free, mean, self._values), variance * self._free

    def smoothed(self) -> Prior:
        return self if self.is_smooth else _Given(self._prior.smoothed(), self._values)


class _Narrowed(GaussianPrior):
    """A Gaussian without some orthonormal `directions` of its noise, and constant unless free."""

    def __init__(
        self, base: GaussianPrior, mean: np.ndarray, directions: np.ndarray, free: np.ndarray
    ) -> None:
        self._base, self.mean, self._directions, self._free = base, mean, directions, free

    @property
    def size(self) -> int:
        return self._base.size

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return self._base.apply_root(self._outside(rows)) * self._free

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return self._outside(self._base.apply_root_transposed(rows * self._free))

    def variance(self) -> np.ndarray:
        lost = sum(np.square(self._base.apply_root(row)) for row in self._directions)
        return (self._base.variance() - lost).clip(min=0) * self._free

    def _outside(self, rows: np.ndarray) -> np.ndarray:
        return rows - rows @ self._directions.T @ self._directions
