"""The MAP point: the minimum of the cost (|r(x)|^2 + |x|^2) / 2."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np

from dinokit.data import DinokitError
from dinokit.operators.inference.curvature import solve_hessian
from dinokit.operators.inference.misfit import Local, Misfit

_log = logging.getLogger(__name__)
_SHORTEST_STEP = 1e-10
_CLOSE_ENOUGH = 0.1  # In posterior standard deviations: worth a warning, and not an error.


class Minimum(NamedTuple):
    """The MAP point, with the residual and its derivative there."""

    x: np.ndarray
    residual: np.ndarray
    sensitivity: Any
    steps: int


class ConvergenceError(DinokitError):
    """The MAP point was not found."""


def gauss_newton(misfit: Misfit, x: np.ndarray, *, tolerance: float, max_steps: int) -> Minimum:
    """Iterate from x until the step is shorter than `tolerance` posterior standard deviations."""
    if (here := misfit.at(x)) is None:
        raise ConvergenceError(
            "The model has no finite solution at the prior's mean, where the search starts. "
            "Check it with `dinokit check`."
        )
    steps = 0
    while True:
        a = here.sensitivity()
        gradient = x + a.T @ here.residual
        step = -solve_hessian(a, gradient)
        length = math.sqrt(abs(gradient @ step))
        if length <= max(tolerance, misfit.rounding * math.sqrt(len(here.residual))):
            break
        found = _search(misfit, x, here, step, -(length**2)) if steps < max_steps else None
        if found is None:
            _give_up(steps, length, tolerance, stalled=steps < max_steps)
            break
        (x, here), steps = found, steps + 1
    return Minimum(x, here.residual, a, steps)


def _search(
    misfit: Misfit, x: np.ndarray, here: Local, step: np.ndarray, slope: float
) -> tuple[np.ndarray, Local] | None:
    """Shorten the step until the cost falls enough, up to its rounding errors."""
    cost, size = _cost(x, here), 1.0
    slack = misfit.rounding * float(np.linalg.norm(here.residual))
    while size > _SHORTEST_STEP:
        there = misfit.at(trial := x + size * step)
        rise = math.inf if there is None else _cost(trial, there) - cost
        if there is not None and rise <= 0.1 * size * slope + slack:
            return trial, there
        size *= min(0.5, max(0.2, -slope * size / (2 * (rise - slope * size))))
    return None


def _cost(x: np.ndarray, local: Local) -> float:
    return float(local.residual @ local.residual + x @ x) / 2


def _give_up(steps: int, length: float, tolerance: float, *, stalled: bool) -> None:
    remedy = (
        "The cost no longer falls: the model may not be smooth, or its derivatives may be wrong."
        if stalled
        else "Check the observations' units and the noise, or raise `map_steps`."
    )
    message = (
        f"Gauss-Newton stopped at step {steps}, about {length:.1e} posterior standard deviations "
        f"from the MAP point (tolerance {tolerance:.1e}). {remedy}"
    )
    if not length < _CLOSE_ENOUGH:
        raise ConvergenceError(message)
    _log.warning("Warning: %s", message)
