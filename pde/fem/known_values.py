"""The numbers in a problem that its user may change between solves, such as a `fem.Constant`."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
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

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give the arrays their earlier values for a while."""
        changed = [(now, then) for now, then in self._pairs if not np.array_equal(now, then)]
        current = [now.copy() for now, _ in changed]
        try:
            for now, then in changed:
                now[...] = then
            yield
        finally:
            for (now, _), values in zip(changed, current, strict=True):
                now[...] = values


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
