"""Reaching a hard problem from an easy one, in steps that Newton's method can take."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from dolfinx import fem

from dinokit.data import InputError
from dinokit.data.model import SolveError
from dinokit.pde.fem.known_values import holding, is_among
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.spaces import as_numbers
from dinokit.pde.fem.tangent import Tangent

_FIRST_STEP, _SHORTEST_STEP, _MOST_STEPS = 0.25, 1e-4, 500
_ON_THE_WAY = {"tolerance": 1e-5, "max_steps": 30}

type Solve = Callable[[np.ndarray, np.ndarray | None, SolverSettings], tuple[np.ndarray, Tangent]]
"""Takes m, a first guess if there is one, and settings."""


class Continuation:
    """A path from the `easy` values of some constants and parts of m to their true values.

    It is geometric where both ends have one sign, as for a viscosity, and straight elsewhere.
    """

    def __init__(self, easy: Any, parameters: Parameters, arrays: list[np.ndarray]) -> None:
        """`arrays` are those of the constants that the equations hold."""
        if not isinstance(easy, Mapping) or not easy:
            raise InputError(
                "`continuation` must give an easy value for a fem.Constant or for a part of the "
                "parameter, as in {load: 0.0}."
            )
        self._constants: list[tuple[np.ndarray, np.ndarray]] = []
        self._parts: list[tuple[slice, np.ndarray]] = []
        for key, value in easy.items():
            if isinstance(key, str):
                slot = parameters.slot(key)
                self._parts.append((slot.entries, _like(np.empty(slot.placed.size), value)))
            elif isinstance(key, fem.Constant) and is_among(key.value, arrays):
                self._constants.append((key.value, _like(key.value, value)))
            else:
                raise InputError(
                    "A key of `continuation` must be the name of a part, or a fem.Constant that "
                    "the residual or a boundary value holds."
                )

    @property
    def easy_values(self) -> list[np.ndarray]:
        """Those of the constants, and then those of the parts."""
        return [easy for _, easy in (*self._constants, *self._parts)]

    def follow(
        self, solve: Solve, m: np.ndarray, settings: SolverSettings
    ) -> tuple[np.ndarray, Tangent]:
        """Return the result of `solve` at the path's end, or raise `SolveError`.

        Each step starts on the line through the last two solutions. Its length is halved if it
        fails, and doubled after two that did not.
        """
        loose = settings.replace(**_ON_THE_WAY)
        try:
            with self._at(0.0, m) as easy:
                x = solve(easy, None, loose.replace(max_steps=settings.max_steps))[0]
        except SolveError as error:
            raise SolveError(f"The easy values of `continuation` fail too. {error}") from error
        done, step, slope, has_failed = 0.0, _FIRST_STEP, np.zeros_like(x), False
        for _ in range(_MOST_STEPS):
            goal = min(1.0, done + step)
            try:
                with self._at(goal, m) as between:
                    found = solve(between, x + (goal - done) * slope, loose)[0]
            except SolveError:
                step, has_failed = (goal - done) / 2, True
                if step < _SHORTEST_STEP:
                    break
                continue
            if goal == 1.0:
                return solve(m, found, settings)
            x, slope, done = found, (found - x) / (goal - done), goal
            step, has_failed = step * (1 if has_failed else 2), False
        with self._at(done, m) as between:
            reached = [
                *(now for now, _ in self._constants),
                *(between[at] for at, _ in self._parts),
            ]
            values = ", ".join(f"{own.flat[np.abs(own).argmax()]:.4g}" for own in reached)
        raise SolveError(
            f"Newton's method failed, and continuation got no further than the value {values}, "
            f"{done:.0%} of the way. The solution may end or turn back there, as in buckling."
        )

    @contextmanager
    def _at(self, share: float, m: np.ndarray) -> Iterator[np.ndarray]:
        """Set the constants for a while, and yield the parameter."""
        m = m.copy()
        for entries, easy in self._parts:
            m[entries] = _between(easy, m[entries], share)
        with holding([(now, _between(easy, now, share)) for now, easy in self._constants]):
            yield m


def _like(array: np.ndarray, value: Any) -> np.ndarray:
    try:
        easy = np.broadcast_to(as_numbers(value, array.dtype), array.shape).copy()
    except TypeError, ValueError:
        easy = np.full(1, np.nan)
    if not np.isfinite(easy).all():
        raise InputError(
            f"An easy value of `continuation` must be one finite number, or have the shape "
            f"{array.shape}, not {value!r:.60}."
        )
    return easy


def _between(easy: np.ndarray, hard: np.ndarray, share: float) -> np.ndarray:
    if np.isrealobj(hard) and (np.sign(easy) * np.sign(hard) > 0).all():
        return easy * (hard / easy) ** share
    return easy + share * (hard - easy)
