"""Stepping through time at one parameter, and the derivative of each step."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data.model import SolveError
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.state_values import Affine, affine_value
from dinokit.pde.fem.tangent import Tangent
from dinokit.pde.fem.transient.checkpoints import Window
from dinokit.pde.fem.transient.schemes import Scheme, Weights, backward_euler
from dinokit.pde.fem.transient.steps import Step, StepEquations
from dinokit.pde.linear.interface import Factor, numbered

_RECENT = 3


@dataclass(frozen=True, eq=False)
class Setup:
    """What the runs at all parameters share."""

    equations: StepEquations
    scheme: Scheme
    times: np.ndarray
    lengths: np.ndarray
    initial: Affine
    boundary_at: Callable[[float], Affine]
    settings: SolverSettings

    @cached_property
    def tangents(self) -> dict[Hashable, Tangent]:
        """The factorizations of a problem whose matrix depends on the step's length alone."""
        return {}

    @cached_property
    def jacobians(self) -> list[np.ndarray]:
        """The one Jacobian of a problem whose outputs are affine in m, once it is known."""
        return []


@dataclass(frozen=True, eq=False)
class Mass:
    """M = dF/du_t: on the `whole` state, and between the unknowns."""

    whole: sparse.csr_array
    prolongation: sparse.csr_array

    @cached_property
    def reduced(self) -> sparse.csr_array:
        return sparse.csr_array(self.prolongation.T.tocsr() @ self.whole @ self.prolongation)


class TransposedStack:
    """Makes [a A, b B]^T. It sorts the entries again only if a pattern has changed."""

    def __init__(self) -> None:
        self._patterns = [np.empty(0)] * 4

    def __call__(self, a: Any, b: Any, factors: tuple[float, float]) -> sparse.csc_array:
        patterns = [a.indptr, a.indices, b.indptr, b.indices]
        if not all(map(np.array_equal, patterns, self._patterns, strict=True)):
            (second := numbered(b)).data += a.nnz
            self._places = sparse.hstack([numbered(a), second], format="csr").T
            self._patterns = [one.copy() for one in patterns]
        places, values = self._places, np.r_[0.0, factors[0] * a.data, factors[1] * b.data]
        return sparse.csc_array((values[places.data], places.indices, places.indptr), places.shape)


@dataclass(frozen=True, eq=False)
class StepDerivative:
    """dx_n = sum_j carried_j dx_(n-j) - A^-1 (M sum_j inertia_j dx_(n-j) + C dm), for j from 1."""

    factor: Factor
    mass: Mass
    coupling: sparse.csr_array
    """C, which includes what m does through boundary and initial values."""
    carried: list[float]
    inertia: list[float]
    stack: TransposedStack

    def tangent(self, earlier: list[Any], dm: np.ndarray) -> np.ndarray:
        """Return dx_n. Of the `earlier` blocks dx_(n-j), those that are zero may be None."""
        load = self.coupling @ dm
        if (past := combination(self.inertia, earlier)) is not None:
            load += self.mass.reduced @ past
        solved = self.factor.solve_and_apply(self._negation, load)
        return combination([1, *self.carried], [solved, *earlier])

    def adjoint(self, load: np.ndarray, earlier: list[Any]) -> np.ndarray:
        """Add what the weights `load` of dx_n give the `earlier` blocks, and return those of dm."""
        both = self.factor.solve_and_apply(self._backwards, load, transpose=True)
        spread(self.carried, load, earlier)
        spread(np.divide(self.inertia, self.inertia[0]), both[: len(load)], earlier)
        return both[len(load) :]

    @cached_property
    def _negation(self) -> sparse.csc_array:
        return -sparse.eye_array(self.coupling.shape[0], format="csc")

    @cached_property
    def _backwards(self) -> sparse.csc_array:
        return self.stack(self.mass.reduced, self.coupling, (-self.inertia[0], -1.0))


class Run:
    """The steps at the parameter `m`, numbered from 1."""

    def __init__(self, setup: Setup, m: np.ndarray, tangents: dict[Hashable, Tangent]) -> None:
        """`tangents` keeps factorizations that depend on m, for runs with the same matrix."""
        self.setup, self.m, self._equations = setup, m, setup.equations
        self._tangents = setup.tangents if setup.equations.has_fixed_matrix else tangents
        self._boundaries: dict[Hashable, Affine] = {}
        self._nearby: Tangent | None = None
        self._last_mass: Mass | None = None
        self._stack = TransposedStack()
        self.start: Window = (affine_value(setup.initial, m),)
        self.width = len(setup.scheme(1.0, 1.0).rate)

    def advance(self, n: int, window: Window) -> Window:
        """Take step n, or raise a `SolveError` that names its time."""
        equations, step = self._equations, self._step(n, window[: self.width - 1])
        guess = window[0][equations.free]
        try:
            known = self._tangent(guess, step) if equations.is_linear else self._nearby
            x, self._nearby = equations.solve(guess, step, self.setup.settings, known)
        except SolveError as error:
            cause = re.sub(r" [A-Z][^.]*`initial_guess`[^.]*\.", "", str(error))
            raise SolveError(
                f"Time step {n}, to t = {self.setup.times[n]:.10g}, failed. {cause} Shorter steps "
                "may help."
            ) from error
        return equations.state(x, step), *step.earlier

    def derivative(self, n: int, window: Window) -> StepDerivative:
        """Return the derivative of step n, given the window that it led to."""
        equations, step = self._equations, self._step(n, window[1:])
        x, (state, rate, _) = window[0][equations.free], step.weights
        tangent, mass = self._tangent(x, step), self._mass(window[0], step)
        coupling = equations.coupling(x, step)
        # dF/du_(n-j) is a combination of A = dF/du_n and M.
        shares = [weight / state[0] for weight in state]
        inertia = [weight - share * rate[0] for weight, share in zip(rate, shares, strict=True)]
        moved = [self.by_m(n - j) for j in range(len(state))]
        for matrix, weights in ((tangent.matrix, shares), (mass.whole, inertia)):
            if (change := combination(weights, moved)) is not None:
                more = equations.prolongation.T @ (matrix @ change)
                coupling = sparse.csr_array(coupling + more)
        carried = [-share for share in shares[1:]]
        return StepDerivative(tangent.factor, mass, coupling, carried, inertia[1:], self._stack)

    def by_m(self, n: int) -> sparse.csr_array | None:
        """Return the derivative of state n by m at fixed unknowns. The start has no unknowns."""
        return self._boundary(n)[1] if n else self.setup.initial[1]

    def _step(self, n: int, earlier: Window, weights: Weights | None = None) -> Step:
        setup = self.setup
        if weights is None and n == 1:
            weights = self._first_weights
        weights = weights or setup.scheme(setup.lengths[n - 1], setup.lengths[n - 2])
        boundary, time = affine_value(self._boundary(n), self.m), setup.times[n] - weights.lag
        return Step(self.m, boundary, time=float(time), weights=weights, earlier=earlier)

    @cached_property
    def _first_weights(self) -> Weights:
        """Start with backward Euler if the scheme would use initial values that nothing defines.

        They are those without a time derivative, such as a pressure.
        """
        length, p = self.setup.lengths[0], self._equations.prolongation
        weights = self.setup.scheme(length, None)
        if any(weights.state[1:]):
            mass = abs(self._mass(self.start[0], self._step(1, self.start, weights)).whole)
            sharing = self._equations.unknowns.sharing
            sums = [sharing.summed(abs(p).T @ mass.sum(axis=axis)) for axis in (0, 1)]
            if sharing.total(not np.all(sums)):
                return backward_euler(length, None)
        return weights

    def _boundary(self, n: int) -> Affine:
        setup = self.setup
        return _recent(self._boundaries, n, lambda: setup.boundary_at(float(setup.times[n])))

    def _tangent(self, x: np.ndarray, step: Step) -> Tangent:
        equations, leading = self._equations, (step.weights.state[0], step.weights.rate[0])
        if not equations.has_steady_matrix:
            return equations.tangent(x, step)
        return _recent(self._tangents, leading, lambda: equations.tangent(x, step))

    def _mass(self, u: np.ndarray, step: Step) -> Mass:
        equations = self._equations
        if self._last_mass is None or not equations.has_steady_mass:
            self._last_mass = Mass(equations.mass(u, step), equations.prolongation)
        return self._last_mass


def combination(weights: Any, terms: Any) -> Any:
    """Return the weighted sum of the terms that are not None, or None if it is empty."""
    total = None
    for weight, term in zip(weights, terms, strict=False):
        if weight and term is not None:
            own = term if weight == 1 else weight * term
            total = own if total is None else total + own
    return total


def spread(weights: Any, block: np.ndarray, totals: list[Any]) -> None:
    """Add the block to each of the totals, with its weight. This is the transpose of the above."""
    for j, weight in enumerate(weights):
        totals[j] = combination((1, weight), (totals[j], block))


def _recent[T](cache: dict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    cache[key] = value = cache.pop(key) if key in cache else make()
    if len(cache) > _RECENT:
        del cache[next(iter(cache))]
    return value
