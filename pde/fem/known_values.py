"""The numbers in a problem that its user may change between solves, such as a `fem.Constant`."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import ufl


class Snapshot:
    """Copies of the `arrays` of some constants and functions."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._pairs = [(array, array.copy()) for array in arrays]

    def is_current(self) -> bool:
        """Whether no array has changed since."""
        return all(np.array_equal(*pair) for pair in self._pairs)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """Give the arrays their earlier values for a while."""
        return holding([(now, then) for now, then in self._pairs if not np.array_equal(now, then)])


@contextlib.contextmanager
def holding(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[None]:
    """Give the first array of each pair the values of the second for a while."""
    current = [array.copy() for array, _ in pairs]
    try:
        for array, values in pairs:
            array[...] = values
        yield
    finally:
        for (array, _), values in zip(pairs, current, strict=True):
            array[...] = values


def is_among(array: np.ndarray, arrays: Iterable[np.ndarray]) -> bool:
    """Whether the memory of an array is that of one of the others."""
    return any(np.may_share_memory(array, other) for other in arrays)


def arrays_of(*things: Any, without: Collection[Any] = ()) -> list[np.ndarray]:
    """Return the arrays of those things that are constants or functions, and of those in forms."""
    skipped, arrays = {id(one) for one in without}, []
    for thing in things:
        if isinstance(thing, ufl.Form):
            arrays += arrays_of(*thing.constants(), *thing.coefficients(), without=without)
        elif isinstance(thing, dict):
            arrays += arrays_of(*thing.values())
        elif hasattr(thing, "dtype") and id(thing) not in skipped:
            # A Dirichlet condition gives its value as a C++ object, of neither Python class.
            if hasattr(thing, "function_space"):
                arrays.append(thing.x.array)
            elif hasattr(thing, "value"):
                arrays.append(thing.value)
    return arrays
