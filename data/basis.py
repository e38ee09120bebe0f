"""A reduced basis."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Basis:
    """An encoder and a decoder, each (size, rank), with `encoder.T @ decoder` the identity.

    The encoder is the inner product's matrix times the decoder, so coordinates keep that inner
    product's lengths. `eigenvalues` say how much each direction matters, largest first.
    """

    encoder: np.ndarray
    decoder: np.ndarray
    mean: np.ndarray
    eigenvalues: np.ndarray

    @property
    def rank(self) -> int:
        """The number of coordinates."""
        return int(self.encoder.shape[1])

    def encode(self, x: np.ndarray) -> np.ndarray:
        """Return the coordinates (..., rank) of vectors (..., size)."""
        return (x - self.mean) @ self.encoder

    def decode(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the vectors (..., size) with the given coordinates (..., rank)."""
        return self.mean + coordinates @ self.decoder.T

    def truncated(self, rank: int) -> Basis:
        """Return the basis of the first `rank` directions."""
        encoder, decoder = self.encoder[:, :rank].copy(), self.decoder[:, :rank].copy()
        return Basis(encoder, decoder, self.mean, self.eigenvalues[:rank])
