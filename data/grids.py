"""Points that form a grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Grid(NamedTuple):
    """The coordinates along each axis, and each point's place in the flattened grid."""

    axes: tuple[np.ndarray, ...]
    places: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of points along each axis."""
        return tuple(map(len, self.axes))


def grid_of(points: np.ndarray) -> Grid | None:
    """Return the grid that points (n, dimension) form in any order, if they form one."""
    axes, numbers = [], []
    for values in points.T:
        order = np.argsort(values)
        is_new = np.diff(values[order], prepend=-np.inf) > 1e-6 * np.ptp(values)
        axes.append(values[order][is_new])
        numbers.append((np.cumsum(is_new) - 1)[np.argsort(order)])
    shape = tuple(map(len, axes))
    if math.prod(shape) != len(points) or min(shape) < 2 or len(shape) > 3:
        return None
    places = np.ravel_multi_index(tuple(numbers), shape)
    return Grid(tuple(axes), places) if len(np.unique(places)) == len(points) else None


def points_of(axes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the points (n, dimension) of a grid. The last axis runs fastest."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
