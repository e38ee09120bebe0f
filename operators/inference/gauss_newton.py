"""The MAP point: the minimum of the cost (|r(x)|^2 + |x|^2) / 2."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dinokit.data import DinokitError
from dinokit.operators.inference.curvature import solve_hessian
from dinokit.operators.inference.misfit import Local, Misfit

_SHORTEST_STEP, _STEPS_ACROSS = 1e-10, 8
_CLOSE_ENOUGH = 0.1  # In posterior standard deviations: worth a warning, and not an error.


class Minimum(NamedTuple):
    """Where a search ended, with the cost, the outputs and the residual's derivative there."""

    x: np.ndarray
    cost: float
    residual: np.ndarray
    outputs: np.ndarray
    sensitivity: Any
    steps: int
    doubt: str | None = None
    """Why the search stopped near its tolerance, and not within it."""


class ConvergenceError(DinokitError):
    """The MAP point, which is the most probable parameter, was not found.

    >>> from dinokit.operators import infer
    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("wells", cells=4)
    >>> infer(problem, np.full(50, 0.3), 1e-3, map_steps=1)
    Traceback (most recent call last):
    dinokit.operators.inference.gauss_newton.ConvergenceError: Gauss-Newton stopped at step 1...
    """

    def __init__(self, message: str, at: Minimum | None = None) -> None:
        super().__init__(message)
        self.at, self.cost = at, math.inf if at is None else at.cost


def gauss_newton(
    misfit: Misfit,
    x: np.ndarray,
    *,
    tolerance: float,
    max_steps: int,
    is_known: Callable[[np.ndarray, float], bool],
) -> Minimum:
    """Iterate from x until the step is shorter than `tolerance` posterior standard deviations.

    It stops sooner at a point and cost that `is_known` to lie at a minimum found before.
    """
    if (here := misfit.at(x)) is None:
        raise ConvergenceError(
            "The model has no finite solution at the prior's centre, or where else the search "
            "started. Check it with `dinokit check`."
        )
    steps, a, doubt = 0, None, None
    while not is_known(x, cost := _cost(x, here)):
        a = here.sensitivity()
        gradient = x + a.T @ here.residual
        step = -solve_hessian(a, gradient)
        length = math.sqrt(abs(gradient @ step))
        if length <= max(tolerance, misfit.rounding * math.sqrt(len(here.residual))):
            break
        found = _search(misfit, x, here, step, -(length**2)) if steps < max_steps else None
        if found is None:
            doubt = _explanation(steps, length, tolerance, stalled=steps < max_steps)
            if not length < _CLOSE_ENOUGH:
                at = Minimum(x, cost, here.residual, here.outputs(), a, steps, doubt)
                raise ConvergenceError(doubt, at)
            break
        (x, here), steps = found, steps + 1
    return Minimum(x, cost, here.residual, here.outputs(), a, steps, doubt)


def sinks_below(misfit: Misfit, x: np.ndarray, normal: Any, limit: float) -> bool:
    """Whether a few steps from x, all at right angles to `normal`, bring the cost below `limit`.

    So a valley that bends away from a straight line is not taken for a barrier.
    """
    if (here := misfit.at(x)) is None:
        return False
    for _ in range(_STEPS_ACROSS):
        if (cost := _cost(x, here)) < limit:
            return True
        a = here.sensitivity()
        gradient = x + a.T @ here.residual
        step, along = -solve_hessian(a, gradient), solve_hessian(a, normal)
        step -= along * (normal @ step) / (normal @ along)
        slope = gradient @ step
        if not cost + 2 * slope < limit or not (found := _search(misfit, x, here, step, slope)):
            return False
        x, here = found
    return _cost(x, here) < limit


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


def _explanation(steps: int, length: float, tolerance: float, *, stalled: bool) -> str:
    remedy = (
        "The cost no longer falls. Check the observations' order and units. If they are right, the "
        "model may not be smooth, or its derivatives may be wrong."
        if stalled
        else "Check the observations' units and the noise, or raise `map_steps`."
    )
    return (
        f"Gauss-Newton stopped at step {steps}, about {length:.1e} posterior standard deviations "
        f"from the MAP point (tolerance {tolerance:.1e}). {remedy}"
    )
