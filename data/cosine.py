"""A Gaussian field on a grid, as a full series of cosines."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.prior import GaussianPrior, entrywise, finite_numbers
from dinokit.data.support.errors import InputError


class CosinePrior(GaussianPrior):
    """m = mean + the orthonormal inverse discrete cosine transform of `std` times white noise.

    `std` has the shape of the grid, and holds the standard deviation of each cosine. Entry i of m
    lies at place `order[i]` of the flattened grid, by default at place i. `mean` is one number or
    one for each entry.

        >>> CosinePrior([[2.0, 0.0], [0.0, 0.0]]).variance().round(12)
        array([1., 1., 1., 1.])
    """

    stored = ("std", "order", "mean")

    def __init__(
        self, std: ArrayLike, order: ArrayLike | None = None, mean: ArrayLike = 0.0
    ) -> None:
        self.std = np.atleast_1d(finite_numbers(std, "std"))
        places = np.arange(self.std.size)
        self.order = places if order is None else np.asarray(order)
        if self.order.dtype.kind != "i" or not np.array_equal(np.sort(self.order), places):
            raise InputError(f"The prior's order must hold each of 0 to {places[-1]} once.")
        (self.mean,) = entrywise(self.std.size, mean=mean)
        self._axes = tuple(range(-self.std.ndim, 0))

    @property
    def size(self) -> int:
        return self.std.size

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        cosines = rows.reshape(*rows.shape[:-1], *self.std.shape) * self.std
        field = scipy.fft.idctn(cosines, axes=self._axes, norm="ortho")
        return field.reshape(rows.shape)[..., self.order]

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        field = rows[..., np.argsort(self.order)].reshape(*rows.shape[:-1], *self.std.shape)
        cosines = scipy.fft.dctn(field, axes=self._axes, norm="ortho")
        return (cosines * self.std).reshape(rows.shape)

    def variance(self) -> np.ndarray:
        squares = self.std**2
        for count in self.std.shape:
            waves = scipy.fft.dct(np.eye(count), axis=0, norm="ortho")
            squares = np.tensordot(squares, waves**2, axes=(0, 0))
        return squares.ravel()[self.order]
