"""Measures of risk, each one number for the distribution of an objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dinokit.data import InputError
from dinokit.data.support.settings import unknown_name

_BLUR = 0.3  # The half-width of the band of levels that smooths a quantile, as a share of the tail.


class Risk(Protocol):
    """A measure that can be minimized over samples, and estimated from fresh ones."""

    @property
    def level(self) -> float:
        """The level of the quantile that `scores` needs."""

    def smoothed(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the risk of equally likely values, and its derivative by each."""

    def scores(self, values: np.ndarray, mean: float, quantile: float) -> np.ndarray:
        """Return numbers whose mean estimates the risk, and whose spread gives its error."""


@dataclass(frozen=True)
class MeanVariance:
    """The mean plus `weight` times the variance."""

    weight: float = 0.0
    level = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise InputError(f"The variance's weight is {self.weight:g}. It must be 0 or more.")

    def smoothed(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        mean = values.mean()
        slopes = (1 + 2 * self.weight * (values - mean)) / len(values)
        return float(mean + self.weight * values.var()), slopes

    def scores(self, values: np.ndarray, mean: float, quantile: float) -> np.ndarray:
        return values + self.weight * np.square(values - mean)


@dataclass(frozen=True)
class CVaR:
    """The conditional value at risk: the mean of the values above their quantile at `level`.

    It is smoothed by an average over nearby levels. That needs no width in the objective's unit,
    keeps it convex, and leaves all but the worst samples without a derivative.
    """

    level: float

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise InputError(f"The level of CVaR is {self.level:g}. It must lie between 0 and 1.")

    def smoothed(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        return _by_rank(values, _band(self.level, len(values)).cumsum())

    def scores(self, values: np.ndarray, mean: float, quantile: float) -> np.ndarray:
        return quantile + (values - quantile).clip(min=0) / (1 - self.level)


@dataclass(frozen=True)
class Chance:
    """The constraint that values are at most 0, with the probability `level`.

    It holds where their quantile at that level, which is what `smoothed` gives, is at most 0.
    """

    level: float

    def smoothed(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        return _by_rank(values, _band(self.level, len(values)))

    def scores(self, values: np.ndarray, mean: float, quantile: float) -> np.ndarray:
        return (values <= 0).astype(np.float64)


_RISKS: dict[str, tuple[Callable[..., Risk], str]] = {
    "mean": (MeanVariance, "mean"),
    "mean-variance": (MeanVariance, "mean-variance:WEIGHT"),
    "cvar": (CVaR, "cvar:LEVEL"),
}


def named_risk(text: str) -> Risk:
    """Return the measure that text such as "cvar:0.95" names."""
    name, *words = (word.strip() for word in text.lower().split(":"))
    if name not in _RISKS:
        raise unknown_name("risk", name, [form for _, form in _RISKS.values()])
    kind, form = _RISKS[name]
    try:
        numbers = [float(word) for word, _ in zip(words, form.split(":")[1:], strict=True)]
    except ValueError:
        raise InputError(f"Write the risk {text!r} as {form}, as in cvar:0.95.") from None
    return kind(*numbers)


def _band(level: float, count: int) -> np.ndarray:
    """Return the weight of each rank in a triangle around a level."""
    reach = max(_BLUR * min(level, 1 - level), 1 / count)
    return (1 - np.abs((np.arange(count) + 0.5) / count - level) / reach).clip(min=0)


def _by_rank(values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Average the sorted values with these weights. Equal values share theirs."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    shares = np.add.reduceat(weights, counts.cumsum() - counts) / counts / weights.sum()
    return float(shares[group] @ values), shares[group]
