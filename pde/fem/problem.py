"""A model made from a weak form."""

import contextlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from dolfinx import fem
from scipy import sparse

from dinokit.data import Description, InputError
from dinokit.data.model import SolveError
from dinokit.data.prior import Prior
from dinokit.pde.arguments import parameter_vector
from dinokit.pde.fem.assembly import mass_matrix
from dinokit.pde.fem.equations import Equations, Residual
from dinokit.pde.fem.linearization import ProblemLinearization
from dinokit.pde.fem.newton import newton
from dinokit.pde.fem.observations import Observation
from dinokit.pde.fem.priors import BiLaplacianPrior
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.spaces import as_function, dof_coordinates, mesh_arrays, size_of
from dinokit.pde.linear.interface import Factor


class Problem:
    """The map from a parameter m to the observed solution u of `residual(u, m, v) = 0`.

    The mesh lies on one rank (`MPI.COMM_SELF`), and nothing here is collective. Newton's method
    starts from the solution at the prior's mean, so no result depends on an earlier one. That
    solve starts from `initial_guess`: a number, nodal values or a function of points.
    """

    def __init__(
        self,
        residual: Residual,
        *,
        state_space: fem.FunctionSpace,
        parameter_space: fem.FunctionSpace,
        observation: Observation,
        prior: Any = None,
        dirichlet: Sequence[fem.DirichletBC] = (),
        initial_guess: Any = None,
        solver: SolverSettings | None = None,
    ) -> None:
        self.residual, self.prior, self.dirichlet = residual, prior, dirichlet
        self.state_space, self.parameter_space = state_space, parameter_space
        self._parameter_size = size_of(parameter_space)
        if isinstance(prior, BiLaplacianPrior) and prior.space != parameter_space:
            raise InputError("The prior was built on another space than `parameter_space`.")
        self._initial_guess = initial_guess
        self.observation = observation.discretize(state_space)
        self._solver = solver or SolverSettings()

    @property
    def solver(self) -> SolverSettings:
        """The solver's settings. Assign new ones to change them."""
        return self._solver

    @solver.setter
    def solver(self, settings: SolverSettings) -> None:
        self._solver = settings
        for name in ("_equations", "_observe", "_solution_at_mean"):
            vars(self).pop(name, None)

    @cached_property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension)."""
        return dof_coordinates(self.parameter_space)

    def linearize(self, m: np.ndarray) -> ProblemLinearization:
        """Solve at the nodal values `m`, or raise `SolveError`."""
        m = parameter_vector(m, self._parameter_size)
        x, factor = self._solve(m, self._solution_at_mean, self.solver)
        value = self.observation.matrix @ self._equations.state(x)
        return ProblemLinearization(value, self._equations, x, m, self._observe, factor)

    def describe(self) -> Description:
        """Return what a dataset keeps of this problem."""
        points, cells = mesh_arrays(self.state_space.mesh)
        prior = self.prior if isinstance(self.prior, BiLaplacianPrior) else None
        return Description(
            parameter_coordinates=self.parameter_coordinates,
            parameter_mass=prior.mass if prior else mass_matrix(self.parameter_space),
            output_coordinates=self.observation.coordinates,
            output_mass=self.observation.mass,
            state_coordinates=dof_coordinates(self.state_space),
            mesh_points=points,
            mesh_cells=cells,
            prior=self.prior if isinstance(self.prior, Prior) else None,
        )

    @cached_property
    def _equations(self) -> Equations:
        spaces = self.state_space, self.parameter_space
        return Equations(self.residual, *spaces, self.dirichlet, self.solver.petsc)

    @cached_property
    def _observe(self) -> sparse.csr_array:
        return -self.observation.matrix[:, self._equations.free]

    @cached_property
    def _solution_at_mean(self) -> np.ndarray | None:
        mean = getattr(self.prior, "mean", None)
        if isinstance(mean, np.ndarray):
            with contextlib.suppress(SolveError):
                return self._solve(mean, None, SolverSettings())[0]
        return None

    def _solve(
        self, m: np.ndarray, guess: np.ndarray | None, settings: SolverSettings
    ) -> tuple[np.ndarray, Factor | None]:
        """Return the unknowns, and for a linear problem the factor, which serves at every state."""
        equations = self._equations
        guess = self._first_guess(m) if guess is None else guess
        factor = equations.factor(guess, m) if equations.is_linear else None
        x = newton(
            partial(equations.residual, m=m),
            lambda x: factor or equations.factor(x, m),
            guess,
            settings,
        )
        return x, factor

    def _first_guess(self, m: np.ndarray) -> np.ndarray:
        equations = self._equations
        if self._initial_guess is not None:
            return as_function(self.state_space, self._initial_guess).x.array[equations.free]
        if not equations.is_linear:
            with contextlib.suppress(SolveError):
                if np.isfinite(equations.residual(x := equations.lift(m), m)).all():
                    return x
        return np.zeros(len(equations.free))
