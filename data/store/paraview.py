"""The parts of a space as VTK files, which ParaView opens."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import meshio
import numpy as np

from dinokit.data.space import Part, Space
from dinokit.data.support.files import discard, publishing, write_atomically

_Nodes = Sequence[Sequence[int]]
"""For each node of a VTK cell, the vertices of the mesh's cell whose mean it is."""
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


def write_parts(path: Path, space: Space, fields: Mapping[str, np.ndarray]) -> None:
    """Write vectors of a space, each under its name, in place of what an earlier call left.

    The `.vtu` file `path` holds a space's only part, and `STEM-NAME.vtu` each of several. A part
    with times becomes a `.pvd` series, with its steps in a folder of the same name.
    """
    remove_parts(path)
    for part in space:
        remove_parts(own := part_path(path, space, part))
        PartWriter(part).write(own, {name: v[part.entries] for name, v in fields.items()})


def part_path(path: Path, space: Space, part: Part) -> Path:
    """Return the name of one part's file."""
    return path if len(space.parts) == 1 else path.with_stem(f"{path.stem}-{part.name}")


def remove_parts(path: Path) -> None:
    """Delete the file or the series of this name that `PartWriter` left."""
    for file in (path, path.with_suffix(".pvd"), *path.with_suffix("").glob("step-*.vtu")):
        discard(file)


class PartWriter:
    """Writes the values of one part.

    Linear, quadratic and cellwise constant fields keep their cells, and higher degrees are drawn
    through some of their nodes. Sensors become points, and numbers points along the x axis.
    """

    def __init__(self, part: Part) -> None:
        self._part, field = part, part.nodal or part
        count = field.size // field.frames // field.components
        self._points = np.arange(float(count))[:, None] if field.points is None else field.points
        self._cells, self._cell_values = ("vertex", np.arange(count)[:, None]), None
        mesh, nodes = field.mesh, field.nodes_of_cells
        if mesh is None or nodes is None:
            return
        if nodes.shape[1] == 1:
            self._points, self._cell_values = mesh.points, nodes[:, 0]
            self._cells = mesh.shape, mesh.cells[:, np.ravel(_CELLS[mesh.shape][-1][1])]
            return
        corners, points = mesh.points[mesh.cells], self._points[nodes]
        for name, places in _CELLS[mesh.shape]:
            wanted = (corners[:, list(place)].mean(axis=1, keepdims=True) for place in places)
            nearest = [np.square(points - at).sum(axis=2).argmin(axis=1) for at in wanted]
            self._cells = name, np.take_along_axis(nodes, np.stack(nearest, axis=1), axis=1)
            if len(places) == nodes.shape[1]:
                break

    def write(self, path: Path, fields: Mapping[str, np.ndarray]) -> list[Path]:
        """Write a `.vtu` file, or for times a `.pvd` series. Return the `.vtu` file of each time.

        Each of several experiments gives an array `NAME_experiment_N`.
        """
        frames, times = {}, self._part.times
        for name, values in fields.items():
            for number, own in enumerate(self._part.at_nodes(values)[1]):
                frames[name + f"_experiment_{number}" * (self._part.experiments > 1)] = own
        files = [path]
        if times is not None:
            files = [path.with_suffix("") / f"step-{step:06}.vtu" for step in range(len(times))]
        for step, file in enumerate(files):
            self._write(file, {name: _vectors(values[step]) for name, values in frames.items()})
        if times is not None:
            write_series(path.with_suffix(".pvd"), files, times)
        return files

    def _write(self, path: Path, data: dict[str, np.ndarray]) -> None:
        points = np.pad(self._points[:, :3], [(0, 0), (0, max(0, 3 - self._points.shape[1]))])
        if self._cell_values is None:
            mesh = meshio.Mesh(points, [self._cells], point_data=data)
        else:
            on_cells = {name: [values[self._cell_values]] for name, values in data.items()}
            mesh = meshio.Mesh(points, [self._cells], cell_data=on_cells)
        with publishing(path) as partial:
            mesh.write(partial, "vtu")


def write_series(path: Path, files: Sequence[Path], times: np.ndarray | None = None) -> None:
    """Write a `.pvd` file that shows `files` as the steps of an animation."""
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for time, file in zip(range(len(files)) if times is None else times, files, strict=True):
        name = file.relative_to(path.parent).as_posix()
        ElementTree.SubElement(collection, "DataSet", timestep=str(time), file=name)
    write_atomically(path, ElementTree.tostring(root, xml_declaration=True))


def _vectors(values: np.ndarray) -> np.ndarray:
    """ParaView takes three components for a vector."""
    if values.shape[1] == 1:
        return values[:, 0]
    return np.pad(values, [(0, 0), (0, 1)]) if values.shape[1] == 2 else values
