"""Coordinates in which the prior is standard normal: of the whole space, or of a subspace."""

import numpy as np

from dinokit.data.gaussian import GaussianPrior


class Coordinates:
    """The white noise x of m = mean + S x. All methods take vectors or rows."""

    def __init__(self, prior: GaussianPrior) -> None:
        self.prior, self.size = prior, prior.size

    def parameters(self, x: np.ndarray) -> np.ndarray:
        """Return m."""
        return self.prior.mean + self.departures(x)

    def departures(self, x: np.ndarray) -> np.ndarray:
        """Return m minus the prior's mean."""
        return self.prior.apply_root(x)

    def pull_back(self, gradients: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to m into gradients with respect to x."""
        return self.prior.apply_root_transposed(gradients)

    def components(self, white: np.ndarray) -> np.ndarray:
        """Return the x of a whole white noise."""
        return white

    def complete(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return m, with whatever x leaves open drawn from the prior."""
        return self.parameters(x)

    def second_moment(self, x: np.ndarray) -> np.ndarray:
        """Return a sum over rows, from whose average `variance` follows."""
        return np.square(self.departures(x)).sum(axis=0)

    def variance(self, mean: np.ndarray, second_moment: np.ndarray) -> np.ndarray:
        """Return the pointwise variance of m, from the averages of x and of `second_moment`."""
        return (second_moment - np.square(self.departures(mean))).clip(min=0)


class Subspace(Coordinates):
    """The white noise's components along the orthonormal rows of `basis`.

    Data that depends on these alone leaves the other components as they are under the prior.
    """

    def __init__(self, prior: GaussianPrior, basis: np.ndarray) -> None:
        self.prior, self.size, self.basis = prior, len(basis), np.ascontiguousarray(basis)
        self._fields = np.ascontiguousarray(prior.apply_root(basis))

    def departures(self, x: np.ndarray) -> np.ndarray:
        return x @ self._fields

    def pull_back(self, gradients: np.ndarray) -> np.ndarray:
        return gradients @ self._fields.T

    def components(self, white: np.ndarray) -> np.ndarray:
        return white @ self.basis.T

    def replace(self, white: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the white noise whose components are x here, and those of `white` elsewhere."""
        return white + (x - self.components(white)) @ self.basis

    def complete(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        white = rng.standard_normal((*x.shape[:-1], self.prior.size))
        return self.prior.mean + self.prior.apply_root(self.replace(white, x))

    def second_moment(self, x: np.ndarray) -> np.ndarray:
        return x.T @ x

    def variance(self, mean: np.ndarray, second_moment: np.ndarray) -> np.ndarray:
        change = second_moment - np.outer(mean, mean) - np.eye(self.size)
        added = np.einsum("ij,ij->j", change @ self._fields, self._fields)
        return (self.prior.variance() + added).clip(min=0)
