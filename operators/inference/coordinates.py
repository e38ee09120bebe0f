"""Coordinates in which the prior is standard normal: of the whole space, or of a subspace."""

from typing import Protocol

import numpy as np

from dinokit.data.prior import Prior


class Coordinates:
    """The white noise x of m = transform(g), g = mean + S x. Methods take a vector or rows."""

    def __init__(self, prior: Prior) -> None:
        self.prior, self.size = prior, prior.size

    def parameters(self, x: np.ndarray) -> np.ndarray:
        """Return m."""
        return self.prior.transform(self.latent(x))

    def latent(self, x: np.ndarray) -> np.ndarray:
        """Return g."""
        return self.prior.latent.mean + self.departures(x)

    def departures(self, x: np.ndarray) -> np.ndarray:
        """Return g minus its mean."""
        return self.prior.latent.apply_root(x)

    def slope(self, x: np.ndarray) -> np.ndarray | float:
        """Return the derivative of each entry of m by that of g."""
        return 1.0 if self.prior.is_gaussian else self.prior.slope(self.latent(x))

    def pull_back(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to m, at x, into gradients with respect to x."""
        return self.pull_back_latent(gradients * self.slope(x))

    def pull_back_latent(self, gradients: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to g into gradients with respect to x."""
        return self.prior.latent.apply_root_transposed(gradients)

    def components(self, white: np.ndarray) -> np.ndarray:
        """Return the x of a whole white noise."""
        return white

    def replace(self, white: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the white noise whose components are x here, and those of `white` elsewhere."""
        return x

    def whole(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a whole white noise, with whatever x leaves open drawn from the prior."""
        return x

    def complete(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the m of `whole`."""
        return self.prior.from_white(self.whole(x, rng))


class Subspace(Coordinates):
    """The white noise's components along the orthonormal rows of `basis`.

    Data that depends on these alone leaves the other components as they are under the prior.
    """

    def __init__(self, prior: Prior, basis: np.ndarray) -> None:
        self.prior, self.size, self.basis = prior, len(basis), np.ascontiguousarray(basis)
        self.fields = np.ascontiguousarray(prior.latent.apply_root(basis))

    def departures(self, x: np.ndarray) -> np.ndarray:
        return x @ self.fields

    def pull_back_latent(self, gradients: np.ndarray) -> np.ndarray:
        return gradients @ self.fields.T

    def components(self, white: np.ndarray) -> np.ndarray:
        return white @ self.basis.T

    def replace(self, white: np.ndarray, x: np.ndarray) -> np.ndarray:
        return white + (x - self.components(white)) @ self.basis

    def whole(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.replace(rng.standard_normal((*x.shape[:-1], self.prior.size)), x)


class WhiteModel(Protocol):
    """An operator or a true model, as a function of coordinates x that are N(0, I) a priori."""

    @property
    def space(self) -> Coordinates:
        """The meaning of x."""

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """Return q (k, dQ) for rows (k, size). A row is NaN where there is no solution."""

    def jacobian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return q and dq/dx (dQ, size) at one point, or None where there is no solution."""
