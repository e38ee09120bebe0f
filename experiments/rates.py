"""Fitting rates of convergence."""

from collections.abc import Sequence

import numpy as np

Numbers = Sequence[float] | np.ndarray


def exponent(x: Numbers, y: Numbers) -> float | None:
    """Return the p of the best fit y = a x^p, or None if there are fewer than three points."""
    if len(set(x)) < 3:
        return None
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def spaced(last: int, count: int) -> list[int]:
    """Return up to `count` whole numbers from 1 to `last`, evenly on a logarithmic axis."""
    return np.unique(np.geomspace(1, last, count).round().astype(int)).tolist()
