"""Minimizing a risk over fixed scenarios, with SciPy's optimizers."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from dinokit.data import InputError
from dinokit.data.support.limits import require_at_most
from dinokit.operators.decisions.controls import Controls
from dinokit.operators.decisions.quantities import Quantity
from dinokit.operators.decisions.responses import Response
from dinokit.operators.decisions.risks import Risk
from dinokit.operators.decisions.sampling import usable_rows
from dinokit.operators.decisions.settings import OptimizationSettings

_log = logging.getLogger(__name__)
_PATIENCE, _MEMORY, _MOST_CONSTRAINED = 10, 100, 2000
_FEASIBLE = 1e-3  # How far a constraint may be missed, in standard deviations of the controls.
Cost = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From the controls to a value and its gradient."""


class Goal(NamedTuple):
    """The first of the `risks` of the `quantities` is minimized. Any other must be at most 0."""

    quantities: Sequence[Quantity]
    risks: Sequence[Risk]
    cost: Cost | None
    budget: float | None


class Search(NamedTuple):
    """Where a minimization ended, and the objective after each iteration."""

    control: np.ndarray
    history: list[float]
    evaluations: int


class _SampleAverage:
    """The objective and then the constraints, with their gradients, at coordinates t."""

    def __init__(self, response: Response, x: np.ndarray, controls: Controls, goal: Goal) -> None:
        self._response, self._controls, self._goal = response, controls, goal
        self._scenarios = response.scenarios(x)
        self._quantities = response.expressed(goal.quantities)
        self._t = np.empty(0)
        self._usable: np.ndarray | None = None
        self._found: tuple[np.ndarray, np.ndarray] | None = None
        self.evaluations = 0

    def __call__(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return None where a scenario has no solution that had one at the start."""
        if not np.array_equal(t, self._t):
            self._t, self._found = t.copy(), self._evaluate(self._controls.values(t))
            self.evaluations += 1
        return self._found

    def _evaluate(self, c: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        values, pull_back = self._response.evaluate(self._scenarios, c, self._quantities)
        if self._usable is None:
            self._usable = usable_rows(values, "at the first controls")
        if not np.isfinite(values[self._usable]).all():
            return None
        weights, terms = np.zeros_like(values), np.zeros(values.shape[1])
        for n, risk in enumerate(self._goal.risks):
            terms[n], weights[self._usable, n] = risk.smoothed(values[self._usable, n])
        gradients = pull_back(weights)
        if self._goal.cost is not None:
            cost, slope = self._goal.cost(c)
            if self._goal.budget is None:
                terms[0], gradients[0] = terms[0] + cost, gradients[0] + slope
            else:
                terms = np.append(terms, cost - self._goal.budget)
                gradients = np.vstack([gradients, slope])
        return terms, gradients * self._controls.slopes(c)


def minimize_risk(
    response: Response,
    x: np.ndarray,
    controls: Controls,
    goal: Goal,
    start: np.ndarray,
    s: OptimizationSettings,
    report: Callable[[int], object],
) -> Search:
    """Run L-BFGS-B, or with constraints SLSQP, in the scenarios of the white noise x."""
    average = _SampleAverage(response, x, controls, goal)
    lower, upper = controls.coordinates(controls.lower), controls.coordinates(controls.upper)
    t, (first, slopes) = _first_point(average, controls.coordinates(start), lower, upper)
    # Each function changes by about 1 over a step of 1, whatever its unit.
    units = np.linalg.norm(slopes, axis=1)
    units[1:] = np.maximum(units[1:], 1e-2 * np.abs(first[1:]))
    units[units == 0] = 1.0
    origin, history = np.where(np.arange(len(first)) == 0, first, 0.0), [float(first[0])]

    def scaled(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if (found := average(t)) is None:  # A line search then steps back.
            return np.abs(first - origin) / units + 1.0, np.zeros_like(slopes)
        return (found[0] - origin) / units, found[1] / units[:, None]

    misses: list[float] = []

    def watch(intermediate_result: Any) -> None:
        terms = scaled(intermediate_result.x)[0]
        history.append(float(terms[0] * units[0] + origin[0]))
        report(len(history) - 1)
        enough = s.least_gain * min(abs(history[-1]), abs(history[0] - history[-1]))
        is_flat = len(history) > _PATIENCE and np.ptp(history[-1 - _PATIENCE :]) <= enough
        misses.append(terms[1:].max(initial=0.0))
        if (is_flat and misses[-1] < 1e-2 * _FEASIBLE) or _is_stuck(misses):
            raise StopIteration

    method: dict[str, Any] = {"method": "L-BFGS-B"}
    options = {"maxcor": _MEMORY, "maxls": 10, "ftol": 1e-13, "gtol": 1e-8}
    if len(first) > 1:
        require_at_most(len(t), _MOST_CONSTRAINED, "controls under a constraint")
        slack = {"fun": lambda t: -scaled(t)[0][1:], "jac": lambda t: -scaled(t)[1][1:]}
        method, options = (
            {"method": "SLSQP", "constraints": {"type": "ineq", **slack}},
            {"ftol": 1e-9},
        )
    t = scipy.optimize.minimize(
        lambda t: tuple(part[0] for part in scaled(t)),
        t,
        jac=True,
        bounds=scipy.optimize.Bounds(lower, upper),
        callback=watch,
        options=options | {"maxiter": s.iterations},
        **method,
    ).x
    if (scaled(t)[0][1:] > _FEASIBLE).any():
        raise InputError(
            "No controls were found within the bounds that meet the constraint or the budget. "
            "Lower the probability, raise the budget, or widen the bounds."
        )
    if len(history) > s.iterations:
        _log.warning("Warning: The risk was still falling after %d `iterations`.", s.iterations)
    return Search(controls.values(t), history, average.evaluations)


def _is_stuck(misses: list[float]) -> bool:
    """Whether a constraint has been missed for long, and is coming no closer."""
    before, lately = misses[-2 * _PATIENCE : -_PATIENCE], misses[-_PATIENCE:]
    return len(before) == _PATIENCE and min(lately) > 0.99 * min(before) > _FEASIBLE


def _first_point(
    average: _SampleAverage, t: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Step off a start at which symmetry leaves the objective no slope to follow."""
    found = average(t := t.clip(lower, upper))
    assert found is not None
    if not found[1][0].any():
        moved = (t + 0.1 * np.cos(np.arange(len(t)))).clip(lower, upper)
        if (there := average(moved)) is not None:
            return moved, there
    return t, found
