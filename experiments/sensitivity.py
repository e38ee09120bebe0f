"""What a sweep over learning rates says of each optimizer."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from dinokit.data.support.figures import finish
from dinokit.experiments.sweep import Trial, grouped


def capped(trial: Trial, metric: str) -> float:
    """Return a trial's final metric, or its first if it diverged or rose. Lower is better."""
    start, final = trial[f"first_{metric}"], trial[metric]
    return start if final is None else min(start, final)


def by_rate(trials: Sequence[Trial], metric: str) -> dict[float, float]:
    """Return one optimizer's capped metric at each rate, as the mean over the seeds."""
    groups = sorted(grouped(trials, "lr").items())
    return {lr: statistics.fmean(capped(trial, metric) for trial in seeds) for lr, seeds in groups}


def sensitivity(curve: Mapping[float, float]) -> float:
    """Return the mean over the rates of the metric's excess over its best."""
    return statistics.fmean(curve.values()) - min(curve.values())


def best_rate(curve: Mapping[float, float]) -> float:
    return min(curve, key=curve.__getitem__)


def good_rates(curve: Mapping[float, float], allowance: float) -> str:
    """Name the unbroken range of rates round the best whose metric is within `allowance` of it."""
    rates, best = sorted(curve), best_rate(curve)
    low = high = rates.index(best)
    while low > 0 and curve[rates[low - 1]] <= curve[best] + allowance:
        low -= 1
    while high + 1 < len(rates) and curve[rates[high + 1]] <= curve[best] + allowance:
        high += 1
    return f"{rates[low]:g} to {rates[high]:g}"


def draw_curves(axes: Any, curves: Mapping[str, Mapping[float, float]], **properties: Any) -> None:
    """Draw each optimizer's metric against the learning rate."""
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), "o-", markersize=3, label=label)
    finish(axes, xscale="log", xlabel="learning rate", **properties)
