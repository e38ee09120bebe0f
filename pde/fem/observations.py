"""What a problem reports of its state."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import ufl
from dolfinx.fem import FunctionSpace
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import InputError, Part
from dinokit.data.readers.points import read_points
from dinokit.pde.fem.assembly import assemble_vector
from dinokit.pde.fem.locating import locate, point_values
from dinokit.pde.fem.pieces import Piece, State
from dinokit.pde.fem.quadrature import with_quadrature
from dinokit.pde.fem.submeshes import entity_maps


@dataclass(frozen=True, eq=False)
class Discretized:
    """An observation of one state: q = `matrix` @ u, whose entries are the `parts`."""

    matrix: sparse.csr_array
    parts: list[Part]
    forms: Sequence[ufl.Form] = ()
    """Those whose constants and functions the matrix holds."""

    def value(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        """Return q."""
        return self.matrix @ u

    def derivatives(
        self, u: np.ndarray, m: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """Return dq/du, and dq/dm at a fixed u if that is not zero."""
        return self.matrix, None


class Observation(Protocol):
    """What a problem needs to turn a state into outputs."""

    def discretize(self, state: State, name: str | None = None) -> Discretized:
        """Return the observation of this state. Its parts take their names from `name`."""


class Sensors:
    """The state at some `points`: an array (n, dimension), or a CSV file with columns x, y, z.

    Each sensor gives all components of the state in turn, or those of one `subspace`, given by its
    number or its name. The readings of each part of the state are a part of the output.

        >>> pressures = Sensors([(0.25, 0.5), (0.75, 0.5)], subspace=1)
    """

    def __init__(
        self, points: ArrayLike | os.PathLike[str], *, subspace: int | str | None = None
    ) -> None:
        self._points, self._subspace = points, subspace

    def discretize(self, state: State | FunctionSpace, name: str | None = None) -> Discretized:
        """Return the matrix of point values, or raise for a sensor outside the mesh."""
        state = State.of(state)
        points = self._read(state.space.mesh.geometry.dim)
        if ((cells := locate(state.space.mesh, points)) < 0).any():
            place = ", ".join(f"{x:.10g}" for x in points[cells.argmin()])
            raise InputError(
                f"Sensor {cells.argmin()} (counting from 0) at ({place}) lies outside the mesh. "
                "Move it inside or remove it."
            )
        pieces = state.select(self._subspace)[0]
        sizes = [piece.space.value_size for piece in pieces]
        numbers = np.arange(len(points) * sum(sizes)).reshape(len(points), -1)
        entries = [block.ravel() for block in np.split(numbers, np.cumsum(sizes)[:-1], axis=1)]
        identity = sparse.eye_array(state.size, format="csr")
        rows = [point_values(piece.space, points, cells) @ identity[piece.dofs] for piece in pieces]
        parts = [
            Part(own, len(at), points, size, entries=at)
            for own, at, size in zip(_names(name, state, pieces), entries, sizes, strict=True)
        ]
        return Discretized(sparse.vstack(rows, format="csr")[np.argsort(np.hstack(entries))], parts)

    def _read(self, dimension: int) -> np.ndarray:
        given = self._points
        if isinstance(given, str | os.PathLike):
            points, source = read_points(given, dimension)[0], f" in {given}"
        else:
            try:
                points, source = np.array(given, dtype=np.float64), ""
            except TypeError, ValueError:
                raise InputError("The sensors must be equally long rows of numbers.") from None
        if points.ndim == 2 and dimension < points.shape[1] == 3 and not source:
            points = points if points[:, dimension:].any() else points[:, :dimension]
        if points.ndim != 2 or points.shape[1] != dimension or len(points) == 0:
            raise InputError(
                f"The sensors{source} have the shape {points.shape}. They must be one row of "
                f"{dimension} coordinates for each sensor. In a file with more columns, head the "
                f"coordinates {', '.join('xyz'[:dimension])}."
            )
        if not np.isfinite(points).all():
            raise InputError("A sensor's coordinates are NaN or infinite.")
        return points


class Functionals:
    """Integrals that are linear in the state. Each is a part of the output, in a unit of its own.

    `forms` takes the state and returns a list of forms, or a dictionary that names them.

        >>> from ufl import ds, dx
        >>> totals = Functionals(lambda u: {"heat": u * dx, "loss": 2.5 * u * ds})
    """

    def __init__(self, forms: Callable[[Any], Sequence[ufl.Form] | Mapping[str, ufl.Form]]) -> None:
        self._forms = forms

    def discretize(self, state: State | FunctionSpace, name: str | None = None) -> Discretized:
        """Assemble each functional as one row."""
        state = State.of(state)
        given = self._forms(ufl.TestFunction(state.space))
        given = [given] if isinstance(given, ufl.Form) else given
        forms: dict[Any, Any] = dict(given if isinstance(given, Mapping) else enumerate(given))
        if not forms:
            raise InputError("`Functionals` got no form. Return one or more, such as [u * dx].")
        rows: list[sparse.csr_array] = []
        parts = []
        for key, form in forms.items():
            if not isinstance(form, ufl.Form) or len(form.arguments()) != 1:
                raise InputError(
                    f"Functional {key} must be an integral of the state, as u * dx is."
                )
            try:
                row = assemble_vector(with_quadrature(form), entity_maps(form))
            except ufl.algorithms.check_arities.ArityMismatch:
                raise InputError(f"Functional {key} is not linear in the state.") from None
            if not row.any():
                raise InputError(f"Functional {key} is zero for every state. Check its tag.")
            own = key if isinstance(key, str) else (name or "q") + f"_{key}" * (len(forms) > 1)
            parts.append(Part(own, 1, entries=np.array([len(rows)])))
            rows.append(sparse.csr_array(row[None]))
        return Discretized(sparse.vstack(rows, format="csr"), parts, list(forms.values()))


class FullState:
    """Every degree of freedom of the state, or of its `subspace`, measured in the L2 norm.

    >>> velocity = FullState(subspace=0)
    """

    def __init__(self, *, subspace: int | str | None = None) -> None:
        self._subspace = subspace

    def discretize(self, state: State | FunctionSpace, name: str | None = None) -> Discretized:
        """Return rows of the identity, with each part's nodes and mass matrix."""
        state = State.of(state)
        pieces, dofs = state.select(self._subspace)
        places = np.empty(state.size, dtype=np.int64)
        places[dofs] = np.arange(len(dofs))
        parts = [
            replace(piece, name=own, dofs=places[piece.dofs]).part(with_mass=True)
            for own, piece in zip(_names(name, state, pieces), pieces, strict=True)
        ]
        return Discretized(sparse.eye_array(state.size, format="csr")[dofs], parts)


def discretize_each(observation: Any, state: State) -> dict[str | None, Discretized]:
    """Discretize one observation, or each of a dictionary that names several."""
    named = observation if isinstance(observation, Mapping) else {None: observation}
    if not named or not all(hasattr(one, "discretize") for one in named.values()):
        raise InputError(
            "`observation` must be Sensors(...), Functionals(...), FullState() or a dictionary "
            f"that names several of them, not {observation!r:.60}."
        )
    return {name: one.discretize(state, name) for name, one in named.items()}


def joined(observations: Sequence[Discretized]) -> Discretized:
    """Return the observation whose outputs are those of these, one after another."""
    starts = np.cumsum([0, *(one.matrix.shape[0] for one in observations)])
    parts = [
        replace(part, entries=start + part.entries)
        for one, start in zip(observations, starts, strict=False)
        for part in one.parts
    ]
    matrix = sparse.vstack([one.matrix for one in observations], format="csr")
    return Discretized(matrix, parts, [form for one in observations for form in one.forms])


def _names(name: str | None, state: State, pieces: list[Piece]) -> list[str]:
    if state.is_named and name is None:
        return [piece.name for piece in pieces]
    if len(pieces) == 1:
        return [name or "q"]
    own = [piece.name if state.is_named else piece.name.removeprefix("u_") for piece in pieces]
    return [f"{name or 'q'}_{suffix}" for suffix in own]
