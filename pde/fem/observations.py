"""What a problem reports of its state."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from dolfinx import fem
from dolfinx.fem import FunctionSpace
from numpy.typing import ArrayLike
from scipy import sparse
from ufl.algorithms import estimate_total_polynomial_degree, expand_derivatives

from dinokit.data import InputError, Part
from dinokit.data.readers.points import read_points
from dinokit.pde.fem.discretized import Discretized, Nonlinear, joined
from dinokit.pde.fem.integral_outputs import functional
from dinokit.pde.fem.locating import locate, point_values, reference_points
from dinokit.pde.fem.pieces import Piece, State
from dinokit.pde.fem.point_outputs import PointOutputs, components_of
from dinokit.pde.fem.variables import Variables


class Observation(Protocol):
    """What a problem needs to turn a state into outputs."""

    def discretize(self, variables: Variables, name: str | None = None) -> Discretized:
        """Return the observation of this state. Its parts take their names from `name`."""


class Sensors:
    """The state at some `points`: an array (n, dimension), or a table with columns x, y, z.

    Each sensor gives all components of the state in turn, or those of one `subspace`, given by its
    number or its name. The readings of each part of the state are a part of the output.

    Instead of the state, they can read any UFL expression: `of` takes (u) or (u, m) and returns
    one, or a dictionary that names several. Between cells, a sensor reads the values of one side.

        >>> from ufl import exp, grad
        >>> pressures = Sensors([(0.25, 0.5), (0.75, 0.5)], subspace=1)
        >>> fluxes = Sensors([(0.3, 0.4)], of=lambda u, m: -exp(m) * grad(u))
    """

    def __init__(
        self,
        points: ArrayLike | os.PathLike[str],
        *,
        subspace: int | str | None = None,
        of: Callable[..., Any] | None = None,
    ) -> None:
        _require_one(subspace, of)
        self._points, self._subspace, self._of = points, subspace, of

    def discretize(
        self, variables: Variables | FunctionSpace, name: str | None = None
    ) -> Discretized:
        """Return the map to the readings, or raise for a sensor outside the mesh."""
        variables = Variables.of(variables)
        state = variables.state
        points, labels = self._read(state.space.mesh)
        if ((cells := locate(state.space.mesh, points)) < 0).any():
            place = ", ".join(f"{x:.10g}" for x in points[cells.argmin()])
            raise InputError(
                f"Sensor {cells.argmin()} (counting from 0) at ({place}) lies outside the mesh. "
                "Move it inside or remove it."
            )
        if self._of is not None:
            named, forms = components_of(self._of, variables, name)
            sizes = [len(own) for own in named.values()]
            parts = _readings(list(named), sizes, points, labels)
            places = reference_points(state.space.mesh, points, cells)
            scalars = [one for own in named.values() for one in own]
            return Nonlinear(None, parts, forms, [PointOutputs(scalars, variables, cells, places)])
        pieces = state.select(self._subspace)[0]
        sizes = [piece.space.value_size for piece in pieces]
        parts = _readings(_names(name, state, pieces), sizes, points, labels)
        identity = sparse.eye_array(state.size, format="csr")
        rows = [point_values(piece.space, points, cells) @ identity[piece.dofs] for piece in pieces]
        order = np.argsort(np.hstack([part.entries for part in parts]))
        found = Discretized(sparse.vstack(rows, format="csr")[order], parts)
        return found.of_complex_state() if state.is_complex else found

    def _read(self, mesh: Any) -> tuple[np.ndarray, tuple[str, ...] | None]:
        """Return the points, and their names if a file has them."""
        given, dimension = self._points, mesh.geometry.dim
        if isinstance(given, str | os.PathLike):
            nodes = mesh.geometry.x if mesh.comm.size == 1 else None
            return read_points(given, dimension, within=nodes)
        try:
            points = np.array(given, dtype=np.float64)
        except TypeError, ValueError:
            raise InputError("The sensors must be equally long rows of numbers.") from None
        if points.ndim == 2 and dimension < points.shape[1] == 3:
            points = points if points[:, dimension:].any() else points[:, :dimension]
        if points.ndim != 2 or points.shape[1] != dimension or len(points) == 0:
            raise InputError(
                f"The sensors have the shape {points.shape}. They must be one row of {dimension} "
                "coordinates for each sensor."
            )
        if not np.isfinite(points).all():
            raise InputError("A sensor's coordinates are NaN or infinite.")
        return points, None


class Functionals:
    """Integrals of the state and the parameter. Each is a part of the output, in a unit of its own.

    `forms` takes (u) or (u, m) and returns a list of forms, or a dictionary that names them. An
    entry may also be any UFL function of the values `integral(form)`, such as a ratio.

        >>> from ufl import ds, dx, exp, grad
        >>> totals = Functionals(lambda u: {"heat": u * dx, "loss": 2.5 * u * ds})
        >>> energy = Functionals(lambda u, m: [exp(m) * grad(u) ** 2 * dx])
    """

    def __init__(self, forms: Callable[..., Sequence[Any] | Mapping[str, Any]]) -> None:
        self._forms = forms

    def discretize(
        self, variables: Variables | FunctionSpace, name: str | None = None
    ) -> Discretized:
        """Return the map to the integrals. Those that are linear in u become rows of a matrix."""
        variables = Variables.of(variables)
        given = variables.evaluate(self._forms)
        given = given if isinstance(given, Mapping | list | tuple) else [given]
        forms: dict[Any, Any] = dict(given if isinstance(given, Mapping) else enumerate(given))
        if not forms:
            raise InputError("`Functionals` got no form. Return one or more, such as [u * dx].")
        each = []
        for key, form in forms.items():
            own = key if isinstance(key, str) else (name or "q") + f"_{key}" * (len(forms) > 1)
            each.append(functional(form, variables, own, f"Functional {key}"))
        return joined(each)


class FullState:
    """Every degree of freedom of the state, or of its `subspace`, measured in the L2 norm.

    With `of`, as for `Sensors`, it is an expression such as a stress instead. That is interpolated
    into a discontinuous field, of at most the state's degree.

        >>> from ufl import exp, grad
        >>> velocity = FullState(subspace=0)
        >>> flux = FullState(of=lambda u, m: -exp(m) * grad(u))
    """

    def __init__(
        self, *, subspace: int | str | None = None, of: Callable[..., Any] | None = None
    ) -> None:
        _require_one(subspace, of)
        self._subspace, self._of = subspace, of

    def discretize(
        self, variables: Variables | FunctionSpace, name: str | None = None
    ) -> Discretized:
        """Return the map to the fields, with each part's nodes and mass matrix."""
        variables = Variables.of(variables)
        if self._of is not None:
            named, forms = components_of(self._of, variables, name)
            fields = [_field(own, scalars, variables) for own, scalars in named.items()]
            return replace(joined(fields), forms=forms)
        state = variables.state
        pieces, dofs = state.select(self._subspace)
        places = np.empty(state.size, dtype=np.int64)
        places[dofs] = np.arange(len(dofs))
        parts = [
            replace(piece, name=own, dofs=places[piece.dofs]).part(with_mass=True)
            for own, piece in zip(_names(name, state, pieces), pieces, strict=True)
        ]
        found = Discretized(sparse.eye_array(state.size, format="csr")[dofs], parts)
        return found.of_complex_state() if state.is_complex else found


def discretize_each(observation: Any, variables: Variables) -> dict[str | None, Discretized]:
    """Discretize one observation, or each of a dictionary that names several."""
    named = observation if isinstance(observation, Mapping) else {None: observation}
    if not named or not all(hasattr(one, "discretize") for one in named.values()):
        raise InputError(
            "`observation` must be Sensors(...), Functionals(...), FullState() or a dictionary "
            f"that names several of them, not {observation!r:.60}."
        )
    return {name: one.discretize(variables, name) for name, one in named.items()}


def _require_one(subspace: Any, of: Any) -> None:
    if subspace is not None and of is not None:
        raise InputError("Give `subspace` or `of`, not both: `of` gets the whole state.")


def _readings(
    names: list[str], sizes: list[int], points: np.ndarray, labels: tuple[str, ...] | None
) -> list[Part]:
    """Return the parts of outputs in which each point gives all its values in turn."""
    numbers = np.arange(len(points) * sum(sizes)).reshape(len(points), -1)
    blocks = np.split(numbers, np.cumsum(sizes)[:-1], axis=1)
    return [
        Part(name, block.size, points, block.shape[1], entries=block.ravel(), labels=labels)
        for name, block in zip(names, blocks, strict=True)
    ]


def _field(name: str, scalars: list[Any], variables: Variables) -> Discretized:
    own, count = variables.state.space, len(scalars)
    needed = max(estimate_total_polynomial_degree(expand_derivatives(one)) for one in scalars)
    degree = min(needed, own.ufl_element().embedded_superdegree)
    space = fem.functionspace(own.mesh, ("DG", degree, (count,) if count > 1 else ()))
    nodes = space.dofmap.list
    cells, local = np.divmod(np.argsort(nodes, axis=None), nodes.shape[1])
    outputs = PointOutputs(scalars, variables, cells, space.element.interpolation_points[local])
    part = Piece(name, space, np.arange(nodes.size * count)).part(with_mass=True)
    return Nonlinear(None, [part], (), [outputs])


def _names(name: str | None, state: State, pieces: list[Piece]) -> list[str]:
    if state.is_named and name is None:
        return [piece.name for piece in pieces]
    if len(pieces) == 1:
        return [name or "q"]
    own = [piece.name if state.is_named else piece.name.removeprefix("u_") for piece in pieces]
    return [f"{name or 'q'}_{suffix}" for suffix in own]
