"""Bringing a surrogate's misfit closer to the true one, so that more proposals are accepted."""

from typing import NamedTuple

import numpy as np

from dinokit.operators.inference.gauss_newton import Minimum
from dinokit.operators.inference.misfit import SurrogateMisfit

_DEVIATIONS_IN_A_MEDIAN = 1.48


class Corrected(NamedTuple):
    """A surrogate's misfit, and how far its residual stays from the true one."""

    misfit: SurrogateMisfit
    gap: float
    """The median length of the difference, in standard deviations of the noise. Where the misfit's
    error varies by more than that, it is that spread. At 1, half of the proposals pass."""


def correct(misfit: SurrogateMisfit, at: Minimum, white: np.ndarray, q: np.ndarray) -> Corrected:
    """Fit r + offset + share * linear x to the true outputs q of some rows of white noise.

    `linear` is the error of dr/dx at the true MAP point `at`. All of it mends a surrogate that is
    wrong in the same way everywhere, and harms one whose errors change over the posterior.
    """
    solved, space = np.isfinite(q).all(axis=1), misfit.space
    x = space.components(np.vstack([at.x, white[solved]]))
    true = np.array([misfit.likelihood.residual(row) for row in (at.outputs, *q[solved])])
    errors = true - misfit.residuals(x)
    if (usable := np.isfinite(errors).all(axis=1)).sum() < 3:
        return Corrected(misfit, np.inf)
    x, errors, linear = x[usable], errors[usable], None
    if isinstance(at.sensitivity, np.ndarray) and usable[0] and space.prior.is_smooth:
        linear = space.components(at.sensitivity) - misfit.sensitivity(x[0])
        terms = (x - x.mean(axis=0)) @ linear.T
        linear *= np.clip(np.vdot(terms, errors) / max(np.vdot(terms, terms), 1e-300), 0, 1)
        errors = errors - x @ linear.T
    offset = np.median(errors, axis=0)
    left = errors - offset
    misses = (left * (true[usable] - left / 2)).sum(axis=1)
    spread = _DEVIATIONS_IN_A_MEDIAN * np.median(np.abs(misses - np.median(misses)))
    gap = float(max(spread, np.median(np.linalg.norm(left, axis=1))))
    return Corrected(misfit.corrected(offset, linear), gap)
