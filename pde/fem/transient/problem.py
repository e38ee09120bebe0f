"""A model made from a weak form with a time derivative."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from dinokit.data import InputError, Space
from dinokit.data.support.settings import unknown_name
from dinokit.pde.arguments import parameter_vector
from dinokit.pde.fem.base import WeakFormProblem, call_residual
from dinokit.pde.fem.boundary import Boundary, Condition
from dinokit.pde.fem.fingerprints import digest
from dinokit.pde.fem.observations import Observation
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.stacking import Stacked
from dinokit.pde.fem.state_values import Affine, state_values
from dinokit.pde.fem.transient.linearization import TransientLinearization
from dinokit.pde.fem.transient.readings import Readings
from dinokit.pde.fem.transient.run import Run, Setup
from dinokit.pde.fem.transient.schemes import SCHEMES, step_lengths, step_times
from dinokit.pde.fem.transient.steps import StepEquations
from dinokit.pde.fem.transient.varying import Clock


class TransientProblem(WeakFormProblem):
    """The map from a parameter m to observations of the u with `residual(u, u_t, m, v, t) = 0`.

    The run goes from `start` (by default 0) to `end` in steps of the length `step`, or through the
    given `times`, of which the first is the start. `scheme` is "backward_euler", "crank_nicolson"
    or "bdf2". `initial` is u at the start: a number, nodal values, a function of points, the name
    of a part of the parameter, or a dictionary of such for the state's parts.

    The `observation` is taken at the times `observe_at`, by default at the end. For several named
    observations these may be a dictionary too. Between steps the state is interpolated linearly.

    `varying` maps a `fem.Constant` of the residual to a function of t, or a `fem.Function` to a
    function of (x, t). The other arguments are those of `Problem`.

        >>> from dolfinx import mesh
        >>> from mpi4py import MPI
        >>> from dinokit.pde import Numbers, Sensors
        >>> V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 2), ("P", 1))
        >>> decay = TransientProblem(
        ...     lambda u, u_t, m, v, t: (u_t + m.rate * u) * v * ufl.dx,
        ...     state_space=V,
        ...     parameters={"rate": Numbers(1)},
        ...     initial=1.0,
        ...     end=2.0,
        ...     step=0.01,
        ...     scheme="bdf2",
        ...     observation=Sensors([[0.5]]),
        ...     observe_at=[1.0, 2.0],
        ... )
        >>> decay.linearize([np.log(2)]).value.round(4)
        array([0.5 , 0.25])
    """

    _of_values = (*WeakFormProblem._of_values, "_setup", "_readings")

    def __init__(
        self,
        residual: Callable[[Any, Any, Any, Any, Any], ufl.Form],
        *,
        state_space: fem.FunctionSpace,
        initial: Any,
        observation: Observation | Mapping[str, Observation],
        observe_at: ArrayLike | Mapping[str, ArrayLike] | None = None,
        start: float | None = None,
        end: float | None = None,
        step: float | None = None,
        times: ArrayLike | None = None,
        scheme: str = "backward_euler",
        parameter_space: fem.FunctionSpace | None = None,
        prior: Any = None,
        parameters: Mapping[str, Any] | None = None,
        dirichlet: Sequence[Condition] = (),
        varying: Mapping[Any, Callable[..., Any]] | None = None,
        state_names: Sequence[str] | None = None,
        solver: SolverSettings | None = None,
    ) -> None:
        self._times = step_times(start, end, step, times)
        if not isinstance(scheme, str) or scheme not in SCHEMES:
            raise unknown_name("scheme", str(scheme), SCHEMES)
        self.residual, self._scheme = residual, scheme
        self._initial, self._observe_at = initial, observe_at
        self._clock = Clock(state_space.mesh, float(self._times[0]), varying or {})
        super().__init__(
            state_space=state_space,
            parameter_space=parameter_space,
            prior=prior,
            parameters=parameters,
            observation=observation,
            dirichlet=dirichlet,
            solver=solver,
        )
        self._u_t = fem.Function(state_space)
        symbols = {self._u: "u", self._u_t: "u_t"} | self._clock.symbols
        values = list(initial.values()) if isinstance(initial, Mapping) else [initial]
        self._take_form(self._weak_form(), state_names, symbols, values)
        self._arrays = self._clock.without_own(self._arrays)
        forms = [form for one in self._observed.values() for form in one.forms]
        if any({*f.coefficients(), *f.constants()} & self._clock.symbols.keys() for f in forms):
            raise InputError("An observation cannot hold a `varying` constant or function.")
        self._follow_changes()
        self._readings, self._initial_values()  # Both refuse bad input.

    @property
    def times(self) -> np.ndarray:
        """The start, and the end of each step."""
        return self._times.copy()

    @property
    def outputs(self) -> Space:
        """The parts of q, each with its `times`."""
        self._follow_changes()
        return Space(self._readings.parts)

    def linearize(self, m: np.ndarray) -> TransientLinearization:
        """Run at `m`, or raise a `SolveError` that names the time of the step that failed."""
        return self._linearize(parameter_vector(m, self._parameters.size), {})

    def linearize_together(self, experiments: Sequence[Any], m: np.ndarray) -> Stacked:
        """Run some `Experiment`s that agree in the matrix, with one set of factorizations."""
        members: list[TransientLinearization] = []
        tangents: dict[Any, Any] = {}
        for experiment in experiments:
            with experiment() as problem:
                members.append(problem._linearize(m, tangents))
        return Stacked(members, len(m))

    def _linearize(self, m: np.ndarray, tangents: dict[Any, Any]) -> TransientLinearization:
        self._follow_changes()
        run, parts = Run(self._setup, m, tangents), partial(WeakFormProblem._describe_state, self)
        return TransientLinearization(run, self._readings, self._snapshot, parts)

    def _weak_form(self) -> Any:
        arguments = self._u, self._u_t, self._parameters.symbol, self._v, self._clock.t
        form = call_residual(self.residual, *arguments)
        if isinstance(form, ufl.Form) and self._u_t not in form.coefficients():
            raise InputError(
                "The residual does not depend on u_t. Add a term such as u_t * v * dx, or use a "
                "steady `Problem`."
            )
        return form

    @cached_property
    def _equations(self) -> StepEquations:
        form, u, u_t = self._in_real_numbers(self._u, self._u_t)
        return StepEquations(
            form,
            u,
            self._parameters,
            u_t=u_t,
            clock=self._clock,
            constraints=self._boundary.constraints,
            groups=self._state.groups(),
            petsc=self.solver.petsc,
        )

    @cached_property
    def _readings(self) -> Readings:
        return Readings(self._observed, self._observe_at, self._times)

    @cached_property
    def _setup(self) -> Setup:
        scheme, lengths = SCHEMES[self._scheme], step_lengths(self._times)
        values = self._initial_values(), self._boundary_in_time()
        return Setup(self._equations, scheme, self._times, lengths, *values, self.solver)

    def _initial_values(self) -> Affine:
        self._clock.set(float(self._times[0]))
        return state_values(self._initial, self._state, self._parameters)

    @property
    def _boundary_varies(self) -> bool:
        arrays = self._boundary.arrays
        return self._boundary.varies or len(self._clock.without_own(arrays)) < len(arrays)

    def _boundary_in_time(self) -> Callable[[float], Affine]:
        if self._boundary_varies:
            return partial(_boundary_at, self._boundary, self._clock)
        values = self._boundary.at()
        return lambda _: values

    def _describe_state(self) -> Space:
        return Space([replace(part, times=self._times[-1:]) for part in super()._describe_state()])

    def _boundary_values(self) -> Sequence[Any]:
        at, times = self._boundary_in_time(), self._times[1:].tolist()
        return [digest(*at(time)) for time in (times if self._boundary_varies else times[:1])]

    def _physics(self) -> dict[str, list[Any]]:
        lengths, data = step_lengths(self._times), []
        if self._clock.arrays:
            for time in (self._times[1:] - SCHEMES[self._scheme](1.0, 1.0).lag * lengths).tolist():
                self._clock.set(time)
                data.append(digest(*self._clock.arrays))
        observed = [part.times - self._times[0] for part in self._readings.parts]
        return super()._physics() | {
            "initial state": list(self._initial_values()),
            "time steps": [self._scheme, self._times[:1], lengths],
            "observed times": observed,
            "varying data": data,
        }


def _boundary_at(boundary: Boundary, clock: Clock, time: float) -> Affine:
    clock.set(time)
    return boundary.at(time)
