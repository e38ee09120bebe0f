"""Armijo backtracking that still works once changes in the loss are lost to rounding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..arguments import require


class Evaluation(Protocol):
    @property
    def x(self) -> Tensor: ...

    @property
    def value(self) -> float: ...

    @property
    def gradient(self) -> Tensor: ...


E = TypeVar("E", bound=Evaluation)


@dataclass(frozen=True, kw_only=True)
class Armijo:
    """Try t = 1, factor, factor^2, ... until f(x + t p) <= f(x) + slope t <g, p>.

    >>> import torch
    >>> from dinokit.optim import minimize
    >>> search = Armijo(slope=0.3, factor=0.8)
    >>> minimize(lambda x: x.cosh().sum(), torch.ones(2), line_search=search).converged
    True
    """

    slope: float = 0.1
    factor: float = 0.5

    def __post_init__(self) -> None:
        require("slope", self.slope, 0 < self.slope < 0.5, "in (0, 0.5)")
        require("factor", self.factor, 0 < self.factor < 1, "in (0, 1)")

    def search(
        self, start: Evaluation, direction: Tensor, trial: Callable[[float], E], precision: float
    ) -> tuple[float, E] | None:
        """Return the step length and the point there, or None if no step that moves x will do.

        `precision` is the relative rounding error of a value. Where the values differ by little
        more, their difference is taken from the slopes at both ends by the trapezoidal rule.
        """
        initial = float(start.gradient @ direction)
        noise = 64 * precision * abs(start.value)
        length = 1.0
        while initial < 0 and length > 1e-30:
            point = trial(length)
            if torch.equal(point.x, start.x):
                break
            change = point.value - start.value
            if abs(change) <= noise and -length * initial <= 16 * noise:
                final = float(point.gradient @ direction)
                if length < 1 and abs(final - initial) < -1e-3 * initial:
                    # Longer steps failed, and this one changes neither the value nor the slope.
                    break
                change = length * (initial + final) / 2
            if math.isfinite(change) and change <= self.slope * length * initial:
                return length, point
            length *= self.factor
        return None


def check_line_search(rule: object) -> None:
    require("line_search", rule, rule is None or isinstance(rule, Armijo), "an `Armijo()` or None")
