"""A globalised Newton method that factors as seldom as it can."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from dinokit.data.model import SolveError
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.linear.interface import Factor

_SLOWEST_CONTRACTION = 0.4  # A factorization is kept while each step shrinks the error this much.
_SMALLEST_DAMPING = 1e-10
# A Newton step this small, relative to the state, can fail to contract only through rounding.
_ROUNDING_LEVEL = 1e-8


def newton(
    residual: Callable[[np.ndarray], np.ndarray],
    factorize: Callable[[np.ndarray], Factor],
    u: np.ndarray,
    settings: SolverSettings,
) -> np.ndarray:
    """Solve residual(u) = 0 from a first guess, or raise `SolveError`.

    Progress is measured by the correction |A^-1 F(u)| and not by |F(u)|, so the scaling of the
    equations plays no part. A step is damped until that measure falls (Deuflhard's natural
    monotonicity test). After a full step, Broyden updates reuse the factorization for as long as
    they converge fast.
    """
    r = residual(u)
    if not np.isfinite(r).all():
        raise SolveError(
            "The residual is not finite at the first guess. Check the parameter's range, or give "
            "the problem an `initial_guess`."
        )
    start, taken = _norm(u), 0

    def relative(step: np.ndarray) -> float:
        return _norm(step) / max(_norm(u), start, 1e-300)

    while True:
        factor = factorize(u)
        step = -factor.solve(r)
        if relative(step) <= settings.tolerance:
            return u + step
        if taken >= settings.max_steps:
            raise SolveError(
                f"Newton's method stopped at step {taken} with a correction of "
                f"{relative(step):.1e} (tolerance {settings.tolerance:.1e}). The correction was "
                "still falling: raise `max_steps`."
            )
        damping, size = 1.0, _norm(step)
        while True:
            r = residual(u + damping * step)
            correction = _correction(factor, r)
            if _norm(correction) <= (1 - damping / 4) * size:
                break
            if relative(step) <= _ROUNDING_LEVEL:
                return u
            curvature = _norm(correction - (1 - damping) * step) / (damping**2 * size)
            damping = min(damping / 2, max(damping / 10, 0.5 / curvature))
            if damping < _SMALLEST_DAMPING:
                raise SolveError(
                    f"Newton's method found no descent at step {taken + 1}. The problem may have "
                    "no solution at this parameter, or lack a boundary condition. If it has one, "
                    "give it a closer `initial_guess`."
                )
        u, taken, steps = u + damping * step, taken + 1, [step]

        while damping == 1.0 and (step := _broyden_step(steps, correction)).size:
            # Steps that go on shrinking at the slower of the last two rates add up to this error.
            sizes = [_norm(one) for one in (*steps[-2:], step)]
            rate = max(later / earlier for earlier, later in pairwise(sizes))
            if relative(step) * (rate / (1 - rate) if rate < 0.5 else 1.0) <= settings.tolerance:
                return u + step
            if taken >= settings.max_steps:
                break
            next_r = residual(u + step)
            next_correction = _correction(factor, next_r)
            if _norm(next_correction) >= _norm(correction):
                break
            u, r, correction, taken = u + step, next_r, next_correction, taken + 1
            steps.append(step)


def _correction(factor: Factor, r: np.ndarray) -> np.ndarray:
    return -factor.solve(r) if np.isfinite(r).all() else np.full_like(r, np.inf)


def _broyden_step(steps: list[np.ndarray], correction: np.ndarray) -> np.ndarray:
    """Return the next step of Broyden's good method, or an empty array if it has become slow."""
    step = correction.copy()
    for earlier, later in pairwise(steps):
        step += later * (_dot(earlier, step) / _dot(earlier, earlier))
    last = _dot(steps[-1], steps[-1])
    if _dot(step, step) > _SLOWEST_CONTRACTION**2 * last:
        return step[:0]
    return step / (1 - _dot(steps[-1], step) / last)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Take an inner product without BLAS, whose rounding can depend on where an array lies."""
    return float(np.einsum("i,i", a, b))


def _norm(a: np.ndarray) -> float:
    return math.sqrt(_dot(a, a))
