"""What the entries of a flat vector mean: named parts, each with its own place, norm and scale."""

from __future__ import annotations  # Or the dataclasses would load scipy.sparse, which is slow.

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.mesh import Mesh
from dinokit.data.support.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    """One quantity, in one unit: a field, a grid, a few numbers or the readings of sensors.

    Its `size` values go experiment by experiment, then time by time, then point by point, and then
    component by component. The values of one experiment at one time are a frame.

        >>> Part("rates", 3, control=True)
        <Part rates: 3 numbers, a control>
        >>> Part.grid("height", [[0, 1], [0, 1, 2]]).interpolate(np.arange(6.0), [(0.5, 0.5)])
        array([2.])
    """

    name: str
    size: int
    points: np.ndarray | None = None
    """The nodes or sensors of a frame, (points, dimension)."""
    components: int = 1
    mass: scipy.sparse.csr_array | None = None
    """The matrix of a frame's inner product. None is the identity."""
    mesh: Mesh | None = None
    """Given for a field whose values at `points` determine it."""
    cell_nodes: np.ndarray | None = None
    """The rows of `points` in each cell of `mesh`, in any order. It may be left out for a field
    that is continuous and linear or quadratic, or constant in each cell."""
    axes: tuple[np.ndarray, ...] | None = None
    """For a grid, the coordinates along each axis."""
    nodal: Part | None = None
    """For a field that has no nodal values, such as zones or a Raviart-Thomas flux: a field of one
    frame that equals it."""
    to_nodal: scipy.sparse.csr_array | None = None
    """The matrix from a frame to the values of `nodal`."""
    times: np.ndarray | None = None
    experiments: int = 1
    control: bool = False
    """Whether the user chooses this part of a parameter. Otherwise it is random."""
    scale: float | None = None
    """How much the part varies, relative to the first of its space. Training measures it."""
    entries: np.ndarray = None  # type: ignore[assignment]
    """Where its values lie in the flat vector. If left out, they follow the earlier parts'."""
    labels: tuple[str, ...] | None = None
    """The name of each sensor or number of a frame, by which files of observations may list it."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w{1,64}", self.name):
            raise InputError(
                f"A part cannot be named {self.name!r}. Use up to 64 letters, digits and "
                "underscores."
            )
        frame = self.size // self.frames
        sizes = [] if self.points is None else [len(self.points) * self.components]
        sizes += [] if self.mass is None else list(self.mass.shape)
        fits = all(size == frame for size in sizes) and self.size % self.frames == 0
        if (
            not fits
            or self.size < 1
            or (self.entries is not None and len(self.entries) != self.size)
        ):
            raise InputError(
                f"The part {self.name} has {self.size} values in {self.frames} frame(s), which do "
                "not fit its points, its mass matrix or its entries."
            )

    @classmethod
    def grid(cls, name: str, axes: Sequence[ArrayLike], **others: Any) -> Part:
        """Return a field that is multilinear on a grid, whose last axis runs fastest."""
        lines = tuple(np.asarray(axis, dtype=np.float64) for axis in axes)
        mesh, times = Mesh.grid(lines), others.get("times")
        frames = others.get("experiments", 1) * (1 if times is None else len(times))
        size = frames * len(mesh.points) * others.get("components", 1)
        return cls(name, size, mesh.points, mesh=mesh, cell_nodes=mesh.cells, axes=lines, **others)

    def __repr__(self) -> str:
        return f"<Part {self.name}: {self.summary}>"

    @property
    def summary(self) -> str:
        """What the part is, in a few words."""
        kind = "numbers" if self.points is None else "values at points"
        words = [f"a field of {self.size} values" if self.is_field else f"{self.size} {kind}"]
        words += [f"{self.components} components"] * (self.components > 1)
        words += [] if self.times is None else [f"{len(self.times)} times"]
        words += [f"{self.experiments} experiments"] * (self.experiments > 1)
        return ", ".join(words + ["a control"] * self.control)

    @property
    def frames(self) -> int:
        """The number of experiments times the number of times."""
        return self.experiments * (1 if self.times is None else len(self.times))

    @property
    def is_field(self) -> bool:
        """Whether the values stand for a function on a domain."""
        return not (self.mass is None and self.mesh is None and self.nodal is None)

    @property
    def coordinates(self) -> np.ndarray | None:
        """The point of each value, (size, dimension)."""
        if self.points is None:
            return None
        return np.tile(np.repeat(self.points, self.components, axis=0), (self.frames, 1))

    @cached_property
    def inner_product(self) -> scipy.sparse.csr_array:
        """The matrix of the part's own inner product, summed over its frames."""
        if self.mass is None:
            return scipy.sparse.eye_array(self.size, format="csr")
        return scipy.sparse.kron(scipy.sparse.eye_array(self.frames), self.mass, format="csr")

    def norms(self, values: np.ndarray) -> np.ndarray:
        """Return the norm of each row of (k, size)."""
        weighted = values.T if self.mass is None else self.inner_product @ values.T
        return np.sqrt(np.einsum("ki,ik->k", values, weighted).clip(min=0))

    def at_nodes(self, values: np.ndarray) -> tuple[Part, np.ndarray]:
        """Return a part with the nodes, and its values (experiments, times, nodes, components)."""
        part, frames = self.nodal or self, np.reshape(values, (self.frames, -1))
        frames = frames if self.to_nodal is None else (self.to_nodal @ frames.T).T
        return part, frames.reshape(
            self.experiments, self.frames // self.experiments, -1, part.components
        )

    def interpolation(self, points: ArrayLike, *, margin: float = 0.0) -> scipy.sparse.csr_array:
        """Return the matrix from the part's values to those at `points` (n, dimension).

        These go frame by frame, point by point and component by component. Points may lie outside
        the mesh by about `margin` cells.
        """
        field = self.nodal or self
        if field.mesh is None or field.points is None or field.nodes_of_cells is None:
            raise InputError(
                f"The part {self.name} ({self.summary}) is not a field on a known mesh, so it has "
                "no values at other points."
            )
        at = np.asarray(points, dtype=np.float64)
        if at.shape[1:] != field.points.shape[1:] or not np.isfinite(at).all():
            raise InputError(
                f"The points have the shape {at.shape}. They must be finite rows of "
                f"{field.points.shape[1]} coordinates."
            )
        matrix = field.mesh.interpolation(field.points, field.nodes_of_cells, at, margin)
        matrix = scipy.sparse.kron(matrix, scipy.sparse.eye_array(field.components), format="csr")
        matrix = matrix if self.to_nodal is None else matrix @ self.to_nodal
        return scipy.sparse.kron(scipy.sparse.eye_array(self.frames), matrix, format="csr")

    def interpolate(self, values: ArrayLike, points: ArrayLike) -> np.ndarray:
        """Apply `interpolation` to the part's values (size,) or to rows (k, size)."""
        return (self.interpolation(points) @ np.asarray(values).T).T

    @cached_property
    def nodes_of_cells(self) -> np.ndarray | None:
        """`cell_nodes`, or else the nodes found at the cells' vertices, midpoints or centres."""
        mesh = self.mesh
        if mesh is None or self.points is None or mesh.dimension == 0:
            return None
        if self.cell_nodes is not None:
            return self.cell_nodes
        tree, corners = scipy.spatial.KDTree(self.points), mesh.points[mesh.cells]
        if (tree.query(self.points, [2])[0] == 0).any():
            return None
        tolerance = 1e-5 * np.linalg.norm(corners[:, 0] - corners[:, 1], axis=1).min()
        places = mesh.corner_places()
        vertices = [(v, v) for v in range(len(places))]
        halves = {
            tuple(places[a] + places[b]): (a, b)
            for a, b in itertools.product(range(len(places)), repeat=2)
        }
        candidates = [corners[:, pairs].mean(axis=2) for pairs in (list(halves.values()), vertices)]
        for wanted in [*candidates, corners.mean(axis=1, keepdims=True)]:
            distances, found = tree.query(wanted, distance_upper_bound=tolerance)
            if np.isfinite(distances).all():
                return found
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Space:
    """The named `parts` of a parameter, a state or an output. Vectors themselves stay flat.

    Bases and losses measure in the sum of the parts' squared norms, each divided by its scale, so
    that no part hides another whatever their units.

        >>> space = Space([Part("stiffness", 2), Part("load", 1)])
        >>> space.split(space.join({"stiffness": [2e11, 7e10], "load": 5}))["load"]
        array([5.])
    """

    parts: Sequence[Part]
    is_anonymous: bool = False
    """Whether nobody has said what the entries are, so that they may be in several units."""

    def __post_init__(self) -> None:
        starts = itertools.accumulate((part.size for part in self.parts), initial=0)
        placed = tuple(
            part
            if part.entries is not None
            else replace(part, entries=start + np.arange(part.size))
            for part, start in zip(self.parts, starts, strict=False)
        )
        object.__setattr__(self, "parts", placed)
        if not placed or len(set(self.names)) < len(placed):
            raise InputError(f"The parts {self.names} must be one or more, with different names.")
        every = np.concatenate([part.entries for part in placed])
        if not np.array_equal(np.sort(every), np.arange(len(every))):
            raise InputError(f"The parts {self.names} must hold each entry of the vector once.")

    def __repr__(self) -> str:
        return f"Space({list(self.parts)})"

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)

    def __getitem__(self, name: str) -> Part:
        if name not in self.names:
            raise InputError(f"There is no part {name!r}. The parts are: {', '.join(self.names)}.")
        return self.parts[self.names.index(name)]

    @property
    def names(self) -> list[str]:
        """The names of the parts, in order."""
        return [part.name for part in self.parts]

    @property
    def size(self) -> int:
        """The length of a vector."""
        return sum(part.size for part in self.parts)

    @property
    def has_fields(self) -> bool:
        """Whether any part is a field."""
        return any(part.is_field for part in self.parts)

    @cached_property
    def coordinates(self) -> np.ndarray | None:
        """The point of each entry, (size, dimension), if all parts have points."""
        known = [points for part in self.parts if (points := part.coordinates) is not None]
        if len(known) < len(self.parts) or len({points.shape[1] for points in known}) > 1:
            return None
        return self.join(
            {n: points.T for n, points in zip(self.names, known, strict=True)}
        ).T.copy()

    @cached_property
    def scales(self) -> np.ndarray:
        """The scale of each entry's part."""
        return self.join({part.name: part.scale or 1.0 for part in self.parts})

    @cached_property
    def inner_product(self) -> scipy.sparse.csr_array:
        """The matrix of the inner product in which each part is divided by its scale."""
        return sum(self.inner_product_of(part) / (part.scale or 1.0) ** 2 for part in self.parts)

    def inner_product_of(self, part: Part) -> scipy.sparse.csr_array:
        """Return the matrix (size, size) of one part's own inner product."""
        own = part.inner_product.tocoo()
        places = part.entries[own.row], part.entries[own.col]
        return scipy.sparse.csr_array((own.data, places), shape=(self.size, self.size))

    def with_scales(self, scales: Iterable[float | None]) -> Space:
        """Return the space with one scale for each part."""
        pairs = zip(self.parts, scales, strict=True)
        return replace(self, parts=[replace(part, scale=scale) for part, scale in pairs])

    def split(self, vectors: Any) -> dict[str, Any]:
        """Return each part's values by name, from an array or tensor (..., size)."""
        vectors = vectors if hasattr(vectors, "shape") else np.asarray(vectors)
        if tuple(vectors.shape[-1:]) != (self.size,):
            raise InputError(
                f"The values have the shape {tuple(vectors.shape)}, and must be (..., {self.size})."
            )
        return {part.name: vectors[..., part.entries] for part in self.parts}

    def join(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """Undo `split`. One number stands for all of a part's values."""
        if missing := [name for name in self.names if name not in values]:
            raise InputError(f"The part {missing[0]} has no values. Give each of {self.names}.")
        arrays = {name: np.asarray(given, dtype=np.float64) for name, given in values.items()}
        rows = np.broadcast_shapes(*(array.shape[:-1] for array in arrays.values()))
        vectors = np.empty((*rows, self.size))
        for name, array in arrays.items():
            if array.shape[-1:] not in ((), (1,), ((part := self[name]).size,)):
                raise InputError(f"The part {name} has {part.size} values, not {array.shape[-1]}.")
            vectors[..., self[name].entries] = array
        return vectors

    def difference(self, other: Space) -> str | None:
        """Say how the other space's entries differ from these, as far as both are known."""
        if self.size != other.size:
            return f"they have {other.size} entries, not {self.size}"
        if self.is_anonymous or other.is_anonymous:
            return _other_points("they", self.coordinates, other.coordinates)
        for own, theirs in itertools.zip_longest(self.parts, other.parts):
            if own is None or theirs is None or not np.array_equal(own.entries, theirs.entries):
                return f"they have the parts {other!r}, not {self!r}"
            if own.name != theirs.name and theirs.name in self.names:
                return f"they have the parts {other.names}, not {self.names}"
            if cause := _other_points(f"those of {own.name}", own.points, theirs.points):
                return cause
            if own.times is not None and not _agree(own.times, theirs.times):
                return f"those of {own.name} are taken at other times"
        return None


def _other_points(subject: str, ours: np.ndarray | None, theirs: np.ndarray | None) -> str | None:
    if ours is None or theirs is None or _agree(ours, theirs):
        return None
    return f"{subject} lie at other points, or in another order"


def _agree(ours: np.ndarray, theirs: np.ndarray | None) -> bool:
    """Compare to a millionth of the extent, which may lie far from the origin."""
    if theirs is None or ours.shape != theirs.shape:
        return False
    largest = np.abs(ours).max()
    tolerance = 1e-6 * (np.ptp(ours, axis=0).max() or largest) + 1e-12 * largest
    return bool(np.abs(ours - theirs).max() <= tolerance)
