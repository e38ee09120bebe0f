"""The Laplace approximation: the prior, narrowed in the few directions that the data informs."""

from functools import cached_property

import numpy as np

from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.curvature import Spectrum


class Laplace:
    """N(m, C - sum_i l_i / (1 + l_i) v_i v_i^T) at the MAP point m, for the prior's covariance C.

    (l_i, v_i) are the eigenpairs of the misfit's Gauss-Newton Hessian relative to C^-1. Every
    other direction, and so all that lies outside an operator's basis, keeps the prior's variance.
    """

    def __init__(self, space: Coordinates, centre: np.ndarray, spectrum: Spectrum) -> None:
        self._space, self._spectrum = space, spectrum
        self.mean, self.eigenvalues = space.parameters(centre), spectrum.eigenvalues

    @cached_property
    def eigenvectors(self) -> np.ndarray:
        """The v_i as rows, (rank, dM)."""
        return self._space.departures(self._spectrum.directions)

    @cached_property
    def variance(self) -> np.ndarray:
        """The variance of each entry of m."""
        removed = self.eigenvalues / (1 + self.eigenvalues) @ np.square(self.eigenvectors)
        return (self._space.prior.variance() - removed).clip(min=0)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw parameters, (count, dM)."""
        if count == 0:
            return np.empty((0, len(self.mean)))
        prior = self._space.prior
        white = rng.standard_normal((count, prior.size))
        along = self._space.components(white) @ self._spectrum.directions.T
        shrink = 1 - 1 / np.sqrt(1 + self.eigenvalues)
        return self.mean + prior.apply_root(white) - (along * shrink) @ self.eigenvectors
