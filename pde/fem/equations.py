"""The discrete equations F(u, m) = 0 of a steady problem or of one time step."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse
from ufl.algorithms import expand_derivatives, extract_coefficients, extract_type

from dinokit.data import InputError
from dinokit.pde.fem.assembly import MatrixAssembler, VectorAssembler
from dinokit.pde.fem.complex_forms import copier, inputs_of
from dinokit.pde.fem.constraints import Constraints
from dinokit.pde.fem.distributed import sharing_of
from dinokit.pde.fem.newton import newton
from dinokit.pde.fem.parameters import ParameterDerivative, Parameters
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.submeshes import entity_maps
from dinokit.pde.fem.tangent import Tangent, Unknowns

_SOLVES_FOR_A_STATE = 3


@dataclass(frozen=True, eq=False)
class Given:
    """All that the equations depend on, besides their unknowns and the user's constants."""

    m: np.ndarray
    boundary: np.ndarray
    """A whole state that has the Dirichlet values."""


class Equations:
    """Forms, patterns and the symbolic factorization, made once and used for every sample.

    The unknowns x are the state's degrees of freedom `free`, in the linear solver's order.
    """

    def __init__(
        self,
        form: ufl.Form,
        u: fem.Function,
        parameters: Parameters,
        *,
        constraints: Constraints,
        groups: np.ndarray,
        petsc: str,
        rows: float = math.inf,
    ) -> None:
        """`rows` are those of the Jacobian, if each sample's last matrix is used for no more."""
        self._form, self._u, self._parameters = form, u, parameters
        try:
            self._residual = VectorAssembler(form, entity_maps(form))
        except ufl.algorithms.check_arities.ArityMismatch:
            raise InputError("Every term of the residual must be linear in v.") from None
        tangent = expand_derivatives(self._tangent_form())
        self._tangent = MatrixAssembler(tangent, entity_maps(tangent))
        self.in_tangent = inputs_of(tangent)
        self._copy_complex_inputs = copier(*form.constants(), *form.coefficients())
        self.is_linear = not self.in_tangent & self._states()
        sharing = sharing_of(u.function_space)
        is_idle = sharing.summed(np.diff(self._tangent.matrix.indptr) + ~constraints.free) == 0
        if idle := sharing.total(np.count_nonzero(is_idle)):
            raise InputError(
                f"{idle} degrees of freedom of the state are in no equation. Integrate the "
                "residual over the whole mesh, or fix them with a Dirichlet condition."
            )
        solves = math.inf if self.has_fixed_matrix else rows + _SOLVES_FOR_A_STATE
        self.unknowns = Unknowns(self._tangent.matrix, constraints, groups, petsc, sharing, solves)
        self.free = self.unknowns.order

    @property
    def has_fixed_matrix(self) -> bool:
        """Whether the tangent is the same for every state and parameter."""
        return self.is_linear and not self.in_tangent & self._parameters.functions.keys()

    @cached_property
    def is_affine(self) -> bool:
        """Whether F(u) = F(0) + A u. A term that jumps with u breaks that, and is not in A."""
        conditions = extract_type(self._form, ufl.classes.Condition)
        return self.is_linear and not any(self._u in extract_coefficients(c) for c in conditions)

    @cached_property
    def has_fixed_load(self) -> bool:
        """Whether F(0) is the same for every parameter."""
        load = expand_derivatives(ufl.replace(self._form, {self._u: ufl.zero(self._u.ufl_shape)}))
        return not self._parameters.functions.keys() & inputs_of(load)

    @property
    def prolongation(self) -> sparse.csr_array:
        """The matrix P with which a state is P x plus its boundary values."""
        return self.unknowns.prolongation

    def state(self, x: np.ndarray, given: Given) -> np.ndarray:
        """Return the whole state, with its boundary values."""
        return self.unknowns.prolong(x) + given.boundary

    def solve(
        self,
        guess: np.ndarray,
        given: Given,
        settings: SolverSettings,
        known: Tangent | None = None,
    ) -> tuple[np.ndarray, Tangent]:
        """Return x and the last tangent of Newton's method, which is exact for linear equations.

        A `known` tangent is that of these equations if they are linear, and else a nearby one.
        """
        residual, sharing = partial(self.residual, given=given), self.unknowns.sharing
        guess = self.unknowns.without_means(guess)
        if not self.is_linear:
            factorize = partial(self.tangent, given=given)
            return newton(residual, factorize, guess, settings, sharing, known)
        tangent = known or self.tangent(guess, given)
        return newton(residual, lambda _: tangent, guess, settings, sharing)

    def residual(self, x: np.ndarray, given: Given) -> np.ndarray:
        """Return F."""
        self._load(self.state(x, given), given)
        return self.unknowns.restrict(self._residual.assemble())

    def tangent(self, x: np.ndarray, given: Given) -> Tangent:
        """Return dF/du, factored."""
        self._load(self.state(x, given), given)
        return self.unknowns.factor(self._tangent.assemble())

    def coupling(self, x: np.ndarray, given: Given) -> sparse.csr_array:
        """Return dF/dm at fixed boundary values."""
        self._load(self.state(x, given), given)
        matrix = self._coupling.assemble()
        return (
            sparse.csr_array(self.unknowns.restrict(matrix)) if self.unknowns.are_tied else matrix
        )

    def weighted_coupling(self, x: np.ndarray, given: Given, states: np.ndarray) -> np.ndarray:
        """Return dF/dm at fixed boundary values, with each column of `states` as test function."""
        self._load(self.state(x, given), given)
        return self._coupling.weighted(states)

    def lift(self, given: Given) -> np.ndarray:
        """Solve the problem linearized about u = 0, which spreads the boundary values inward."""
        self._load(np.zeros_like(given.boundary), given)
        tangent = self.unknowns.factor(self._tangent.assemble())
        tangent.require_regular()
        r = self._residual.assemble() + tangent.matrix @ given.boundary
        return -tangent.factor.solve(self.unknowns.restrict(r))

    @cached_property
    def _coupling(self) -> ParameterDerivative:
        rows = np.arange(len(self._u.x.array)) if self.unknowns.are_tied else self.free
        return ParameterDerivative(self._form, self._parameters, rows)

    def _states(self) -> set[Any]:
        """Return the functions of the form that follow the unknowns."""
        return {self._u}

    def _tangent_form(self) -> ufl.Form:
        return ufl.derivative(self._form, self._u)

    def _load(self, u: np.ndarray, given: Given) -> None:
        self._u.x.array[:] = u
        self._parameters.load(given.m)
        self._copy_complex_inputs()
