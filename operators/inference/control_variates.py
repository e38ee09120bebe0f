"""Statistics of each column of samples, alone or with the help of a cheap approximation."""

from typing import NamedTuple

import numpy as np


class Estimates(NamedTuple):
    """The last axis of each array runs over the columns."""

    mean: np.ndarray
    variance: np.ndarray
    quantiles: np.ndarray
    standard_error: np.ndarray


def plain(values: np.ndarray, levels: np.ndarray) -> Estimates:
    """Return the statistics of the rows of `values`."""
    variance = values.var(axis=0, ddof=1)
    quantiles = np.quantile(values, levels, axis=0)
    return Estimates(values.mean(axis=0), variance, quantiles, np.sqrt(variance / len(values)))


def controlled(
    true: np.ndarray, paired: np.ndarray, many: np.ndarray, levels: np.ndarray
) -> Estimates:
    """Return the statistics of `true`, given an approximation at the same draws and at many others.

    The approximation is first fitted to the truth by a line, so that a useless one does no harm.
    Each estimate is then that of `many`, plus that of `true`, minus that of `paired`.
    """
    centre, mean = paired.mean(axis=0), true.mean(axis=0)
    spread = np.square(paired - centre).sum(axis=0)
    slope = ((paired - centre) * (true - mean)).sum(axis=0) / np.where(spread > 0, spread, 1.0)
    paired, many = mean + slope * (paired - centre), mean + slope * (many - centre)
    unexplained, explained = (true - paired).var(axis=0, ddof=2), many.var(axis=0, ddof=1)
    error = np.sqrt(unexplained / len(true) + explained / len(many))
    quantiles = _quantiles([many, true, paired], [1, 1, -1], levels)
    return Estimates(many.mean(axis=0), explained + unexplained, quantiles, error)


def _quantiles(groups: list[np.ndarray], signs: list[int], levels: np.ndarray) -> np.ndarray:
    """Invert a signed sum F of empirical distribution functions.

    F need not rise everywhere. The length of {F < level} inverts its rising rearrangement.
    """
    values = np.ascontiguousarray(np.vstack(groups).T)
    weights = np.concatenate(
        [np.full(len(g), s / len(g)) for g, s in zip(groups, signs, strict=True)]
    )
    order = np.argsort(values, axis=1)
    values, below = np.take_along_axis(values, order, axis=1), weights[order].cumsum(axis=1)[:, :-1]
    gaps = np.diff(values, axis=1)
    lengths = [gaps.sum(axis=1, where=below < level) for level in levels]
    return values[:, 0] + np.reshape(lengths, (len(levels), len(values)))
