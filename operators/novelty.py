"""How far parameters lie from those that an operator was trained on."""

import numpy as np

from dinokit.data.basis import logarithms
from dinokit.operators.operator import Operator

FAR = 6.0
"""A draw from a Gaussian prior with a million entries is farther once in 500 times."""


class Novelty:
    """A distance from the training distribution, in standard deviations.

    Under a Gaussian prior it is the largest of three: of a reduced coordinate, of their length,
    and of an entry of m, which also sees what the basis leaves out. Without a prior it is the
    size of the network's input, which a standardized recipe made 1 on its training samples.
    """

    def __init__(self, operator: Operator) -> None:
        self._basis = operator.input_basis
        self._prior = operator.description.prior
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
        gaussian = self._prior.gaussian
        entries = np.abs(logarithms(m, self._prior.logarithmic) - gaussian.mean)
        entries /= np.where(gaussian.deviations > 0, gaussian.deviations, np.inf)
        if self._basis.is_sparse:  # Nodal values are neither independent nor of unit size.
            return entries.max(axis=1)
        return np.max([np.abs(z).max(axis=1), length, entries.max(axis=1)], axis=0)
