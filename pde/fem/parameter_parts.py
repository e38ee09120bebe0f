"""The kinds of part that a problem's parameter can have."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import basix.ufl
import dolfinx
import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import BoundedPrior, InputError, Part, Prior, UniformPrior
from dinokit.pde.fem.locating import locate, point_values
from dinokit.pde.fem.pieces import Piece, pieces_of
from dinokit.pde.fem.spaces import OfPoints, size_of
from dinokit.pde.fem.submeshes import are_related


@dataclass(frozen=True, eq=False)
class Placed:
    """A part on a problem's mesh: its values give a function of `space`, through `expansion`."""

    space: fem.FunctionSpace
    expansion: sparse.csr_array | None = None

    @property
    def size(self) -> int:
        """The number of the part's values."""
        return size_of(self.space) if self.expansion is None else int(self.expansion.shape[1])


class ParameterPart(ABC):
    """One named entry of a problem's `parameters`."""

    prior: Any

    @abstractmethod
    def space_on(self, mesh: Any) -> fem.FunctionSpace:
        """Return the space on which forms over this mesh see the part."""

    def place(self, mesh: Any) -> Placed:
        """Return that space, and how the part's values give a function of it."""
        return Placed(self.space_on(mesh))

    @abstractmethod
    def describe(self, name: str, placed: Placed, *, by_component: bool) -> list[Part]:
        """Return what a dataset keeps of the part, with entries that count from 0."""


class Field(ParameterPart):
    """A function of a FEniCSx `space`, whose degrees of freedom have the `prior`.

    The space may lie on the state's mesh, on a submesh of it such as a piece of the boundary, or on
    another mesh that covers it, such as a coarser one. From another mesh the field is interpolated
    into the same element on the state's mesh.

        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> from dinokit.pde import BiLaplacianPrior
        >>> W = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1))
        >>> conductivity = Field(W, BiLaplacianPrior(W, variance=1.0, correlation_length=0.5))
    """

    def __init__(self, space: fem.FunctionSpace, prior: Any = None) -> None:
        if not isinstance(space, fem.FunctionSpace):
            raise InputError(f"A field needs a FEniCSx function space, not {space!r:.60}.")
        if getattr(prior, "space", space) != space:
            raise InputError("The prior was built on another space than its field's.")
        self.space, self.prior = space, prior

    def space_on(self, mesh: Any) -> fem.FunctionSpace:
        if are_related(self.space.mesh, mesh):
            return self.space
        element = self.space.ufl_element()
        if element.is_mixed or not self.space.element.interpolation_ident:
            raise InputError("A field on another mesh than the state's needs a Lagrange element.")
        kind = "DG" if element.discontinuous else "P"
        return fem.functionspace(mesh, (kind, element.degree, self.space.value_shape))

    def place(self, mesh: Any) -> Placed:
        space = self.space_on(mesh)
        return Placed(space, None if space is self.space else values_at_nodes(self.space, space))

    def describe(self, name: str, placed: Placed, *, by_component: bool) -> list[Part]:
        pieces = pieces_of(self.space, name, by_component=by_component)
        return [piece.part(with_mass=True) for piece in pieces]


class Zones(ParameterPart):
    """One number in each zone of the state's mesh, with their `prior`.

    `zones` gives each cell a label: the mesh's cell tags, an array, or a function of the cells'
    midpoints (3, n). The numbers go by rising label. The part is zero in a cell without a tag.

        >>> from dinokit.data import IndependentPrior
        >>> layers = Zones(lambda x: np.floor(4 * x[1]), IndependentPrior(mean=0.0, std=1.0))
    """

    def __init__(
        self, zones: dolfinx.mesh.MeshTags | OfPoints | ArrayLike, prior: Any = None
    ) -> None:
        self.zones, self.prior = zones, prior

    def space_on(self, mesh: Any) -> fem.FunctionSpace:
        return fem.functionspace(mesh, ("DG", 0))

    def place(self, mesh: Any) -> Placed:
        space, zones = self.space_on(mesh), self.zones
        dofs = space.dofmap.list[:, 0]
        if isinstance(zones, dolfinx.mesh.MeshTags):
            if zones.topology is not mesh.topology._cpp_object or zones.dim != mesh.topology.dim:
                raise InputError("The tags of zones must be cell tags of the state's mesh.")
            dofs, zones = dofs[zones.indices], zones.values
        elif callable(zones):
            zones = zones(space.tabulate_dof_coordinates()[dofs].T)
        labels = np.asarray(zones)
        if labels.shape != dofs.shape or len(dofs) == 0 or (labels != labels).any():
            raise InputError(
                f"The zones' labels have the shape {labels.shape}, or hold NaN. Give one for each "
                f"of the {len(dofs)} cells."
            )
        names, numbers = np.unique(labels, return_inverse=True)
        shape = (size_of(space), len(names))
        return Placed(space, sparse.csr_array((np.ones(len(dofs)), (dofs, numbers)), shape))

    def describe(self, name: str, placed: Placed, *, by_component: bool) -> list[Part]:
        cells = Piece(name, placed.space, np.arange(size_of(placed.space))).part(with_mass=True)
        assert placed.expansion is not None
        volumes = placed.expansion.T @ cells.inner_product
        mass = sparse.csr_array(volumes @ placed.expansion)
        centres = volumes @ cells.points / mass.diagonal()[:, None]
        nodal = replace(cells, mass=None)
        entries = np.arange(placed.size)
        return [
            Part(
                name,
                placed.size,
                centres,
                mass=mass,
                nodal=nodal,
                to_nodal=placed.expansion,
                entries=entries,
            )
        ]


class Numbers(ParameterPart):
    """`size` numbers with their `prior`. A form sees one as a scalar, and several as a vector.

    A prior alone in `parameters` stands for as many numbers as it has entries.

        >>> from dinokit.data import UniformPrior
        >>> loads = Numbers(3, UniformPrior(0.0, 1e4))
    """

    def __init__(self, size: int = 1, prior: Any = None) -> None:
        if not isinstance(size, int | np.integer) or not 1 <= size <= 1000:
            raise InputError(
                f"A part cannot have {size!r} numbers. Give a count from 1 to 1000, or use a Field."
            )
        self.size, self.prior = int(size), prior

    def space_on(self, mesh: Any) -> fem.FunctionSpace:
        shape = () if self.size == 1 else (self.size,)
        return fem.functionspace(mesh, basix.ufl.real_element(mesh.basix_cell(), shape))

    def describe(self, name: str, placed: Placed, *, by_component: bool) -> list[Part]:
        return [Part(name, self.size, entries=np.arange(self.size))]


class Control(ParameterPart):
    """A part that the user chooses, and that `optimize` may set: a count of numbers, or any part.

    Datasets draw it uniformly between its `bounds`, each one number or one for each entry. A part
    with a prior is drawn from that, which bounds turn into a `BoundedPrior`.

        >>> rates = Control(49, bounds=(-4, 4))
        >>> heating = Control(Zones(lambda x: x[0] > 0.5), bounds=(0, [100, 250]))
    """

    def __init__(
        self,
        part: int | ParameterPart | Prior,
        *,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        self._part = Numbers(int(part)) if isinstance(part, int | np.integer) else as_part(part)
        self.prior = prior = self._part.prior
        if bounds is not None:
            if not hasattr(bounds, "__len__") or len(bounds) != 2:
                raise InputError(
                    f"A control's bounds are a pair (lower, upper), not {bounds!r:.60}."
                )
            self.prior = UniformPrior(*bounds) if prior is None else BoundedPrior(prior, *bounds)

    def space_on(self, mesh: Any) -> fem.FunctionSpace:
        return self._part.space_on(mesh)

    def place(self, mesh: Any) -> Placed:
        return self._part.place(mesh)

    def describe(self, name: str, placed: Placed, *, by_component: bool) -> list[Part]:
        parts = self._part.describe(name, placed, by_component=by_component)
        return [replace(part, control=True) for part in parts]


def as_part(given: Any) -> ParameterPart:
    """Return a part, for which a function space or a prior of numbers may stand."""
    if isinstance(given, ParameterPart):
        return given
    if isinstance(given, fem.FunctionSpace):
        return Field(given)
    if isinstance(given, Prior):
        space = getattr(given, "space", None) or getattr(given.latent, "space", None)
        return Numbers(given.dimension, given) if space is None else Field(space, given)
    raise InputError(
        f"{given!r:.60} is no part of a parameter. Give a Field, Zones, Numbers, Control or prior."
    )


def values_at_nodes(
    source: fem.FunctionSpace, target: fem.FunctionSpace, nodes: np.ndarray | None = None
) -> sparse.csr_array:
    """Return the matrix from `source` to its values at the `nodes` of `target`, by default all."""
    points = inside = target.tabulate_dof_coordinates()
    if target.ufl_element().discontinuous:  # Such a node belongs to one side of a jump.
        centres, of_cells = np.empty_like(points), target.dofmap.list
        centres[of_cells] = points[of_cells].mean(axis=1, keepdims=True)
        inside = points + 1e-3 * (centres - points)
    if nodes is not None:
        points, inside = points[nodes], inside[nodes]
    if ((cells := locate(source.mesh, inside)) < 0).any():
        place = ", ".join(f"{x:.6g}" for x in points[cells.argmin(), : target.mesh.geometry.dim])
        raise InputError(
            f"A field is needed at ({place}), which lies outside its mesh. Let its mesh cover the "
            "state's, or cut it from that one with `dolfinx.mesh.create_submesh`."
        )
    return point_values(source, points, cells)
