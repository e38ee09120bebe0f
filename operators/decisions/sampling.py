"""Draws of white noise, and what is done about samples that have no solution."""

import logging
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import scipy

from dinokit.data import DinokitError

_log = logging.getLogger(__name__)
_NUMBERS_AT_ONCE, _MOST_SOBOL = 2**21, 512


def white_draws(size: int, rng: np.random.Generator) -> Callable[[int], np.ndarray]:
    """Return a function that gives the next so many rows of white noise.

    Unless they are long, they come from a scrambled Sobol sequence, which covers the space evenly.
    """
    if size > _MOST_SOBOL:
        return lambda count: rng.standard_normal((count, size))
    sequence = scipy.stats.qmc.Sobol(size, rng=rng)

    def draw(count: int) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # That it is best at powers of 2.
            return scipy.special.ndtri(sequence.random(count) + 2.0 ** -(sequence.bits + 1))

    return draw


def pieces(count: int, width: int, *, most: int = 512) -> Iterator[slice]:
    """Split rows of so many numbers into pieces that stay small."""
    step = max(1, min(most, _NUMBERS_AT_ONCE // width))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def usable_rows(values: np.ndarray, where: str) -> np.ndarray:
    """Return a mask of the rows that are finite, which must be most."""
    return require_most(np.isfinite(values).all(axis=1), where)


def require_most(usable: np.ndarray, where: str) -> np.ndarray:
    """Return the mask of usable samples. Warn if any is not, and raise if most are not."""
    if usable.mean() <= 0.5:
        raise DinokitError(
            f"Only {usable.sum()} of {len(usable)} samples have a solution with finite values "
            f"{where}. Check the problem with `dinokit check`, and any function of your own."
        )
    if not usable.all():
        _log.warning(
            "Warning: %d of %d samples have no solution with finite values %s. They are left out, "
            "which may bias the result.",
            *((~usable).sum(), len(usable), where),
        )
    return usable
