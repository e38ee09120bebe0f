"""The Laplace approximation: the prior, narrowed in the few directions that the data informs."""

from functools import cached_property

import numpy as np

from dinokit.data import Prior
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.misfit import Misfit, costs
from dinokit.operators.inference.modes import Mode, allot, weights_of


class Laplace:
    """N(g, C - sum_i l_i / (1 + l_i) v_i v_i^T) at a mode g, for the prior's covariance C.

    (l_i, v_i) are the eigenpairs of the misfit's Gauss-Newton Hessian relative to C^-1. Every
    other direction, and so all that lies outside an operator's basis, keeps the prior's variance.
    g is the Gaussian behind the prior. The mean, variance and samples are those of its transform m.
    """

    def __init__(self, space: Coordinates, mode: Mode, prior: Prior) -> None:
        self._space, self._centre, self._prior = space, space.latent(mode.x), prior
        self.peak = prior.transform(self._centre)
        self.eigenvalues, self._directions = mode.spectrum
        self._x = mode.x

    def in_white_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mode and the rows S^-1 v_i, in the whole white noise of the prior."""
        rows = np.vstack([self._x, np.reshape(self._directions, (-1, len(self._x)))])
        whole = self._space.replace(np.zeros((len(rows), self._prior.size)), rows)
        return whole[0], whole[1:]

    @cached_property
    def eigenvectors(self) -> np.ndarray:
        """The v_i as rows, (rank, dM)."""
        if not len(self._directions):
            return np.empty((0, len(self._centre)))
        return self._space.departures(self._directions)

    @property
    def mean(self) -> np.ndarray:
        """The mean of each entry of m."""
        return self._moments[0]

    @property
    def variance(self) -> np.ndarray:
        """The variance of each entry of m."""
        return self._moments[1]

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw parameters, (count, dM)."""
        if count == 0:
            return np.empty((0, len(self._centre)))
        prior = self._prior
        white = rng.standard_normal((count, prior.size))
        along = self._space.components(white) @ self._directions.T
        removed = (along * (1 - 1 / np.sqrt(1 + self.eigenvalues))) @ self.eigenvectors
        return prior.transform(self._centre + prior.latent.apply_root(white) - removed)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        prior = self._prior
        removed = self.eigenvalues / (1 + self.eigenvalues) @ np.square(self.eigenvectors)
        return prior.moments(self._centre, (prior.latent.variance() - removed).clip(min=0))


def mixture(
    parts: list[Laplace], modes: list[Mode], rng: np.random.Generator, count: int
) -> dict[str, np.ndarray]:
    """Return the mean, the variance and samples of the modes' approximations, by their weights."""
    weights, means = weights_of(modes), np.array([part.mean for part in parts])
    mean = means[0] + weights @ (means - means[0])
    variance = weights @ (np.array([part.variance for part in parts]) + np.square(means - mean))
    counts = np.bincount(allot(modes, count), minlength=len(parts))
    samples = np.vstack([part.sample(rng, n) for part, n in zip(parts, counts, strict=True)])
    samples = rng.permutation(samples) if len(parts) > 1 else samples
    return {"mean": mean, "variance": variance, "samples": samples}


def laplace_error(misfit: Misfit, mode: Mode, rng: np.random.Generator, count: int) -> float | None:
    """Return the median distance between the Gaussian's log density and the posterior's.

    It is taken over draws from the Gaussian, and is None if most of them have no solution.
    """
    white = rng.standard_normal((count, len(mode.x)))
    rise = costs(misfit, mode.x + mode.scatter(white)) - mode.at.cost
    error = float(np.median(np.abs(rise - np.square(white).sum(axis=1) / 2)))
    return error if np.isfinite(error) else None
