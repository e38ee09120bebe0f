"""The equations of one time step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse
from ufl.algorithms import expand_derivatives

from dinokit.pde.fem.assembly import MatrixAssembler
from dinokit.pde.fem.complex_forms import inputs_of
from dinokit.pde.fem.equations import Equations, Given
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.submeshes import entity_maps
from dinokit.pde.fem.transient.schemes import Weights
from dinokit.pde.fem.transient.varying import Clock


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Given):
    """What is known before a step: besides m and the boundary values, the `earlier` states."""

    time: float
    """At which the residual is taken."""
    weights: Weights
    earlier: tuple[np.ndarray, ...]
    """The latest comes first."""

    @cached_property
    def shares(self) -> tuple[Any, Any]:
        """What the earlier states add to the residual's u and u_t."""
        state, rate = (
            sum(weight * u for weight, u in zip(own[1:], self.earlier, strict=False) if weight)
            for own in (self.weights.state, self.weights.rate)
        )
        return state, rate


class StepEquations(Equations):
    """F(u, u_t, m, t) = 0 for the state at a step's end, in which u and u_t are affine."""

    def __init__(
        self,
        form: ufl.Form,
        u: fem.Function,
        parameters: Parameters,
        *,
        u_t: fem.Function,
        clock: Clock,
        **others: Any,
    ) -> None:
        self._u_t, self._clock = u_t, clock
        self._leading = fem.Constant(u.function_space.mesh, np.ones(2))
        self._loaded: Step | None = None
        super().__init__(form, u, parameters, **others)
        self.has_steady_matrix = self.is_linear and not self.in_tangent & clock.symbols.keys()
        """Whether steps of one length have one tangent."""
        self._mass_form = expand_derivatives(ufl.derivative(form, u_t))
        in_mass = inputs_of(self._mass_form)
        self.has_steady_mass = not in_mass & {*self._states(), *clock.symbols}

    @cached_property
    def has_fixed_slopes(self) -> bool:
        """Whether the residual's derivatives are the same for every state and parameter."""
        parts = self._parameters.functions.keys()
        slopes = (expand_derivatives(ufl.derivative(self._form, part)) for part in parts)
        moving = {*parts, *self._states()}
        return self.has_fixed_matrix and not any(moving & inputs_of(one) for one in slopes)

    def mass(self, u: np.ndarray, step: Step) -> sparse.csr_array:
        """Return dF/du_t on all degrees of freedom."""
        self._load(u, step)
        self._mass.assemble()
        return self._mass.matrix.copy()

    @cached_property
    def _mass(self) -> MatrixAssembler:
        return MatrixAssembler(self._mass_form, entity_maps(self._mass_form))

    def _states(self) -> set[Any]:
        return {self._u, self._u_t}

    def _tangent_form(self) -> ufl.Form:
        by_state, by_rate = (ufl.derivative(self._form, one) for one in (self._u, self._u_t))
        return self._leading[0] * by_state + self._leading[1] * by_rate

    def _load(self, u: np.ndarray, given: Given) -> None:
        assert isinstance(given, Step)
        leading, (state, rate) = (given.weights.state[0], given.weights.rate[0]), given.shares
        self._clock.set(given.time)
        super()._load(leading[0] * u + state, given)
        self._u_t.x.array[:] = leading[1] * u + rate
        if given is not self._loaded:
            self._leading.value[:], self._loaded = leading, given
