"""A `hippylib.Model` as a dinokit model. This needs legacy FEniCS, and not FEniCSx."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dolfin
import numpy as np
from hippylib import PARAMETER, STATE
from hippylib.utils.warnings import ModelConvergenceError

from dinokit.data import Description, InputError, Space
from dinokit.data.model import SolveError
from dinokit.pde.adapters.hippylib_arrays import csr, fill, frames_of, values_of
from dinokit.pde.adapters.hippylib_derivatives import BlockSweeps, IncrementalSolves
from dinokit.pde.adapters.hippylib_outputs import observed_by
from dinokit.pde.arguments import directions, parameter_vector


class HippylibModel:
    """Solves with a hIPPYlib `model`, steady or time-dependent, and draws from its `prior`.

    `model` is a `hippylib.Model`, or a class with the same methods, as in hIPPYlib's tutorial on
    advection and diffusion. The outputs are `misfit.B` times the state, for misfits that have that
    matrix, and the whole state for a `ContinuousStateObservation`. Those of a time-dependent misfit
    go time by time. Under MPI, build it through `load_problem`.

        >>> from dinokit.experiments.benchmarks.hippylib_presets import line
        >>> model = HippylibModel(line(cells=4))
        >>> model.linearize(model.prior.mean).jacobian().shape
        (50, 25)
    """

    def __init__(self, model: Any) -> None:
        self._model, problem = model, getattr(model, "problem", model)
        state = model.generate_vector(STATE)
        if not (isinstance(state, dolfin.GenericVector) or hasattr(state, "times")):
            raise InputError("A hIPPYlib model's state must be a vector or a TimeDependentVector.")
        if dolfin.MPI.comm_world.size > 1:
            raise InputError(
                "Legacy FEniCS cannot solve another sample on each rank of one MPI job. Use "
                'load_problem("FILE.py:FUNCTION"), which gives each rank\'s model its own process.'
            )
        dolfin.set_log_level(dolfin.LogLevel.WARNING)
        self.prior = _Prior(model.prior, model.generate_vector(PARAMETER))
        self._spaces = getattr(problem, "Vh", None)
        self._observed = observed_by(model.misfit, state)
        self.observe = self._observed.matrix
        self._derivative: Callable[..., np.ndarray]
        if hasattr(state, "times") and hasattr(problem, "varf"):
            self._derivative = BlockSweeps(problem, self.observe)
        else:
            move_to = getattr(problem, "setLinearizationPoint", model.setPointForHessianEvaluations)
            self._derivative = IncrementalSolves(model, self.observe, move_to)

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension)."""
        return self._nodes(PARAMETER)

    def linearize(self, m: np.ndarray) -> _Linearization:
        """Solve at the nodal values `m`, or raise `SolveError`."""
        m, point = parameter_vector(m, len(self.prior.mean)), self._model.generate_vector()
        fill(point[PARAMETER], m)
        try:
            self._model.solveFwd(point[STATE], point)
        except (RuntimeError, ModelConvergenceError) as error:
            if "converge" not in repr(error).lower():
                raise
            raise SolveError("hIPPYlib's forward solve did not converge.") from error
        value, last = self.observe @ values_of(point[STATE]), frames_of(point[STATE])[-1]
        return _Linearization(value, last.get_local(), len(m), partial(self._derivative, point))

    def describe(self) -> Description:
        """Return what a dataset keeps of this model."""
        nodes, prior, observed = self._nodes(STATE), self.prior.wrapped, self._observed
        mesh = None if self._spaces is None else self._spaces[STATE].mesh()
        stiffness, weight = None, None
        if isinstance(getattr(prior, "R", None), dolfin.cpp.la.GenericMatrix):
            stiffness = weight = csr(prior.R)
        elif hasattr(prior, "A") and hasattr(prior, "M"):
            stiffness, weight = csr(prior.A), csr(prior.M)
        output_nodes, output_mass = None, None
        if observed.is_field and self._spaces is not None:
            space = self._spaces[STATE]
            form = dolfin.inner(dolfin.TrialFunction(space), dolfin.TestFunction(space)) * dolfin.dx
            output_nodes, output_mass = nodes, csr(dolfin.assemble(form))
        elif not (nodes is None or observed.frame is None) and np.allclose(
            observed.frame.sum(1), 1
        ):
            output_nodes = observed.frame @ nodes  # Point values reproduce the coordinates.
        about = Description(
            parameter_coordinates=self.parameter_coordinates,
            parameter_mass=csr(prior.M) if hasattr(prior, "M") else None,
            output_coordinates=output_nodes,
            output_mass=output_mass,
            state_coordinates=nodes,
            mesh_points=None if mesh is None else mesh.coordinates().copy(),
            mesh_cells=None if mesh is None else mesh.cells().astype(np.int32),
            prior_mean=None if stiffness is None else self.prior.mean,
            prior_stiffness=stiffness,
            prior_weight=weight,
        )
        if observed.times is None or about.outputs is None:
            return about
        (frame,), times = about.outputs.parts, observed.times
        entries = np.arange(frame.size * len(times))
        part = replace(frame, size=len(entries), times=times, entries=entries)
        return about.replace(outputs=Space([part], is_anonymous=True))

    def _nodes(self, kind: int) -> np.ndarray | None:
        spaces = self._spaces
        return None if spaces is None else spaces[kind].tabulate_dof_coordinates().copy()


@dataclass(frozen=True, eq=False)
class _Linearization:
    value: np.ndarray
    state: np.ndarray
    size: int
    derivative: Callable[..., np.ndarray]

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        return self.derivative(directions(dm, self.size), adjoint=False)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        return self.derivative(directions(w, len(self.value)), adjoint=True)

    def jacobian(self) -> np.ndarray:
        rows, columns = len(self.value), self.size
        return self.jvp(np.eye(columns)) if columns < rows else self.vjp(np.eye(rows)).T


class _Prior:
    def __init__(self, prior: Any, field: Any) -> None:
        self.wrapped, self.mean = prior, prior.mean.get_local()
        self._field = field
        self._noise = dolfin.Vector(self._field.mpi_comm())
        prior.init_vector(self._noise, "noise")

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        self._field.zero()
        self.wrapped.sample(fill(self._noise, rng.standard_normal(self._noise.size())), self._field)
        return self._field.get_local()
