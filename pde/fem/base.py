"""What steady and transient problems share: parts, boundary, outputs, description and identity."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import ufl
from dolfinx import fem

from dinokit.data import Description, InputError, Prior, Space
from dinokit.pde.fem.boundary import Boundary, Condition
from dinokit.pde.fem.complex_forms import is_complex, real_residual
from dinokit.pde.fem.discretized import Discretized
from dinokit.pde.fem.distributed import Postponed
from dinokit.pde.fem.equations import Equations
from dinokit.pde.fem.fingerprints import digest, form_digest
from dinokit.pde.fem.integral_outputs import refuse_integrals
from dinokit.pde.fem.known_values import Snapshot, arrays_of
from dinokit.pde.fem.observations import discretize_each
from dinokit.pde.fem.parameter_parts import Field, ParameterPart
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.pieces import State, is_used_by_component
from dinokit.pde.fem.quadrature import with_quadrature
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.spaces import size_of
from dinokit.pde.fem.stacking import Stacked
from dinokit.pde.fem.variables import Variables


class WeakFormProblem(ABC):
    """A model made from a weak form. A subclass calls `_take_form` and adds `linearize`."""

    _of_values: ClassVar[tuple[str, ...]] = ("_snapshot",)
    """The cached properties that hold the values of the user's constants and functions."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        space = keywords.get("state_space")
        if isinstance(space, fem.FunctionSpace) and space.mesh.comm.size > 1:
            return Postponed(cls, arguments, keywords)
        return super().__new__(cls)

    def __init__(
        self,
        *,
        state_space: fem.FunctionSpace,
        parameter_space: fem.FunctionSpace | None,
        prior: Any,
        parameters: Mapping[str, Any] | None,
        observation: Any,
        dirichlet: Sequence[Condition],
        solver: SolverSettings | None,
    ) -> None:
        size_of(state_space)
        if (parameters is None) == (parameter_space is None):
            raise InputError("Give the problem either `parameter_space` or `parameters`.")
        self.state_space = state_space
        self.parameter_space: Any = parameter_space
        self.dirichlet = [dirichlet] if isinstance(dirichlet, Condition.__value__) else dirichlet
        parts = parameters
        if (space := self.parameter_space) is not None:
            parts = {"m": space if isinstance(space, ParameterPart) else Field(space, prior)}
        self._parameters = Parameters(parts or {}, state_space.mesh, is_named=bool(parameters))
        self.prior = self._parameters.prior()
        if parameters and prior is not None:
            if self.prior is not None:
                raise InputError("Give a prior to each part or to the whole problem, not to both.")
            self.prior = (
                prior.broadcast(self._parameters.size) if isinstance(prior, Prior) else prior
            )
        self._boundary = Boundary(self.dirichlet, state_space, self._parameters)
        self._u, self._v = fem.Function(state_space), ufl.TestFunction(state_space)
        self._finer = 0
        self._observation, self._solver = observation, solver or SolverSettings()

    @property
    def solver(self) -> SolverSettings:
        """The solver's settings. Assign new ones to change them."""
        return self._solver

    @solver.setter
    def solver(self, settings: SolverSettings) -> None:
        self._solver = settings
        self._forget("_equations", *self._of_values)

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension), if all have one."""
        return self.parameters.coordinates

    @cached_property
    def parameters(self) -> Space:
        """The parts of m. `join` makes an m from their values, and `split` takes one apart."""
        return self._parameters.space(self._form)

    @property
    @abstractmethod
    def outputs(self) -> Space:
        """The parts of q."""

    def describe(self) -> Description:
        """Return what a dataset keeps of this problem."""
        return Description(
            parameters=self.parameters,
            outputs=self.outputs,
            state=self._describe_state(),
            prior=self.prior if isinstance(self.prior, Prior) else None,
        )

    def fingerprint(self) -> dict[str, str]:
        """Return a hash of each aspect of the physics, which changes with any edit of it."""
        self._follow_changes()
        return {aspect: digest(*things) for aspect, things in self._physics().items()}

    def with_finer_quadrature(self) -> Self:
        """Return the same problem with each quadrature four degrees higher."""
        other = copy.copy(self)
        other._form, other._finer = with_quadrature(self._form, finer=4), self._finer + 4
        other._observe()
        other._forget("_equations", *self._of_values)
        return other

    @abstractmethod
    def linearize(self, m: np.ndarray) -> Any:
        """Solve at `m`, or raise `SolveError`."""

    @property
    def known_arrays(self) -> list[np.ndarray]:
        """The values of the user's constants and functions that the problem holds."""
        return self._arrays + self._observed_arrays

    @property
    def matrix_inputs(self) -> set[Any]:
        """The constants and functions that the tangent matrix holds."""
        return self._equations.in_tangent

    def sibling(self) -> Self:
        """Return a copy for other values of the constants, which shares the compiled equations."""
        self._equations  # noqa: B018
        other = copy.copy(self)
        other._forget(*self._of_values)
        return other

    def linearize_together(self, experiments: Sequence[Any], m: np.ndarray) -> Stacked:
        """Solve some `Experiment`s of this problem that agree in its `matrix_inputs`."""
        members = []
        for experiment in experiments:
            with experiment() as problem:
                members.append(problem.linearize(m))
        return Stacked(members, len(m))

    @property
    @abstractmethod
    def _equations(self) -> Equations:
        """A subclass makes them once, from `_in_real_numbers`."""

    def _in_real_numbers(self, *states: fem.Function) -> tuple[Any, ...]:
        """Return the residual, and the functions that stand in it for these."""
        return (
            real_residual(self._form, states) if self._state.is_complex else (self._form, *states)
        )

    def _take_form(
        self,
        form: Any,
        state_names: Sequence[str] | None,
        symbols: Mapping[Any, str],
        others: Sequence[Any] = (),
    ) -> None:
        """Check the residual, in which the problem itself sets the `symbols`.

        `others` are further values that the solution depends on, or names of parts that give them.
        """
        if not isinstance(form, ufl.Form) or form.arguments() != (self._v,):
            raise InputError("The residual must return a UFL form that is linear in v: (...) * dx.")
        states = [one for one in form.coefficients() if symbols.get(one) in ("u", "u_t")]
        if not states:
            raise InputError("The residual does not depend on the state u that it is given.")
        refuse_integrals(form)
        self._form = with_quadrature(form)
        self._symbols = {**symbols, **{f: f"m.{n}" for f, n in self._parameters.functions.items()}}
        self._boundary.is_complex |= is_complex(form)
        self._state = State(
            self.state_space,
            state_names,
            by_component=is_used_by_component(form, *states, self._v),
            is_complex=self._boundary.is_complex,
        )
        self._arrays = arrays_of(form, *others, without=self._symbols) + self._boundary.arrays
        self._observe()
        forms = [form, *(own for one in self._observed.values() for own in one.forms)]
        used = self._boundary.parts | {one for one in others if isinstance(one, str)}
        for function, name in self._parameters.functions.items():
            if not any(function in own.coefficients() for own in forms) and name not in used:
                what = "m" if self.parameter_space is not None else f"m.{name}"
                raise InputError(
                    f"The residual does not depend on the parameter {what} that it is given."
                )

    def _observe(self) -> None:
        self._observed: dict[str | None, Discretized] = discretize_each(
            self._observation, Variables(self._state, self._u, self._parameters, self._finer)
        )
        forms = [form for one in self._observed.values() for form in one.forms]
        arrays = arrays_of(*forms, without=self._symbols)
        self._observed_arrays = [self.state_space.mesh.geometry.x, *arrays]
        self._observed_at = Snapshot(self._observed_arrays)

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.known_arrays)

    def _follow_changes(self) -> None:
        """Drop all that was computed from constants or functions that have changed since."""
        if "_snapshot" not in vars(self) or not self._snapshot.is_current():
            self._forget(*self._of_values)
            if not self._observed_at.is_current():
                self._observe()
            self._snapshot  # noqa: B018

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)

    def _describe_state(self) -> Space:
        return Space(self._state.parts())

    def _physics(self) -> dict[str, list[Any]]:
        """Return all that decides the map from m to q, by the words that a user has for it."""
        mesh, slots, observed = (
            self.state_space.mesh,
            self._parameters.slots,
            self._observed.values(),
        )
        return {
            "mesh": [(x := mesh.geometry.x)[0], x - x[0], mesh.geometry.dofmaps[0]],
            "weak form": [form_digest(self._form, self._symbols)],
            "parameter's parts": [slot.placed.expansion for slot in slots.values()],
            "boundary values": [
                *vars(self._boundary.constraints).values(),
                *self._boundary_values(),
            ],
            "observation": [thing for one in observed for thing in self._identity(one)],
        }

    def _identity(self, observed: Discretized) -> list[Any]:
        if observed.matrix is not None:
            return [observed.matrix]
        forms = sorted(form_digest(form, self._symbols) for form in observed.forms)
        return [*forms, *(part.points for part in observed.parts)]

    def _boundary_values(self) -> Sequence[Any]:
        return self._boundary.at()


def call_residual(residual: Callable[..., Any], *arguments: Any) -> Any:
    """Return the form of a user's residual, which must take these arguments."""
    try:
        inspect.signature(residual).bind(*arguments)
    except TypeError:
        raise InputError(
            "The residual of a `Problem` is a function that takes (u, m, v), and that of a "
            "`TransientProblem` takes (u, u_t, m, v, t)."
        ) from None
    return residual(*arguments)
