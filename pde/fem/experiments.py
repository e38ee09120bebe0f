"""Several experiments on one parameter: sources, loads or frequencies."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dolfinx import fem

from dinokit.data import Description, InputError, Space
from dinokit.data.model import SolveError
from dinokit.data.support.limits import LARGEST, require_at_most
from dinokit.pde.arguments import parameter_vector
from dinokit.pde.fem.base import WeakFormProblem
from dinokit.pde.fem.distributed import Postponed
from dinokit.pde.fem.fingerprints import digest
from dinokit.pde.fem.known_values import Snapshot, arrays_of, holding, is_among
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.fem.spaces import as_function, as_numbers
from dinokit.pde.fem.stacking import Stacked


@dataclass(frozen=True, eq=False)
class Experiment:
    """A copy of the problem that is only ever used with one experiment's `values` in place."""

    number: int
    problem: Any
    values: list[tuple[np.ndarray, np.ndarray]]

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        """Put the values in place for a while, and yield the problem."""
        try:
            with holding(self.values):
                yield self.problem
        except SolveError as error:
            raise SolveError(f"Experiment {self.number} (counting from 0): {error}") from error


class Experiments:
    """A `problem`, steady or transient, solved once for each of several `experiments`.

    An experiment is a dictionary that gives values to some of the problem's `fem.Constant`s and
    `fem.Function`s, which may be in its residual, its boundary values or its outputs. A function
    takes a number, nodal values, a function of points or another function.

    The outputs go experiment by experiment, as the rows of `q.reshape(len(experiments), -1)`.
    Experiments of a linear problem that have the same matrix share its factorization.

        >>> import ufl
        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> from dinokit.pde import Numbers, Problem, Sensors, boundary_values
        >>> V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 4), ("P", 1))
        >>> load = fem.Constant(V.mesh, 0.0)
        >>> rod = Problem(
        ...     lambda u, m, v: (m.stiffness * u.dx(0) * v.dx(0) - load * v) * ufl.dx,
        ...     state_space=V,
        ...     parameters={"stiffness": Numbers(1)},
        ...     dirichlet=[boundary_values(V, 0.0, lambda x: np.isclose(x[0], 0))],
        ...     observation=Sensors([[1.0]]),
        ... )
        >>> Experiments(rod, [{load: 4.0}, {load: 8.0}]).linearize([2.0]).value.round(9)
        array([1., 2.])
    """

    def __new__(cls, problem: Any = None, experiments: Any = None) -> Any:
        if isinstance(problem, Postponed):
            return replace(problem, then=lambda made: cls(made, experiments))
        return super().__new__(cls)

    def __init__(self, problem: WeakFormProblem, experiments: Sequence[Mapping[Any, Any]]) -> None:
        if not isinstance(problem, WeakFormProblem):
            raise InputError(
                "`Experiments` takes a Problem or a TransientProblem. List all experiments once."
            )
        if not (
            isinstance(experiments, Sequence)
            and experiments
            and all(isinstance(one, Mapping) and one for one in experiments)
        ):
            raise InputError(
                "The experiments must be a list with a dictionary for each, as in "
                "[{source: f} for f in sources]."
            )
        require_at_most(len(experiments), LARGEST.size, "experiments")
        self.problem, self._given = problem, [dict(one) for one in experiments]
        self._targets = list(self._given[0])
        for number, one in enumerate(self._given):
            if one.keys() != set(self._targets):
                raise InputError(
                    f"Experiment {number} sets other constants or functions than experiment 0. "
                    "Give each a value in all of them."
                )
        for target in self._targets:
            if not isinstance(target, fem.Constant | fem.Function):
                raise InputError(
                    f"An experiment sets a fem.Constant or a fem.Function, not {target!r:.60}."
                )
            if not is_among(arrays_of(target)[0], problem.known_arrays):
                raise InputError(
                    "An experiment sets a constant or a function that the problem does not hold. "
                    "Use it in the residual or an output, or as a boundary or initial value."
                )
        self._prepare()

    @property
    def prior(self) -> Any:
        """The problem's prior."""
        return self.problem.prior

    @property
    def solver(self) -> SolverSettings:
        """The problem's solver settings. Assign new ones to change them."""
        return self.problem.solver

    @solver.setter
    def solver(self, settings: SolverSettings) -> None:
        self.problem.solver = settings

    @property
    def parameters(self) -> Space:
        """The parts of m."""
        return self.problem.parameters

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension), if all have one."""
        return self.problem.parameter_coordinates

    @property
    def outputs(self) -> Space:
        """The parts of q, each with its count of `experiments`."""
        return self._repeated(self.problem.outputs)

    def describe(self) -> Description:
        """Return what a dataset keeps of this model."""
        about = self.problem.describe()
        return about.replace(outputs=self.outputs, state=self._repeated(about.state))

    def fingerprint(self) -> dict[str, str]:
        """Return a hash of each aspect of the physics, which changes with any edit of it."""
        aspects = defaultdict(list)
        for experiment in self._current():
            with experiment() as problem:
                for aspect, own in problem.fingerprint().items():
                    aspects[aspect].append(own)
        values = [own for one in self._experiments for _, own in one.values]
        hashes = {name: digest(*dict.fromkeys(own)) for name, own in aspects.items()}
        return hashes | {"experiments": digest(*values)}

    def with_finer_quadrature(self) -> Experiments:
        """Return the same model with each quadrature four degrees higher."""
        return Experiments(self.problem.with_finer_quadrature(), self._given)

    def linearize(self, m: np.ndarray) -> Stacked:
        """Solve all experiments at `m`, or raise a `SolveError` that names one that failed."""
        m, experiments = parameter_vector(m, self.parameters.size), self._current()
        together = self.problem.linearize_together
        groups = [together([experiments[k] for k in group], m) for group in self._groups]
        return groups[0] if len(groups) == 1 else Stacked(groups, len(m), self._groups)

    def _current(self) -> list[Experiment]:
        if (
            not self._given_at.is_current()
            or self._experiments[0].problem.solver is not self.solver
        ):
            self._prepare()
        return self._experiments

    def _prepare(self) -> None:
        self._given_at = Snapshot(arrays_of(*self._given))
        self._experiments, groups = [], defaultdict(list)
        arrays, in_matrix = arrays_of(*self._targets), self.problem.matrix_inputs
        for number, given in enumerate(self._given):
            values = {target: _value(target, given[target], number) for target in self._targets}
            pairs = list(zip(arrays, values.values(), strict=True))
            self._experiments.append(Experiment(number, self.problem.sibling(), pairs))
            key = b"".join(own.tobytes() for target, own in values.items() if target in in_matrix)
            groups[tuple(self.problem.state_space.mesh.comm.allgather(digest(key)))].append(number)
        self._groups = list(groups.values())

    def _repeated(self, space: Any) -> Space:
        count = len(self._given)
        starts = space.size * np.arange(count)[:, None]
        return Space(
            [
                replace(
                    p, size=count * p.size, experiments=count, entries=np.ravel(starts + p.entries)
                )
                for p in space
            ]
        )


def _value(target: fem.Constant | fem.Function, given: Any, number: int) -> np.ndarray:
    try:
        if isinstance(target, fem.Function):
            values = as_function(target.function_space, given, target.dtype).x.array
        else:
            given = given.value if isinstance(given, fem.Constant) else given
            values = np.broadcast_to(as_numbers(given, target.dtype), target.value.shape)
    except InputError as error:
        raise InputError(f"Experiment {number}: {error}") from None
    except TypeError, ValueError:
        raise InputError(
            f"Experiment {number} gives {given!r:.60} to something of the shape {target.ufl_shape}."
        ) from None
    if not np.isfinite(values).all():
        raise InputError(f"Experiment {number} has a value that is NaN or infinite.")
    return values.copy()
