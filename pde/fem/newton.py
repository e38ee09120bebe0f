"""A globalised Newton method that factors as seldom as it can, and works in any units."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from dinokit.data.model import SolveError
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.tangent import Tangent
from dinokit.pde.linear.sharing import Sharing

_SLOWEST_CONTRACTION = 0.4  # A factorization is kept while each step shrinks the error this much.
_BORROWED_CONTRACTION = 0.1  # The same for the first step with that of another problem.
_SMALLEST_DAMPING = 1e-10
# A Newton step this small, relative to the state, can fail to contract only through rounding.
_ROUNDING_LEVEL = 1e-8
_NOTHING = 1e-14  # A solution this far below the first guess is zero.
_ROUNDING_MARGIN = 30.0

type Residual = Callable[[np.ndarray], np.ndarray]


def newton(
    residual: Residual,
    factorize: Callable[[np.ndarray], Tangent],
    u: np.ndarray,
    settings: SolverSettings,
    sharing: Sharing,
    borrowed: Tangent | None = None,
) -> tuple[np.ndarray, Tangent]:
    """Solve residual(u) = 0 from a first guess, and return u and the last tangent that served.

    Progress is measured by the correction A^-1 F(u) and not by F(u), so the units of the equations
    play no part. Each group of unknowns is measured against its own size, so theirs play none
    either. A step is damped until that measure falls (Deuflhard's natural monotonicity test). After
    a full step, Broyden updates reuse the factorization for as long as they converge fast. The
    `borrowed` tangent of a nearby problem is tried first. Raises `SolveError`.
    """
    r = residual(u)
    if not sharing.is_finite(r):
        raise SolveError(
            "The residual is not finite at the first guess. Check the parameter's range, or give "
            "the problem an `initial_guess`."
        )
    iteration = _Iteration(residual, u, r, settings)
    with np.errstate(over="ignore", invalid="ignore"):
        if borrowed is not None and iteration.converges_with(borrowed, is_fresh=False):
            tangent = borrowed
        else:
            while not iteration.converges_with(tangent := factorize(iteration.u), is_fresh=True):
                pass
        tangent.require_regular()
    return iteration.u, tangent


def solve_together(
    tangent: Tangent, residuals: np.ndarray, settings: SolverSettings
) -> tuple[np.ndarray, bool]:
    """Solve A x + r = 0 for each row r, and say whether the solutions meet the tolerance.

    That is judged by the correction to one random mix of them, in which each has a like size.
    """
    unknowns, factor = tangent.unknowns, tangent.factor
    if not unknowns.sharing.is_finite(residuals):
        return np.zeros_like(residuals), False
    if len(residuals) == 1:
        rows = (x := -factor.solve(r := residuals[0]))[None]
    else:
        rows = np.negative(factor.solve_and_apply(unknowns.identity, residuals.T).T, order="C")
        sizes = np.array([unknowns.norms(x) for x in rows])
        sizes = (sizes / (sizes.max(axis=0) + 1e-300)).max(axis=1)
        weights = np.random.default_rng(0).uniform(1, 2, len(rows)) / np.where(sizes > 0, sizes, 1)
        x, r = (np.einsum("k,ki->i", weights, own) for own in (rows, residuals))
    if not unknowns.sharing.is_finite(x):
        return np.zeros_like(residuals), False
    step = factor.solve(r + unknowns.product(tangent.matrix, x))
    is_solved = (unknowns.norms(step) <= settings.tolerance * unknowns.norms(x)).all()
    return rows - step if len(rows) == 1 and is_solved else rows, bool(is_solved)


class _Iteration:
    """The iterate `u` with its residual, and the scales in which steps from it are measured."""

    def __init__(
        self, residual: Residual, u: np.ndarray, r: np.ndarray, settings: SolverSettings
    ) -> None:
        self._residual, self._settings = residual, settings
        self._start, self.u, self._r, self._taken = u, u, r, 0

    def converges_with(self, tangent: Tangent, *, is_fresh: bool) -> bool:
        """Take all steps that one factorization is good for, and say whether they reach the end."""
        self._tangent, self._norms = tangent, tangent.unknowns.norms
        tolerance, step = self._settings.tolerance, self._correction(self._r)
        self._nothing = _NOTHING * self._norms(self._start) + 1e-300
        self._floor = self._nothing
        unknowns = tangent.unknowns
        if (unknowns.group_count > 1 or unknowns.has_means) and unknowns.sharing.is_finite(step):
            # A group whose solution is zero holds only the rounding of the others, or that of a
            # load which a zero mean takes away.
            rounding = _ROUNDING_MARGIN * tangent.rounding(self.u + step, self._r)
            self._floor = np.maximum(self._floor, rounding / tolerance)
        if self._relative(step) <= tolerance:
            self.u = self.u + step
            return True
        if self._taken >= self._settings.max_steps:
            raise self._failure(
                f"stopped at step {self._taken} with a correction of {self._relative(step):.1e} "
                f"(tolerance {tolerance:.1e}). The correction was still falling: raise `max_steps`."
            )
        self._weigh(np.maximum(self._sizes(), self._norms(self.u + step)))
        damping = 1.0
        while True:
            correction = self._correction(r := self._residual(self.u + damping * step))
            bound = 1 - damping / 4 if is_fresh else _BORROWED_CONTRACTION
            if self._norm(correction) <= bound * self._norm(step):
                break
            if not is_fresh:
                return False
            if self._is_rounding(step):
                return True
            if damping == 1 and self._is_driven(step, correction):
                break
            damping = self._lower(damping, step, correction)
        self.u, self._r, self._taken = self.u + damping * step, r, self._taken + 1
        return damping == 1 and self._converges_by_updates([step], correction)

    def _converges_by_updates(self, steps: list[np.ndarray], correction: np.ndarray) -> bool:
        lengths, left = [self._norm(steps[0])], self._norm(correction)
        while (step := self._broyden_step(steps, lengths, correction)) is not None:
            # Steps that go on shrinking at the slower of the last two rates add up to this error.
            lengths.append(self._norm(step))
            rate = max(later / earlier for earlier, later in pairwise(lengths[-3:]))
            error = self._relative(step) * (rate / (1 - rate) if rate < 0.5 else 1.0)
            if error <= self._settings.tolerance:
                self.u = self.u + step
                return True
            if self._taken >= self._settings.max_steps:
                break
            correction = self._correction(r := self._residual(u := self.u + step))
            if not (next_left := self._norm(correction)) < left:
                break
            self.u, self._r, self._taken, left = u, r, self._taken + 1, next_left
            steps.append(step)
        return False

    def _broyden_step(
        self, steps: list[np.ndarray], lengths: list[float], correction: np.ndarray
    ) -> np.ndarray | None:
        """Return the next step of Broyden's good method, unless it has become slow."""
        step = correction.copy()
        for (earlier, later), length in zip(pairwise(steps), lengths, strict=False):
            step += later * (self._dot(earlier, step) / length**2)
        if not self._norm(step) <= _SLOWEST_CONTRACTION * lengths[-1]:
            return None
        return step / (1 - self._dot(steps[-1], step) / lengths[-1] ** 2)

    def _lower(self, damping: float, step: np.ndarray, correction: np.ndarray) -> float:
        curvature = self._norm(correction - (1 - damping) * step) / (damping**2 * self._norm(step))
        best = 0.5 / curvature if curvature > 0 else 0.0
        if (damping := min(damping / 2, max(damping / 10, best))) < _SMALLEST_DAMPING:
            raise self._failure(
                f"found no descent at step {self._taken + 1}. The problem may have no solution at "
                "this parameter. If it has one, give it a closer `initial_guess`."
            )
        return damping

    def _is_driven(self, step: np.ndarray, correction: np.ndarray) -> bool:
        """Whether a step fails the test only for groups that the others' move is yet to set going.

        The heat of a current is one: it is zero, with no step, until the current flows.
        """
        late = self._norms(correction) > self._scales
        if late.all() or not late.any():
            return False
        own = step * late[self._tangent.unknowns.groups]
        induced = self._norms(self._correction(self._residual(self.u + (step - own))) - own)
        if not np.isfinite(induced).all():
            return False
        self._weigh(np.maximum(self._scales, 4 * late * induced))
        return self._norm(correction) <= 0.75 * self._norm(step)

    def _is_rounding(self, step: np.ndarray) -> bool:
        level = np.maximum(_ROUNDING_LEVEL * self._sizes(), self._nothing)
        return bool((self._norms(step) <= level).all())

    def _failure(self, words: str) -> SolveError:
        self._tangent.require_regular()
        return SolveError(f"Newton's method {words}")

    def _correction(self, r: np.ndarray) -> np.ndarray:
        is_finite = self._tangent.unknowns.sharing.is_finite(r)
        return -self._tangent.factor.solve(r) if is_finite else np.full_like(r, np.inf)

    def _sizes(self) -> np.ndarray:
        return np.maximum(self._norms(self.u), self._floor)

    def _relative(self, step: np.ndarray) -> float:
        return float((self._norms(step) / self._sizes()).max())

    def _weigh(self, scales: np.ndarray) -> None:
        self._scales = scales
        self._weights = (1 / scales)[self._tangent.unknowns.groups] if len(scales) > 1 else None

    def _dot(self, a: np.ndarray, b: np.ndarray) -> float:
        if self._weights is not None:
            a, b = a * self._weights, b * self._weights
        return self._tangent.unknowns.dot(a, b)

    def _norm(self, a: np.ndarray) -> float:
        return math.sqrt(self._dot(a, a))
