"""Fields as VTK files, which ParaView opens."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import meshio
import numpy as np
import scipy

from dinokit.data.description import Description
from dinokit.data.support.files import publishing, write_atomically

_Nodes = Sequence[Sequence[int]]
"""For each node of a VTK cell, the vertices of the Basix cell whose mean it is."""
_QUAD = [(0,), (1,), (3,), (2,)]
_CELLS: dict[str, list[tuple[str, _Nodes]]] = {
    "line": [("line3", [(0,), (1,), (0, 1)]), ("line", [(0,), (1,)])],
    "triangle": [
        ("triangle6", [(0,), (1,), (2,), (0, 1), (1, 2), (2, 0)]),
        ("triangle", [(0,), (1,), (2,)]),
    ],
    "quad": [("quad9", [*_QUAD, (0, 1), (1, 3), (3, 2), (2, 0), (0, 1, 2, 3)]), ("quad", _QUAD)],
    "tetra": [
        ("tetra10", [*combinations(range(4), 1), (0, 1), (1, 2), (2, 0), (0, 3), (1, 3), (2, 3)]),
        ("tetra", [*combinations(range(4), 1)]),
    ],
    "hexahedron": [("hexahedron", [*_QUAD, (4,), (5,), (7,), (6,)])],
}


class FieldWriter:
    """Writes values that belong to the rows of `nodes`, on the mesh of `description`.

    Linear, quadratic and cellwise constant fields keep their cells, and the entries at one node
    become a vector. Higher degrees are drawn through their vertices. Values at sensors, and any
    others that fit no cell, become points.
    """

    def __init__(self, nodes: np.ndarray, description: Description) -> None:
        self._points, place, counts = np.unique(
            nodes, axis=0, return_inverse=True, return_counts=True
        )
        self._entries = np.argsort(place, kind="stable").reshape(-1, 1)
        self._on_cells, cells = False, None
        if (counts == counts[0]).all():
            self._entries = self._entries.reshape(len(counts), -1)
            cells = self._find_cells(description)
        else:
            self._points = nodes[self._entries[:, 0]]
        self._cells = [cells or ("vertex", np.arange(len(self._points))[:, None])]

    def write(self, path: Path, fields: Mapping[str, np.ndarray]) -> None:
        """Write a `.vtu` file with these fields."""
        data = {name: _vectors(values[self._entries]) for name, values in fields.items()}
        mesh = meshio.Mesh(
            np.pad(self._points, [(0, 0), (0, 3 - self._points.shape[1])]),
            self._cells,
            point_data=None if self._on_cells else data,
            cell_data={name: [values] for name, values in data.items()} if self._on_cells else None,
        )
        with publishing(path) as partial:
            mesh.write(partial, "vtu")

    def _find_cells(self, description: Description) -> tuple[str, np.ndarray] | None:
        vertices, cells = description.mesh_points, description.mesh_cells
        if vertices is None or cells is None or (shape := _shape(vertices, cells)) is None:
            return None
        tree, tolerance = scipy.spatial.KDTree(self._points), 1e-7 * np.ptp(vertices)

        def find(nodes: _Nodes) -> np.ndarray | None:
            wanted = np.stack([vertices[cells[:, list(node)]].mean(axis=1) for node in nodes], 1)
            distances, found = tree.query(wanted, distance_upper_bound=tolerance)
            return found if np.isfinite(distances).all() else None

        for name, nodes in _CELLS[shape]:
            if (found := find(nodes)) is not None:
                return name, found
        if len(cells) != len(self._points) or (found := find([range(cells.shape[1])])) is None:
            return None
        self._on_cells, self._points, self._entries = True, vertices, self._entries[found[:, 0]]
        return shape, cells[:, np.ravel(_CELLS[shape][-1][1])]


def write_series(path: Path, files: Sequence[Path]) -> None:
    """Write a `.pvd` file that shows `files` as the steps of an animation."""
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for number, file in enumerate(files):
        name = file.relative_to(path.parent).as_posix()
        ElementTree.SubElement(collection, "DataSet", timestep=str(number), file=name)
    write_atomically(path, ElementTree.tostring(root, xml_declaration=True))


def _shape(vertices: np.ndarray, cells: np.ndarray) -> str | None:
    if cells.shape[1] == 4:
        return "tetra" if vertices.shape[1] == 3 and not _is_surface(cells) else "quad"
    return {2: "line", 3: "triangle", 8: "hexahedron"}.get(cells.shape[1])


def _is_surface(cells: np.ndarray) -> bool:
    """Whether cells of four vertices are quadrilaterals, of which no two share three."""
    faces = np.sort(cells[:, list(combinations(range(4), 3))]).reshape(-1, 3)
    return len(cells) > 1 and len(np.unique(faces, axis=0)) == len(faces)


def _vectors(values: np.ndarray) -> np.ndarray:
    """ParaView takes three components for a vector."""
    if values.shape[1] == 1:
        return values[:, 0]
    return np.pad(values, [(0, 0), (0, 1)]) if values.shape[1] == 2 else values
