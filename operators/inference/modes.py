"""The separate maxima of a posterior, found from starts that are spread over the prior."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dinokit.operators.inference.curvature import Spectrum, spectrum
from dinokit.operators.inference.gauss_newton import (
    ConvergenceError,
    Minimum,
    gauss_newton,
    sinks_below,
)
from dinokit.operators.inference.misfit import Misfit, costs

_NEGLIGIBLE = math.log(1e-5)
_HOPELESS = 200.0  # No width makes up for so much more cost.
_MOST_MODES, _STARTS_FOR_EACH, _NEIGHBOURS = 64, 8, 2
_LOWEST_BARRIER, _HIGHEST_BARRIER = 0.1, 2.0


class Effort(NamedTuple):
    """How hard a search tries, which depends on what one evaluation costs."""

    tolerance: float
    starts: int
    starts_for_chains: int
    scouts: int
    """The draws from the prior for each start, among which the likeliest become starts too."""
    checks: int
    """The draws on which a mode's Gaussian is compared with the posterior."""


class Mode:
    """A minimum `at` of the cost, with the Gaussian that has its Gauss-Newton Hessian."""

    def __init__(self, at: Minimum, hessian: Spectrum) -> None:
        self.at, self.x, self.spectrum, self.arrivals = at, at.x, hessian, 1
        self.log_mass = -at.cost - float(np.log1p(hessian.eigenvalues).sum()) / 2

    def distance(self, x: np.ndarray) -> float:
        """Return how many of the Gaussian's standard deviations a point is away."""
        values, directions = self.spectrum
        offset = x - self.x
        return math.sqrt(offset @ offset + values @ np.square(directions @ offset))

    def hessian_times(self, vector: np.ndarray) -> np.ndarray:
        """Apply the inverse of the Gaussian's covariance."""
        values, directions = self.spectrum
        return vector + (directions @ vector * values) @ directions

    def scatter(self, white: np.ndarray) -> np.ndarray:
        """Turn rows of white noise into departures from the mode under the Gaussian."""
        values, directions = self.spectrum
        return white - (white @ directions.T * (1 - (1 + values) ** -0.5)) @ directions


def weights_of(modes: list[Mode]) -> np.ndarray:
    """Return the probability of each mode, by Laplace's approximation."""
    masses = np.array([mode.log_mass for mode in modes])
    return (shares := np.exp(masses - masses.max())) / shares.sum()


def allot(modes: list[Mode], count: int) -> np.ndarray:
    """Return the mode of each of so many draws, in proportion to the weights."""
    return np.searchsorted(weights_of(modes).cumsum()[:-1], (np.arange(count) + 0.5) / count)


def spread_starts(misfit: Misfit, scouts: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the prior's centre, and then by turns an opposite pair of its draws and a scout.

    Pairs reach the modes that have wide basins. The scouts that fit best reach the heavy ones.
    """
    yield np.zeros(size := misfit.space.size)
    draws = rng.standard_normal((scouts, size))
    fits = costs(misfit, draws) - np.square(draws).sum(axis=1) / 2
    for scout in itertools.cycle(draws[np.argsort(fits)]):
        yield (x := rng.standard_normal(size))
        yield -x
        yield scout


class Search:
    """Collects the minima of one misfit, by Gauss-Newton from any number of starts."""

    def __init__(
        self,
        misfit: Misfit,
        rng: np.random.Generator,
        *,
        tolerance: float,
        max_steps: int,
        rank: int | None,
    ) -> None:
        self.misfit, self._rng, self._rank = misfit, rng, rank
        self._tolerance, self._max_steps = tolerance, max_steps
        self._found: list[Mode] = []
        self._failures: list[ConvergenceError] = []
        self.starts = self.steps = 0

    def run(self, starts: Iterable[np.ndarray], fewest: int, most: int, steps: float) -> None:
        """Try `fewest` starts, and more if there are several modes, until each is found often.

        No start is added once the search has taken so many `steps`.
        """
        for number, x in enumerate(itertools.islice(starts, most), 1):
            self._descend(x)
            if self.steps > steps:
                return
            if number >= fewest and self._found:
                arrivals = [mode.arrivals for mode in self._weighty()]
                is_enough = min(arrivals) > 1 and number >= _STARTS_FOR_EACH * len(arrivals)
                if len(arrivals) == 1 or is_enough or len(arrivals) >= _MOST_MODES:
                    return

    def modes(self, *, strict: bool) -> list[Mode]:
        """Return the modes that matter, the one with the lowest cost first.

        If a start that did not converge got lowest, this raises, or else takes it for a mode.
        """
        lowest = min((mode.at.cost for mode in self._found), default=math.inf)
        failure = min(self._failures, key=lambda error: error.cost, default=None)
        if failure is not None and (not self._found or failure.cost < lowest - 1):
            if strict or failure.at is None:
                raise failure
            self._add(failure.at)
        return self._weighty()

    def _descend(self, x: np.ndarray) -> None:
        self.starts += 1
        try:
            at = gauss_newton(
                self.misfit,
                x,
                tolerance=self._tolerance,
                max_steps=self._max_steps,
                is_known=lambda x, cost: self._near(x, cost) is not None,
            )
        except ConvergenceError as error:
            self._failures.append(error)
            self.steps += 0 if error.at is None else error.at.steps
            return
        self.steps += at.steps
        if (mode := self._near(at.x, at.cost)) is not None:
            mode.arrivals += 1
        elif at.cost < min((m.at.cost for m in self._found), default=math.inf) + _HOPELESS:
            self._add(at)

    def _add(self, at: Minimum) -> None:
        """Minima with no real barrier between them are one mode, which the lowest stands for."""
        new = Mode(at, spectrum(at.sensitivity, self._rank, self._rng))
        nearest = sorted(self._found, key=lambda mode: new.distance(mode.x))[:_NEIGHBOURS]
        group = [new, *(mode for mode in nearest if not self._is_separate(new, mode))]
        lowest = min(group, key=lambda mode: mode.at.cost)
        lowest.arrivals = sum(mode.arrivals for mode in group)
        self._found = [*(mode for mode in self._found if mode not in group), lowest]

    def _near(self, x: np.ndarray, cost: float) -> Mode | None:
        level = (m for m in self._found if -_LOWEST_BARRIER < cost - m.at.cost < 1)
        return next((mode for mode in level if mode.distance(x) < 1), None)

    def _weighty(self) -> list[Mode]:
        first, *others = sorted(self._found, key=lambda mode: mode.at.cost)
        least = max(mode.log_mass for mode in self._found) + _NEGLIGIBLE
        return [first, *(mode for mode in others if mode.log_mass > least)]

    def _is_separate(self, one: Mode, other: Mode) -> bool:
        """Whether the cost rises on the way down from the higher. From a saddle it does not.

        A posterior in many dimensions has dips that chains never notice, so it needs more rise.
        """
        high, low = sorted((one, other), key=lambda mode: -mode.at.cost)
        informed = int(np.sum(low.spectrum.eigenvalues > 1))
        limit = high.at.cost + min(_HIGHEST_BARRIER, _LOWEST_BARRIER * max(1, informed))
        chord = low.x - high.x
        normal = sum(m.hessian_times(chord) for m in (high, low))
        shares = 0.5, 0.3, 0.7, min(0.1, 1 / max(1.0, high.distance(low.x)))
        points = (high.x + share * chord for share in shares)
        return not all(sinks_below(self.misfit, x, normal, limit) for x in points)
