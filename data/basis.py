"""A reduced basis."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dinokit.data.support.errors import InputError


@dataclass(frozen=True)
class Basis:
    """An encoder and a decoder, each (size, rank), with `encoder.T @ decoder` the identity.

    The encoder is the inner product's matrix times the decoder, so coordinates keep that inner
    product's lengths. `eigenvalues` say how much each direction matters, largest first.
    The basis is one of logarithms in the entries that the mask `logarithmic` marks.

        >>> first_axis = np.array([[1.0], [0.0]])
        >>> basis = Basis(first_axis, first_axis, mean=np.array([0, 5]), eigenvalues=np.ones(1))
        >>> basis.decode(basis.encode(np.array([3, 7])))
        array([3., 5.])
    """

    encoder: np.ndarray
    decoder: np.ndarray
    mean: np.ndarray
    eigenvalues: np.ndarray
    logarithmic: np.ndarray | None = None

    @property
    def rank(self) -> int:
        """The number of coordinates."""
        return int(self.encoder.shape[1])

    @property
    def is_sparse(self) -> bool:
        """Whether it is a basis of nodal values, which cuts nothing off: then its matrices are
        scipy's sparse ones, and its rank is too large for any matrix of rank by rank."""
        return not isinstance(self.encoder, np.ndarray)

    def encode(self, x: np.ndarray) -> np.ndarray:
        """Return the coordinates (..., rank) of vectors (..., size)."""
        return product(logarithms(x, self.logarithmic) - self.mean, self.encoder)

    def decode(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the vectors (..., size) with the given coordinates (..., rank)."""
        x = self.mean + product(coordinates, self.decoder.T)
        return x if self.logarithmic is None else np.exp(x, out=x, where=self.logarithmic)

    def truncated(self, rank: int) -> Basis:
        """Return the basis of the first `rank` directions."""
        encoder, decoder = self.encoder[:, :rank].copy(), self.decoder[:, :rank].copy()
        return replace(self, encoder=encoder, decoder=decoder, eigenvalues=self.eigenvalues[:rank])

    def astype(self, dtype: type) -> Basis:
        """Return a copy in another precision."""
        arrays = self.encoder, self.decoder, self.mean, self.eigenvalues
        return replace(
            Basis(*(array.astype(dtype) for array in arrays)), logarithmic=self.logarithmic
        )

    def in_unit(self, unit: float) -> Basis:
        """Return the basis whose coordinates are these divided by `unit`."""
        return replace(self, encoder=self.encoder / unit, decoder=self.decoder * unit)


def product(rows: np.ndarray, matrix: Any) -> np.ndarray:
    """Return rows (..., n) times a dense or sparse matrix (n, k), as one product."""
    flat = np.reshape(rows, (-1, np.shape(rows)[-1]))
    return (flat @ matrix).reshape(*np.shape(rows)[:-1], matrix.shape[1])


def logarithms(m: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return vectors (..., size) with the marked entries replaced by their logarithms."""
    if mask is None:
        return m
    if not ((marked := np.asarray(m)[..., mask]) > 0).all():
        raise InputError(
            f"A parameter has the value {marked.min():g} where its prior is log-normal. Give the "
            "positive quantity itself there, and not its logarithm."
        )
    return np.log(m, out=np.array(m, dtype=np.float64), where=mask)


def slopes(m: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return the derivative of each entry of m by that of `logarithms(m, mask)`."""
    return np.ones_like(m) if mask is None else np.where(mask, m, 1.0)
