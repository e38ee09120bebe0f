"""The times of a run, and the weights with which a scheme combines the states of its last steps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data import InputError
from dinokit.data.support.limits import LARGEST, require_at_most

SAME_TIME = 1e-9
"""Times that differ by this share of a step are the same."""


class Weights(NamedTuple):
    """Step n solves residual(sum_j state[j] u_(n-j), sum_j rate[j] u_(n-j), m, v, t) = 0.

    t lies `lag` before the step's end.
    """

    state: tuple[float, ...]
    rate: tuple[float, ...]
    lag: float = 0.0


def backward_euler(step: float, earlier: float | None) -> Weights:
    """First order, and damps whatever the steps cannot resolve."""
    return Weights((1.0, 0.0), (1 / step, -1 / step))


def crank_nicolson(step: float, earlier: float | None) -> Weights:
    """Second order without damping. The residual is taken in the middle of the step."""
    return Weights((0.5, 0.5), (1 / step, -1 / step), step / 2)


def bdf2(step: float, earlier: float | None) -> Weights:
    """Second order with damping: u_t is the slope of the parabola through three states."""
    if earlier is None:
        return backward_euler(step, None)
    r = step / earlier
    rate = (1 + 2 * r) / (1 + r) / step, -(1 + r) / step, r * r / (1 + r) / step
    return Weights((1.0, 0.0, 0.0), rate)


type Scheme = Callable[[float, float | None], Weights]
SCHEMES: dict[str, Scheme] = {one.__name__: one for one in (backward_euler, crank_nicolson, bdf2)}


def step_times(
    start: float | None, end: float | None, step: float | None, times: ArrayLike | None
) -> np.ndarray:
    """Return the start and the end of each step, from the arguments of a `TransientProblem`."""
    if times is not None and start is end is step is None:
        found = finite_times(times, "`times`")
    elif times is None and end is not None and step is not None:
        start, end, step = finite_times([start or 0.0, end, step], "`start`, `end` and `step`")
        if step <= 0:
            raise InputError(f"The time step is {step:g}. It must be positive.")
        if end <= start:
            raise InputError(f"The run ends at {end:g}, which must be after its start {start:g}.")
        count = math.ceil(min((end - start) / step, 1e18) * (1 - 1e-12) - SAME_TIME)
        require_at_most(count, LARGEST.steps, "time steps")
        found = np.append(start + step * np.arange(max(count, 1)), end)
    else:
        raise InputError("Give the problem either `end` and `step`, or all its `times`.")
    require_at_most(len(found) - 1, LARGEST.steps, "time steps")
    if len(found) < 2:
        raise InputError("`times` must hold the start, and then the end of each step.")
    if len(wrong := np.flatnonzero(np.diff(found) <= 0)):
        before, after = found[wrong[0] : wrong[0] + 2]
        raise InputError(
            f"The time step from {before:.10g} to {after:.10g} is not positive. Times must rise."
        )
    return found


def step_lengths(times: np.ndarray) -> np.ndarray:
    """Return each step's length. Steps that only rounding tells apart get one, and one matrix."""
    lengths = np.diff(times)
    slack = np.minimum(1e-7 * lengths, 8 * np.spacing(np.abs(times).max()) + 1e-12 * lengths)
    runs = np.cumsum(np.abs(np.diff(lengths, prepend=lengths[0])) > slack)
    even = (np.bincount(runs, lengths) / np.bincount(runs))[runs]
    return even if (np.abs(even - lengths) <= 2 * slack).all() else lengths


def finite_times(given: ArrayLike, what: str) -> np.ndarray:
    """Return one or more times as a vector."""
    try:
        times = np.atleast_1d(np.array(given, dtype=np.float64))
    except TypeError, ValueError:
        times = np.empty(0)
    if times.ndim != 1 or len(times) == 0 or not np.isfinite(times).all():
        raise InputError(f"{what} must be finite numbers, not {given!r:.60}.")
    return times
