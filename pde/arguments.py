"""Checks of the arrays and functions that callers hand to a model."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data import InputError


def parameter_vector(m: ArrayLike, size: int) -> np.ndarray:
    """Return a float64 copy of a parameter, which must be finite and of this size."""
    vector = np.array(m, dtype=np.float64)
    if vector.shape != (size,):
        raise InputError(
            f"The parameter has the shape {vector.shape}. It must be ({size},): one value for "
            "each row of `parameter_coordinates`."
        )
    if not np.isfinite(vector).all():
        raise InputError("The parameter holds NaN or infinity.")
    return vector


def directions(block: ArrayLike, size: int) -> np.ndarray:
    """Return a vector (size,) or a block (size, k) as float64."""
    array = np.asarray(block, dtype=np.float64)
    if array.ndim not in (1, 2) or len(array) != size:
        raise InputError(
            f"The directions have the shape {array.shape}. They must be ({size},), or "
            f"({size}, k) with one in each column."
        )
    return array


def required_arguments(function: Callable[..., Any]) -> int:
    """Return how many positional arguments a function needs."""
    if isinstance(function, np.ufunc):
        return function.nin
    arguments = inspect.signature(function).parameters.values()
    return sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)
