"""A FEniCSx mesh with its tags, from a file of any usual format."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import basix.ufl
import dolfinx
import numpy as np
import scipy
import ufl
from dolfinx.mesh import Mesh, MeshTags
from mpi4py import MPI

from dinokit.data import InputError
from dinokit.data.readers.meshes import read_mesh_file
from dinokit.data.readers.meshes.content import VERTEX_ORDER, Block, Group
from dinokit.data.readers.meshes.groups import groups_of
from dinokit.pde.generation.ranks import together

_CELLS = {"line": "interval", "triangle": "triangle", "quad": "quadrilateral"}
_CELLS |= {"tetra": "tetrahedron", "hexahedron": "hexahedron"}
_FLAT = 1e-6  # Of the mesh's extent. Many files hold only six or seven digits.


class GroupNumbers(dict[str, int]):
    """The tag of each named group."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._members: dict[str, tuple[int, np.ndarray]] = {}
        self._faults: dict[str, str] = {}

    def __missing__(self, name: str) -> NoReturn:
        unknown = f"{self._path} has no group {name!r}. It has: {', '.join(self) or 'none'}."
        raise InputError(self._faults.get(name, unknown))

    def entities(self, name: str) -> tuple[int, np.ndarray]:
        """Return the dimension and the entities of a group, which may also be edges or points."""
        return self._members[name] if name in self else self.__missing__(name)


class TaggedMesh(NamedTuple):
    """A mesh with the tags that its file has, or None where it has none.

    `tags` has the number of each named group, and `tags.entities(name)` its dimension and members.

        >>> deck = "*Node\\n1, 0\\n2, 1\\n*Element, type=T2D2, elset=rod\\n1, 1, 2"
        >>> _ = Path("rod.inp").write_text(deck)
        >>> mesh, cell_tags, facet_tags, tags = read_mesh("rod.inp")
        >>> cell_tags.find(tags["rod"]).tolist(), facet_tags
        ([0], None)
    """

    mesh: Mesh
    cell_tags: MeshTags | None
    facet_tags: MeshTags | None
    tags: GroupNumbers


def read_mesh(
    path: str | os.PathLike[str],
    facets: str | os.PathLike[str] | None = None,
    *,
    tags: str | Collection[str] | None = None,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> TaggedMesh:
    """Read a mesh from Gmsh, XDMF, Abaqus, VTK, Medit, Exodus, legacy FEniCS or meshio's others.

    The cells are those of the highest dimension. A coordinate that is the same for all nodes, up to
    rounding, is dropped, so a flat mesh is two-dimensional. Groups may overlap: an entity is then
    listed once for each, and `find`, `dx` and `ds` give each group whole.

    - `path`: the mesh's file, whose suffix tells its format.
    - `facets`: a second file with the tags of the facets.
    - `tags`: the name of the cell data that holds the tags, where several arrays could. Give two
      names if cells and facets differ, or `()` for none.
    - `comm`: the ranks to spread the mesh over, for `ranks_per_sample`. The call is collective.

        >>> import meshio
        >>> corners = [(0.0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)]
        >>> cells = [("triangle", [(0, 1, 2), (0, 2, 3)])]
        >>> meshio.write_points_cells("square.vtu", corners, cells, cell_data={"rock": [[4, 7]]})
        >>> square = read_mesh("square.vtu")
        >>> square.mesh.geometry.dim, sorted(square.cell_tags.values.tolist())
        (2, [4, 7])
    """
    if comm.size > 1:
        return _spread(comm, lambda: read_mesh(path, facets, tags=tags))
    content = read_mesh_file(path := Path(path))
    content.join_loose_cells()
    cells, chosen = content.cells(), [tags] if isinstance(tags, str) else tags
    groups = groups_of(content, None if facets is None else Path(facets), chosen)
    mesh, node_of_vertex = _create(cells, content.points, path)
    return _tagged(mesh, node_of_vertex, groups, path)


def _create(cells: Block, points: np.ndarray, path: Path) -> tuple[Mesh, np.ndarray]:
    """Return the mesh and the file's node of each vertex. FEniCSx would abort on bad cells."""
    if cells.shape not in _CELLS:
        raise InputError(
            f"{path} has {cells.shape}s as cells. Mesh it with tetrahedra or hexahedra."
        )
    corners = np.sort(cells.vertices)
    if (collapsed := (corners[:, 1:] == corners[:, :-1]).any(axis=1)).any():
        raise InputError(
            f"Cell {np.argmax(collapsed)} (counting from 0) of {path} has one node at two corners. "
            "Mesh it without collapsed cells."
        )
    # Some formats repeat a cell for each group that it is in.
    nodes = cells.nodes[np.sort(np.unique(_labels(corners), return_index=True)[1])]
    used, nodes = np.unique(nodes, return_inverse=True)
    x = _without_flat_axes(points[used], cells.dimension, path)
    degree, nodes, x = _in_fenicsx_order(cells.shape, nodes, x, path)
    element = _lagrange(cells.shape, degree, x.shape[1])
    sides = basix.topology(element.cell_type)[-2]
    meeting = np.bincount(_labels(nodes[:, sides].reshape(len(nodes) * len(sides), -1))).max()
    if meeting > 2 and x.shape[1] == cells.dimension:
        raise InputError(f"Cells of {path} overlap: {meeting} share one facet. Mesh it again.")
    mesh = dolfinx.mesh.create_mesh(
        MPI.COMM_SELF, nodes, ufl.Mesh(element), x, max_facet_to_cell_links=max(2, int(meeting))
    )
    vertices = mesh.topology.connectivity(cells.dimension, 0).array.reshape(len(nodes), -1)
    node_of_vertex = np.empty(vertices.max() + 1, dtype=np.int64)
    node_of_vertex[vertices] = used[nodes[mesh.topology.original_cell_index, : vertices.shape[1]]]
    return mesh, node_of_vertex


def _without_flat_axes(x: np.ndarray, dimension: int, path: Path) -> np.ndarray:
    extents = np.ptp(x, axis=0)
    if np.count_nonzero(extents) < dimension:
        raise InputError(f"The {dimension}D cells of {path} have no volume. Check its coordinates.")
    keep = extents > _FLAT * extents.max()
    keep[np.argsort(-extents)[:dimension]] = True
    return np.ascontiguousarray(x[:, keep])


def _in_fenicsx_order(
    shape: str, nodes: np.ndarray, x: np.ndarray, path: Path
) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the degree of the cells, their nodes in the order of FEniCSx, and the points.

    Formats and programs differ in the order of the nodes between the vertices, so each is known by
    where it lies.
    """
    linear, count = _lagrange(shape, 1).basix_element, nodes.shape[1]
    order = VERTEX_ORDER.get(shape, list(range(linear.dim)))
    if count == linear.dim:
        return 1, nodes[:, order], x
    is_hollow = (shape, count) in (("quad", 8), ("hexahedron", 20))
    degrees = (n for n in range(2, 7) if is_hollow or _lagrange(shape, n).dim == count)
    if (degree := next(degrees, None)) is None:
        raise InputError(
            f"{path} has {_CELLS[shape]} cells of {count} nodes, which FEniCSx lacks. Save a mesh "
            "of first or second order."
        )
    places = _lagrange(shape, degree).basix_element.points
    some = x[nodes[:: 1 + len(nodes) // 500]]
    straight = linear.tabulate(0, places[linear.dim : count])[0, :, :, 0] @ some[:, order]
    misses = np.square(straight[:, :, None] - some[:, None, linear.dim :]).sum(axis=(0, 3))
    nodes = nodes[:, [*order, *(linear.dim + scipy.optimize.linear_sum_assignment(misses)[1])]]
    return degree, *(_with_centres(shape, nodes, x) if is_hollow else (nodes, x))


def _with_centres(shape: str, nodes: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add the nodes in the faces and cells that those of 8 or 20 nodes lack. No shape changes."""
    full, count = _lagrange(shape, 2).basix_element, nodes.shape[1]
    values = np.asarray(basix.ufl.element("S", _CELLS[shape], 2).tabulate(0, full.points))[0]
    centres = values[count:] @ np.linalg.inv(values[:count]) @ x[nodes]
    for entities in basix.topology(full.cell_type)[2:]:
        labels = _labels(nodes[:, entities].reshape(len(nodes) * len(entities), -1))
        added = np.empty((labels.max() + 1, x.shape[1]))
        added[labels] = centres[:, : len(entities)].reshape(len(labels), -1)
        nodes = np.hstack([nodes, len(x) + labels.reshape(len(nodes), -1)])
        x, centres = np.vstack([x, added]), centres[:, len(entities) :]
    return nodes, x


def _lagrange(shape: str, degree: int, *components: int) -> Any:
    variant = basix.LagrangeVariant.equispaced if degree > 2 else basix.LagrangeVariant.unset
    return basix.ufl.element("P", _CELLS[shape], degree, variant, shape=components or None)


def _tagged(mesh: Mesh, node_of_vertex: np.ndarray, groups: list[Group], path: Path) -> TaggedMesh:
    top, numbers = mesh.topology.dim, GroupNumbers(path)
    for lower in range(top):
        mesh.topology.create_connectivity(lower, top)
    members = _find_members(mesh, node_of_vertex, groups)
    taken = {number for _, number, _ in members}
    free = (number for number in itertools.count(1) if number not in taken)
    tagged: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for (name, number, dimension), entities in members.items():
        if (entities < 0).any():
            fault = (
                f"The group {name or number!r} of {path} is not made of sides of the mesh's cells. "
                "Embed it in the mesh, as Gmsh's `fragment` does, or remove it."
            )
            if number is not None and dimension == top - 1:
                raise InputError(fault)
            numbers._faults[name] = fault
            continue
        tagged[dimension][number := next(free) if number is None else number] = entities
        if name and sum(other == name for other, _, _ in members) > 1:
            numbers._faults[name] = (
                f"{path} has several groups {name!r}. Add the dimension: '{name}:{dimension}'."
            )
            name = f"{name}:{dimension}"
        if name:
            numbers[name], numbers._members[name] = number, (dimension, entities)
    cell_tags, facet_tags = (_mesh_tags(mesh, d, tagged[d]) for d in (top, top - 1))
    return TaggedMesh(mesh, cell_tags, facet_tags, numbers)


def _find_members(
    mesh: Mesh, node_of_vertex: np.ndarray, groups: list[Group]
) -> dict[tuple[str, int | None, int], np.ndarray]:
    """Return the entities of each group by name, number and dimension, with -1 for one unknown."""
    topology, top = mesh.topology, mesh.topology.dim

    def nodes_of(dimension: int) -> np.ndarray:
        topology.create_connectivity(dimension, 0)
        links = topology.connectivity(dimension, 0)
        return node_of_vertex[links.array.reshape(links.num_nodes, -1)]

    pieces = defaultdict(list)
    sets = [group for group in groups if group.is_node_set]
    groups = [group for group in groups if not group.is_node_set and len(group.vertices)]
    for dimension in sorted({group.dimension for group in groups}, reverse=True):
        known, own = nodes_of(dimension), [g for g in groups if g.dimension == dimension]
        fitting = [g.vertices for g in own if g.vertices.shape[1] == known.shape[1]]
        labels = _labels(np.concatenate([known, *fitting]))
        entity = np.full(labels.max() + 1, -1)
        entity[labels[: len(known)]], done = np.arange(len(known)), len(known)
        for group in own:
            count = len(group.vertices) * (group.vertices.shape[1] == known.shape[1])
            pieces[group[:3]].append(entity[labels[done : done + count]] if count else [-1])
            done += count
    names, boundary = (
        {group.name for group in groups},
        dolfinx.mesh.exterior_facet_indices(topology),
    )
    for group in sets:
        inside = np.isin(node_of_vertex, group.vertices)
        if group.name not in names and inside.any():
            facets = boundary[np.isin(nodes_of(top - 1)[boundary], group.vertices).all(axis=1)]
            dimension, found = (top - 1, facets) if len(facets) else (0, np.flatnonzero(inside))
            pieces[group.name, None, dimension].append(found)
    return {key: np.unique(np.concatenate(found)).astype(np.int32) for key, found in pieces.items()}


def _spread(comm: MPI.Intracomm, read: Callable[[], TaggedMesh]) -> TaggedMesh:
    """Read the mesh on the first rank, and give each rank its cells with their groups."""
    whole = together(comm, lambda: None if comm.rank else read())
    shape, degree, width, numbers, by_nodes = comm.bcast(whole and _portable(whole))
    element = _lagrange(shape, degree, width)
    nodes, x = np.empty((0, element.dim // width)), np.empty((0, width))
    if whole is not None:
        nodes, x = whole.mesh.geometry.dofmaps[0], whole.mesh.geometry.x[:, :width].copy()
    del whole
    partitioner: Any = dolfinx.mesh.create_cell_partitioner  # Its stubs lack this overload.
    ghosts = partitioner(dolfinx.mesh.GhostMode.shared_facet, 2)
    mesh = dolfinx.mesh.create_mesh(comm, nodes.astype(np.int64), ufl.Mesh(element), x, ghosts)
    top, own = mesh.topology.dim, defaultdict[int, dict[int, np.ndarray]](dict)
    for dimension, groups in by_nodes.items():
        known = mesh.geometry.input_global_indices[_corners(mesh, dimension)]
        ends = np.cumsum([len(known), *map(len, groups.values())])
        ours, *theirs = np.split(_labels(np.concatenate([known, *groups.values()])), ends[:-1])
        for number, labels in zip(groups, theirs, strict=True):
            own[dimension][number] = np.flatnonzero(np.isin(ours, labels)).astype(np.int32)
    for name, (dimension, _) in numbers._members.items():
        numbers._members[name] = dimension, own[dimension][numbers[name]]
    return TaggedMesh(
        mesh, _mesh_tags(mesh, top, own[top]), _mesh_tags(mesh, top - 1, own[top - 1]), numbers
    )


def _portable(whole: TaggedMesh) -> tuple[Any, ...]:
    """Return what all ranks need, with each group's entities given by their corners."""
    mesh, numbers, groups = whole.mesh, whole.tags, defaultdict[int, dict[int, np.ndarray]](dict)
    for tags in filter(None, (whole.cell_tags, whole.facet_tags)):
        groups[tags.dim] = {int(number): tags.find(number) for number in np.unique(tags.values)}
    for name, (dimension, entities) in numbers._members.items():
        groups[dimension][numbers[name]] = entities
    for dimension, own in groups.items():
        corners = _corners(mesh, dimension)
        own |= {number: corners[entities] for number, entities in own.items()}
    shape = next(key for key, name in _CELLS.items() if name == mesh.topology.cell_name())
    return shape, mesh.geometry.cmaps[0].degree, mesh.geometry.dim, numbers, dict(groups)


def _corners(mesh: Mesh, dimension: int) -> np.ndarray:
    """Return the geometry's nodes at the corners of each entity that this rank has."""
    topology = mesh.topology
    topology.create_connectivity(dimension, topology.dim)
    topology.create_connectivity(dimension, 0)
    vertices = topology.connectivity(topology.dim, 0).array
    node_of_vertex = np.empty(vertices.max(initial=0) + 1, dtype=np.int64)
    node_of_vertex[vertices] = mesh.geometry.dofmaps[0][:, : mesh.ufl_cell().num_vertices].ravel()
    links = topology.connectivity(dimension, 0)
    return node_of_vertex[links.array.reshape(links.num_nodes, -1)]


def _mesh_tags(mesh: Mesh, dimension: int, groups: dict[int, np.ndarray]) -> MeshTags | None:
    if not groups:
        return None
    entities = np.concatenate(list(groups.values()))
    values = np.repeat(list(groups), list(map(len, groups.values()))).astype(np.int32)
    order = np.argsort(entities, kind="stable")
    return dolfinx.mesh.meshtags(mesh, dimension, entities[order], values[order])


def _labels(rows: np.ndarray) -> np.ndarray:
    """Number the rows from 0, with the same number for those that hold the same nodes."""
    rows = np.sort(rows)
    order = np.lexsort(rows.T)
    labels = np.zeros(len(rows), dtype=np.int64)
    labels[order[1:]] = np.cumsum(np.diff(rows[order], axis=0).any(axis=1))
    return labels
