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
    true: np.ndarray, paired: np.ndarray, many: np.ndarray, total: int, levels: np.ndarray
) -> Estimates:
    """Return the statistics of `true`, given an approximation at the same draws and at many others.

    The approximation is first fitted to the truth by a line, so that a useless one does no harm.
    The distribution is then that of `many`, plus that of `true`, minus that of `paired`.

    A row of `true` is NaN where its solve failed, and one of `paired` where that was foreseen.
    `many` are those of `total` draws for which it was not. The result is conditional on success,
    however wrong the foresight is.
    """
    solved, foreseen, count = np.isfinite(true[:, 0]), np.isfinite(paired[:, 0]), len(true)
    x, y = paired[solved & foreseen], true[solved & foreseen]
    centre, level = x.mean(axis=0), y.mean(axis=0)
    spread = np.square(x - centre).sum(axis=0)
    slope = ((x - centre) * (y - level)).sum(axis=0) / np.where(spread > 0, spread, 1.0)
    true, paired, many = true - level, slope * (paired - centre), slope * (many - centre)
    groups, weights = [many, true[solved], paired[foreseen]], np.array([count / total, 1, -1])
    weights /= weights @ [len(group) for group in groups]
    mean = weights @ [group.sum(axis=0) for group in groups]
    variance = weights @ [np.square(group - mean).sum(axis=0) for group in groups]
    misses = (np.nan_to_num(true - mean) - np.nan_to_num(paired - mean)).var(axis=0, ddof=2)
    error = np.sqrt(misses * count * weights[1] ** 2 + many.var(axis=0, ddof=1) / len(many))
    quantiles = _quantiles(groups, weights, levels)
    return Estimates(level + mean, np.maximum(variance, misses), level + quantiles, error)


def _quantiles(groups: list[np.ndarray], shares: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Invert a distribution function F in which each row has its group's share, which has a sign.

    F need not rise everywhere. The length of {F < level} inverts its rising rearrangement.
    """
    values = np.ascontiguousarray(np.vstack(groups).T)
    weights = np.repeat(shares, [len(group) for group in groups])
    order = np.argsort(values, axis=1)
    values, below = np.take_along_axis(values, order, axis=1), weights[order].cumsum(axis=1)[:, :-1]
    gaps = np.diff(values, axis=1)
    lengths = [gaps.sum(axis=1, where=below < level) for level in levels]
    return values[:, 0] + np.reshape(lengths, (len(levels), len(values)))
