"""What an importer hands over, and the checks that all importers make."""

import math
from dataclasses import dataclass, field

import numpy as np

from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.readers.arrays import Arrays
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError


@dataclass(frozen=True)
class Source:
    """Samples that have not been read yet, with the Jacobians in the bases that will store them."""

    parameters: LazyArray
    outputs: LazyArray
    jacobians: LazyArray | None = None
    description: Description = field(default_factory=Description)
    input_basis: Basis | None = None
    output_basis: Basis | None = None


def shaped(arrays: Arrays, name: str, *shape: int | str, remedy: str = "") -> LazyArray:
    """Return an array that is not empty and has this shape, in which a word is any length."""
    array, label = arrays.pick(name, remedy=remedy), _label(arrays, name)
    if array.ndim != len(shape) or any(
        have == 0 or (isinstance(want, int) and have != want)
        for have, want in zip(array.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise InputError(f"{label} has the shape {array.shape}, and must be ({wanted}).")
    if math.prod(array.shape[1:]) > 2**31:
        raise InputError(f"A row of {label} has over 2^31 numbers, which is the limit.")
    return array


def finite(arrays: Arrays, name: str, *shape: int | str, remedy: str = "") -> np.ndarray:
    """Read all of what `shaped` returns, which must be finite."""
    values = shaped(arrays, name, *shape, remedy=remedy)[:]
    if not np.isfinite(values).all():
        raise InputError(f"{_label(arrays, name)} holds NaN or infinity. Correct it.")
    return values


def _label(arrays: Arrays, name: str) -> str:
    return f"{name} in {arrays.path}" if name else str(arrays.path)
