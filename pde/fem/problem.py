"""A model made from the weak form of a steady problem."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from dinokit.data import InputError, Space
from dinokit.data.model import SolveError
from dinokit.pde.arguments import parameter_vector
from dinokit.pde.fem.base import WeakFormProblem, call_residual
from dinokit.pde.fem.boundary import Condition
from dinokit.pde.fem.continuation import Continuation
from dinokit.pde.fem.discretized import Discretized, joined
from dinokit.pde.fem.equations import Equations, Given
from dinokit.pde.fem.linearization import ProblemLinearization, SharedLinearization
from dinokit.pde.fem.newton import solve_together
from dinokit.pde.fem.observations import Observation
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.stacking import Stacked
from dinokit.pde.fem.state_values import affine_value, state_values
from dinokit.pde.fem.tangent import Tangent


class Problem(WeakFormProblem):
    """The map from a parameter m to the observed solution u of `residual(u, m, v) = 0`.

    The parameter is one field of `parameter_space` with its `prior`, or the named `parameters`,
    which the residual reads as `m.name`. `observation` is one, or a dictionary of several.
    `dirichlet` lists results of `boundary_values`, `pinned_value`, `periodic` and `zero_mean`.
    `state_names` names the subspaces of the state. If the residual or a boundary value holds a
    complex number, u is complex, and each complex output is a real and an imaginary part.

    Newton's method starts from `initial_guess`: a number, nodal values, a function of points, or a
    dictionary of such for the state's parts. Without one it starts from the solution at the prior's
    centre. If it fails, `continuation` leads it there from an easy problem: `{load: 0.0}` gives the
    easy value of a `fem.Constant`, or of a part of m by its name.

    No result depends on an earlier one. The mesh lies on one rank (`MPI.COMM_SELF`), or on the
    `comm` that `load_problem` passes for `ranks_per_sample`.

        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> from dinokit.pde import Control, Sensors, boundary_values
        >>> V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 4), ("P", 1))
        >>> rod = Problem(
        ...     lambda u, m, v: (u.dx(0) * v.dx(0) - m.load * v) * ufl.dx,
        ...     state_space=V,
        ...     parameters={"load": Control(1, bounds=(0, 10))},
        ...     dirichlet=[boundary_values(V, 0.0, lambda x: np.isclose(x[0], 0))],
        ...     observation=Sensors([[1.0]]),
        ... )
        >>> rod.linearize([4.0]).value.round(9)
        array([2.])
    """

    _of_values = (
        *WeakFormProblem._of_values,
        "_joined",
        "_dirichlet",
        "_guess",
        "_at_centre",
        "_fixed_tangent",
        "_load",
    )

    def __init__(
        self,
        residual: Callable[[Any, Any, Any], ufl.Form],
        *,
        state_space: fem.FunctionSpace,
        observation: Observation | Mapping[str, Observation],
        parameter_space: fem.FunctionSpace | None = None,
        prior: Any = None,
        parameters: Mapping[str, Any] | None = None,
        dirichlet: Sequence[Condition] = (),
        state_names: Sequence[str] | None = None,
        initial_guess: Any = None,
        continuation: Mapping[fem.Constant | str, Any] | None = None,
        solver: SolverSettings | None = None,
    ) -> None:
        super().__init__(
            state_space=state_space,
            parameter_space=parameter_space,
            prior=prior,
            parameters=parameters,
            observation=observation,
            dirichlet=dirichlet,
            solver=solver,
        )
        if self._boundary.varies:
            raise InputError("A boundary value takes (x, t), and this problem has no time. Drop t.")
        self.residual, self._initial_guess = residual, initial_guess
        form = call_residual(residual, self._u, self._parameters.symbol, self._v)
        self._take_form(form, state_names, {self._u: "u"}, [initial_guess])
        self._continuation = None
        if continuation is not None:
            self._continuation = Continuation(continuation, self._parameters, self._arrays)

    @property
    def observation(self) -> Discretized:
        """The map from the state's degrees of freedom to the outputs."""
        self._follow_changes()
        return self._joined

    @property
    def outputs(self) -> Space:
        """The parts of q."""
        return Space(self.observation.parts)

    def linearize(self, m: np.ndarray) -> ProblemLinearization:
        """Solve at `m`, or raise `SolveError`."""
        self._follow_changes()
        given = self._given(parameter_vector(m, self._parameters.size))
        guess = self._at_centre if self._guess is None else None
        return self._linearization(given, *self._solve(given, guess, self.solver))

    def linearize_together(self, experiments: Sequence[Any], m: np.ndarray) -> Stacked:
        """Solve some `Experiment`s that agree in the matrix, in one block if they are linear."""
        equations, givens, residuals = self._equations, [], []
        if not equations.is_affine:
            return super().linearize_together(experiments, m)
        zero = np.zeros(len(equations.free))
        for experiment in experiments:
            with experiment() as problem:
                problem._follow_changes()
                givens.append(given := problem._given(m))
                if len(givens) == 1:
                    tangent = problem._fixed_tangent or equations.tangent(zero, given)
                    tangent.require_regular()
                residuals.append(problem._residual_at_zero(given, tangent))
        rows, are_solved = solve_together(tangent, np.array(residuals), self.solver)
        members = []
        for experiment, given, x in zip(experiments, givens, rows, strict=True):
            with experiment() as problem:
                solved = x if are_solved else equations.solve(x, given, self.solver, tangent)[0]
                members.append(problem._linearization(given, solved, tangent))
        return SharedLinearization(members, len(m))

    def _linearization(self, given: Given, x: np.ndarray, tangent: Tangent) -> ProblemLinearization:
        observation, equations = self._joined, self._equations
        value = observation.value(equations.state(x, given), given.m)
        known = tangent if equations.is_linear else None
        return ProblemLinearization(
            value, equations, x, given, self._snapshot, observation, self._dirichlet[1], known
        )

    @cached_property
    def _equations(self) -> Equations:
        form, u = self._in_real_numbers(self._u)
        return Equations(
            form,
            u,
            self._parameters,
            constraints=self._boundary.constraints,
            groups=self._state.groups(),
            petsc=self.solver.petsc,
            rows=self._joined.size,
        )

    @cached_property
    def _joined(self) -> Discretized:
        return joined(list(self._observed.values()))

    @cached_property
    def _dirichlet(self) -> tuple[np.ndarray, sparse.csr_array | None]:
        return self._boundary.at()

    @cached_property
    def _guess(self) -> tuple[np.ndarray, sparse.csr_array | None] | None:
        if self._initial_guess is None:
            return None
        return state_values(self._initial_guess, self._state, self._parameters)

    @cached_property
    def _at_centre(self) -> np.ndarray | None:
        if self._equations.is_linear:  # Its solve gains nothing from a first guess.
            return None
        centre = getattr(self.prior, "centre", None)
        centre = getattr(self.prior, "mean", None) if centre is None else centre
        if isinstance(centre, np.ndarray):
            with contextlib.suppress(SolveError):
                return self._solve(self._given(centre.copy()), None, SolverSettings())[0]
        return None

    @cached_property
    def _fixed_tangent(self) -> Tangent | None:
        """The one factorization of a problem whose parameter is only in its sources or boundary."""
        if not self._equations.has_fixed_matrix:
            return None
        given = self._given(np.zeros(self._parameters.size))
        return self._equations.tangent(np.zeros(len(self._equations.free)), given)

    def _given(self, m: np.ndarray) -> Given:
        return Given(m, affine_value(self._dirichlet, m))

    def _solve(
        self, given: Given, guess: np.ndarray | None, settings: SolverSettings
    ) -> tuple[np.ndarray, Tangent]:
        try:
            return self._newton(given, guess, settings, self._fixed_tangent)
        except SolveError:
            if self._continuation is None or self._equations.is_affine:
                raise

        def on_the_way(m: np.ndarray, x: Any, own: SolverSettings) -> tuple[np.ndarray, Tangent]:
            return self._newton(Given(m, affine_value(self._boundary.at(), m)), x, own, None)

        return self._continuation.follow(on_the_way, given.m, settings)

    def _newton(
        self,
        given: Given,
        guess: np.ndarray | None,
        settings: SolverSettings,
        known: Tangent | None,
    ) -> tuple[np.ndarray, Tangent]:
        equations = self._equations
        if guess is None and self._guess is None and equations.is_affine:
            known = known or equations.tangent(np.zeros(len(equations.free)), given)
            known.require_regular()
            residual = self._residual_at_zero(given, known)
            (guess,), is_solved = solve_together(known, residual[None], settings)
            if is_solved:
                return guess, known
        guess = self._first_guess(given) if guess is None else guess
        return equations.solve(guess, given, settings, known)

    def _residual_at_zero(self, given: Given, tangent: Tangent) -> np.ndarray:
        """Return F at x = 0, for affine equations."""
        equations = self._equations
        if not equations.has_fixed_load:
            return equations.residual(np.zeros(len(equations.free)), given)
        if "_load" not in vars(self):
            without_boundary = Given(given.m, np.zeros_like(given.boundary))
            self._load = equations.residual(np.zeros(len(equations.free)), without_boundary)
        if not given.boundary.any():
            return self._load
        return self._load + equations.unknowns.restrict(tangent.matrix @ given.boundary)

    def _first_guess(self, given: Given) -> np.ndarray:
        equations = self._equations
        if self._guess is not None:
            return affine_value(self._guess, given.m)[equations.free]
        if not equations.is_linear:
            with contextlib.suppress(SolveError):
                x = equations.lift(given)
                if equations.unknowns.sharing.is_finite(equations.residual(x, given)):
                    return x
        return np.zeros(len(equations.free))

    def _physics(self) -> dict[str, list[Any]]:
        easy = self._continuation.easy_values if self._continuation else ()
        return super()._physics() | {"initial guess": [*(self._guess or ()), *easy]}
