"""How far parameters lie from those that an operator was trained on."""

from functools import cached_property

import numpy as np

from dinokit.data.gaussian import GaussianPrior
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import gaussian_prior

FAR = 6.0
"""A draw from a Gaussian prior with a million entries is farther once in 500 times."""
_LARGEST_EXACT, _DRAWS = 10_000, 200


class Novelty:
    """A distance from the training distribution, in standard deviations.

    Under a Gaussian prior it is the largest of three: of a reduced coordinate, of their length,
    and of an entry of m, which also sees what the basis leaves out. Without a prior it is the
    size of the network's input, which a standardized recipe made 1 on its training samples.
    """

    def __init__(self, operator: Operator, *, prior: GaussianPrior | None = None) -> None:
        self._basis = operator.input_basis
        self._prior = prior or gaussian_prior(operator, operator.description)
        self._scale = operator.reduced.input_scale.cpu().double().numpy()

    @property
    def is_known(self) -> bool:
        """Whether the operator holds anything about its training distribution."""
        return self._prior is not None or bool((self._scale != 1).any())

    def distances(self, m: np.ndarray) -> np.ndarray:
        """Return the distance of each row, or NaN where it is not known."""
        z = self._basis.encode(m)
        if self._prior is None:
            sizes = np.sqrt(np.square(z * self._scale).mean(axis=1))
            return sizes if self.is_known else np.full(len(m), np.nan)
        spread = 2 / (9 * z.shape[1])  # The cube root of a chi-squared variable is nearly normal.
        length = (np.cbrt(np.square(z).mean(axis=1)) - 1 + spread) / np.sqrt(spread)
        entries = np.abs(m - self._prior.mean) / self._deviations
        return np.max([np.abs(z).max(axis=1), length, entries.max(axis=1)], axis=0)

    @cached_property
    def _deviations(self) -> np.ndarray:
        """Of each entry. On a large mesh the exact ones would take longer than any prediction."""
        assert self._prior is not None
        if self._prior.size <= _LARGEST_EXACT:
            return np.sqrt(self._prior.variance)
        white = np.random.default_rng(0).standard_normal((_DRAWS, self._prior.size))
        return np.sqrt(np.square(self._prior.apply_root(white)).mean(axis=0))
