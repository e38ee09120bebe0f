"""A `hippylib.Model` as a dinokit model. This needs legacy FEniCS, and not FEniCSx."""

from dataclasses import dataclass
from typing import Any

import dolfin
import numpy as np
from hippylib import ADJOINT, PARAMETER, STATE, ContinuousStateObservation, PDEProblem
from scipy import sparse

from dinokit.data import Description, InputError
from dinokit.data.model import SolveError
from dinokit.pde.arguments import directions, parameter_vector


class HippylibModel:
    """Solves and differentiates with a hIPPYlib model's own `problem`, and draws from its `prior`.

    The outputs are `misfit.B` times the state, for misfits that have that matrix, and the whole
    state for a `ContinuousStateObservation`. Under MPI, build it through `load_problem`.
    """

    def __init__(self, model: Any) -> None:
        self._problem = problem = model.problem
        if not isinstance(problem, PDEProblem) or not isinstance(
            problem.generate_state(), dolfin.GenericVector
        ):
            raise InputError("Only a hIPPYlib model with a steady PDE can be used.")
        if dolfin.MPI.comm_world.size > 1:
            raise InputError(
                "Legacy FEniCS cannot solve another sample on each rank of one MPI job. Use "
                'load_problem("FILE.py:FUNCTION"), which gives each rank\'s model its own process.'
            )
        dolfin.set_log_level(dolfin.LogLevel.WARNING)
        self.prior = _Prior(model.prior, problem)
        self._is_field = isinstance(model.misfit, ContinuousStateObservation)
        size = problem.generate_state().size()
        self.observe = (
            sparse.identity(size, format="csr") if self._is_field else _sensors(model.misfit)
        )
        self._current: _Linearization | None = None

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension)."""
        return self._nodes(PARAMETER)

    def linearize(self, m: np.ndarray) -> _Linearization:
        """Solve at the nodal values `m`, or raise `SolveError`."""
        problem = self._problem
        parameter = self._vector(PARAMETER, parameter_vector(m, len(self.prior.mean)))
        point = [problem.generate_state(), parameter, problem.generate_state()]
        try:
            problem.solveFwd(point[STATE], point)
        except RuntimeError as error:
            if "converge" not in str(error).lower():
                raise
            raise SolveError("hIPPYlib's forward solve did not converge.") from error
        state = point[STATE].get_local()
        return _Linearization(self.observe @ state, state, self, point)

    def describe(self) -> Description:
        """Return what a dataset keeps of this model."""
        nodes, prior = self._nodes(STATE), self.prior.wrapped
        mesh = self._problem.Vh[STATE].mesh() if nodes is not None else None
        stiffness, weight = None, None
        if isinstance(getattr(prior, "R", None), dolfin.cpp.la.GenericMatrix):
            stiffness = weight = _csr(prior.R)
        elif hasattr(prior, "A") and hasattr(prior, "M"):
            stiffness, weight = _csr(prior.A), _csr(prior.M)
        output_nodes, output_mass = None, None
        if self._is_field:
            space = self._problem.Vh[STATE]
            form = dolfin.inner(dolfin.TrialFunction(space), dolfin.TestFunction(space)) * dolfin.dx
            output_nodes, output_mass = nodes, _csr(dolfin.assemble(form))
        elif nodes is not None and np.allclose(self.observe.sum(axis=1), 1.0):
            output_nodes = self.observe @ nodes  # Point values reproduce the coordinates.
        return Description(
            parameter_coordinates=self.parameter_coordinates,
            parameter_mass=_csr(prior.M) if hasattr(prior, "M") else None,
            output_coordinates=output_nodes,
            output_mass=output_mass,
            state_coordinates=nodes,
            mesh_points=None if mesh is None else mesh.coordinates().copy(),
            mesh_cells=None if mesh is None else mesh.cells().astype(np.int32),
            prior_mean=None if stiffness is None else self.prior.mean,
            prior_stiffness=stiffness,
            prior_weight=weight,
        )

    def derivative(self, at: _Linearization, block: np.ndarray, *, adjoint: bool) -> np.ndarray:
        """Return J @ block or J.T @ block, moving hIPPYlib's one linearization point if need be."""
        problem = self._problem
        if self._current is not at:
            self._current = None
            problem.setLinearizationPoint(at.point, True)
            self._current = at
        solution, load, change = (self._vector(kind) for kind in (STATE, STATE, PARAMETER))

        def apply(column: np.ndarray) -> np.ndarray:
            if adjoint:
                problem.solveIncremental(solution, _fill(load, self.observe.T @ column), True)
                problem.apply_ij(PARAMETER, ADJOINT, solution, change)
                return -change.get_local()
            problem.apply_ij(ADJOINT, PARAMETER, _fill(change, column), load)
            problem.solveIncremental(solution, load, False)
            return -(self.observe @ solution.get_local())

        return np.apply_along_axis(apply, 0, block)

    def _vector(self, kind: int, values: np.ndarray | None = None) -> Any:
        problem = self._problem
        vector = problem.generate_parameter() if kind == PARAMETER else problem.generate_state()
        return vector if values is None else _fill(vector, values)

    def _nodes(self, kind: int) -> np.ndarray | None:
        spaces = getattr(self._problem, "Vh", None)
        return None if spaces is None else spaces[kind].tabulate_dof_coordinates().copy()


@dataclass(frozen=True, eq=False)
class _Linearization:
    value: np.ndarray
    state: np.ndarray
    model: HippylibModel
    point: list[Any]

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        size = self.point[PARAMETER].size()
        return self.model.derivative(self, directions(dm, size), adjoint=False)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        return self.model.derivative(self, directions(w, len(self.value)), adjoint=True)

    def jacobian(self) -> np.ndarray:
        rows, columns = len(self.value), self.point[PARAMETER].size()
        return self.jvp(np.eye(columns)) if columns < rows else self.vjp(np.eye(rows)).T


class _Prior:
    def __init__(self, prior: Any, problem: Any) -> None:
        self.wrapped, self.mean = prior, prior.mean.get_local()
        self._field = problem.generate_parameter()
        self._noise = dolfin.Vector(self._field.mpi_comm())
        prior.init_vector(self._noise, "noise")

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        self._field.zero()
        self.wrapped.sample(
            _fill(self._noise, rng.standard_normal(self._noise.size())), self._field
        )
        return self._field.get_local()


def _sensors(misfit: Any) -> Any:
    if hasattr(misfit, "misfits"):
        return sparse.vstack([_sensors(part) for part in misfit.misfits], format="csr")
    if not isinstance(getattr(misfit, "B", None), dolfin.cpp.la.GenericMatrix):
        raise InputError(
            f"Cannot tell what a {type(misfit).__name__} observes. Use a misfit with a matrix B, "
            "such as DiscreteStateObservation, or a ContinuousStateObservation."
        )
    return _csr(misfit.B)


def _fill(vector: Any, values: np.ndarray) -> Any:
    vector.set_local(np.ascontiguousarray(values))
    vector.apply("")
    return vector


def _csr(matrix: Any) -> sparse.csr_array:
    petsc = dolfin.as_backend_type(matrix).mat()
    indptr, indices, data = petsc.getValuesCSR()
    return sparse.csr_array((data, indices, indptr), shape=petsc.getSize())
