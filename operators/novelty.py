"""How far parameters lie from those that an operator was trained on."""

from functools import cached_property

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
        gaussian = self._prior.gaussian
        entries = np.abs(logarithms(m, self._prior.logarithmic) - gaussian.mean)
        entries /= np.where(gaussian.deviations > 0, gaussian.deviations, np.inf)
        if self._basis.is_sparse:  # Nodal values are neither independent nor of unit size.
            return entries.max(axis=1)
        centre, whitening, rank = self._standard
        z = (z - centre) @ whitening
        spread = 2 / (9 * rank)  # The cube root of a chi-squared variable is nearly normal.
        length = (np.cbrt(np.square(z).sum(axis=1) / rank) - 1 + spread) / np.sqrt(spread)
        return np.max([np.abs(z).max(axis=1), length, entries.max(axis=1)], axis=0)

    @cached_property
    def _standard(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The basis may have been made for another prior, or for none, or on another mesh."""
        assert self._prior is not None
        gaussian, basis = self._prior.gaussian, self._basis
        left, right = gaussian.gram_factors(basis.encoder.T)
        values, vectors = np.linalg.eigh(left @ right.T)
        kept = vectors[:, (varies := values > 1e-8 * values[-1])]
        whitening = kept / np.sqrt(values[varies]) @ kept.T
        return (gaussian.mean - basis.mean) @ basis.encoder, whitening, max(1, kept.shape[1])
