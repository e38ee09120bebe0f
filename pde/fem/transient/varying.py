"""Data that a user gives as Python functions of time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from dolfinx import fem

from dinokit.data import InputError
from dinokit.pde.fem.known_values import arrays_of, is_among
from dinokit.pde.fem.spaces import as_numbers, assign


class Clock:
    """The time `t` of a problem's forms, and the constants and functions that follow it."""

    def __init__(self, mesh: Any, start: float, varying: Mapping[Any, Callable[..., Any]]) -> None:
        if not isinstance(varying, Mapping) or not all(
            isinstance(target, fem.Constant | fem.Function) and callable(source)
            for target, source in varying.items()
        ):
            raise InputError(
                "`varying` must map each fem.Constant to a function of t, and each fem.Function "
                "to a function of (x, t)."
            )
        self.t, self._varying = fem.Constant(mesh, np.float64(start)), dict(varying)
        self.symbols = {self.t: "t"} | {one: f"varying {n}" for n, one in enumerate(varying)}
        self.arrays = arrays_of(*varying)
        self.set(start)

    def set(self, time: float) -> None:
        """Give all of them their values at this time."""
        self.t.value[...] = time
        for target, source in self._varying.items():
            if isinstance(target, fem.Function):
                assign(target, lambda x, source=source: source(x, time))
                continue
            value, shape = as_numbers(source(time), target.dtype), target.value.shape
            if value.shape not in ((), shape):
                raise InputError(f"A varying constant has the shape {shape}, not {value.shape}.")
            target.value = value
        if not all(np.isfinite(array).all() for array in self.arrays):
            raise InputError(f"A `varying` value is NaN or infinite at t = {time:g}.")

    def without_own(self, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return those of the arrays that do not follow the time."""
        return [a for a in arrays if not is_among(a, self.arrays)]
