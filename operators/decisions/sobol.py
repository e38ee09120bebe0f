"""Estimates of Sobol indices from pairs of draws that exchange one input at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from dinokit.data import Prior
from dinokit.operators.decisions.features import Features
from dinokit.operators.decisions.groups import Group
from dinokit.operators.decisions.sampling import pieces, require_most, white_draws

REPLICATES = 8


class Sums(NamedTuple):
    """For each replicate and feature: sums over its usable pairs, about a common shift."""

    pairs: np.ndarray
    values: np.ndarray
    squares: np.ndarray
    crossed: np.ndarray
    """Of f(b) (f(a with the group of b) - f(a)), which is Saltelli's first-order estimator."""
    changes: np.ndarray
    changes_squared: np.ndarray
    """Jansen's estimator of the total effect is half of their mean."""

    def indices(self, pool: Any) -> np.ndarray:
        """Return (2, groups, pools): first-order and total, for the sums `pool` of features."""
        count, values, squares, crossed, changes, changes_squared = (own.sum(0) for own in self)
        mean = values / (2 * count)
        variance = pool @ (squares / (2 * count) - mean**2) * 2 * count / (2 * count - 1)
        effects = (crossed - mean * changes) @ pool.T, changes_squared @ pool.T / 2
        return np.array(effects) / count / np.where(variance > 0, variance, np.inf)

    def margins(self, pool: Any, confidence: float) -> np.ndarray:
        """Return the half-widths of the indices' intervals, by leaving out each replicate."""
        others = [
            Sums(*(np.delete(own, left_out, axis=0) for own in self)).indices(pool)
            for left_out in range(REPLICATES)
        ]
        quantile = scipy.stats.t.ppf((1 + confidence) / 2, REPLICATES - 1)
        return quantile * np.sqrt((REPLICATES - 1) * np.var(others, axis=0))


def exchange_sums(
    features: Features,
    prior: Prior,
    groups: Sequence[Group],
    pairs: int,
    rng: np.random.Generator,
    report: Callable[[int], object],
) -> Sums:
    """Evaluate `pairs` of draws in each replicate. Each is a Sobol sequence, scrambled anew."""
    width, shift, usable = sum(features.sizes), None, []
    shapes = [(), (width,), (width,), *[(len(groups), width)] * 3]
    sums = Sums(*(np.zeros((REPLICATES, *shape)) for shape in shapes))
    for replicate in range(REPLICATES):
        draw = white_draws(2 * prior.size, rng)
        for some in pieces(pairs, max(prior.dimension, width * len(groups)), most=features.at_once):
            white = draw(some.stop - some.start)
            a, b = prior.from_white(white[:, 0::2]), prior.from_white(white[:, 1::2])
            every = np.array(list(features.exchanged(a, b, groups)))
            usable.append(np.isfinite(every).all(axis=(0, 2)))
            if (every := every[:, usable[-1]]).size:
                shift = every[0, 0] if shift is None else shift
                both, changes = every[:2] - shift, every[2:] - every[0]
                terms = [len(both[0]), both.sum(axis=(0, 1)), np.square(both).sum(axis=(0, 1))]
                terms += [own.sum(axis=1) for own in (both[1] * changes, changes, changes**2)]
                for total, term in zip(sums, terms, strict=True):
                    total[replicate] += term
            report(replicate * pairs + some.stop)
    require_most(np.concatenate(usable), "among the prior's draws")
    return sums
