"""Parameters from the fields in a mesh file, whose mesh need not be the model's."""

import re
from pathlib import Path

import numpy as np
import scipy

from dinokit.data.mesh import Mesh
from dinokit.data.readers.matching import match_points
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError

FIELD_SUFFIXES = (".vtu", ".pvtu", ".pvd", ".vtk", ".xdmf", ".xmf")

type _Field = tuple[bool, np.ndarray]
"""Whether it lies on the cells, and its values (steps, nodes or cells, components)."""


def read_fields(path: Path, space: Space | None, chosen: str | None) -> np.ndarray:
    """Return a row for each step of the file, with each part from the field of its name.

    `chosen` names the field of the only part, or some as in "conductivity=K,porosity=phi".
    """
    if space is None or all((part.nodal or part).points is None for part in space):
        raise InputError(f"The model has no coordinates, so it cannot take a field from {path}.")
    source = _Source(path)
    names = dict(re.findall(r"(\w+)\s*=\s*([^,]+)", chosen or ""))
    if chosen and not names:
        if len(fields := [part.name for part in space if part.is_field] or space.names) > 1:
            raise InputError(f"Say which part {chosen} is, as in --array {fields[0]}={chosen}.")
        names = {fields[0]: chosen}
    for name in names:
        space[name]
    parts = {}
    for part in space:
        is_free = part.name not in names and len(space.parts) == 1
        steps = source.values_of(part, names.get(part.name, part.name).strip(), is_free=is_free)
        if len(steps) % part.frames:
            raise InputError(
                f"{path} has {len(steps)} step(s) of {part.name}, which has {part.frames} in the "
                "model. Give one for each of its times."
            )
        parts[part.name] = steps.reshape(-1, part.size)
    if len(counts := {len(rows) for rows in parts.values()} - {1}) > 1:
        raise InputError(f"The fields in {path} have {sorted(counts)} steps. Give as many of each.")
    return space.join(dict(parts))


class _Source:
    def __init__(self, path: Path) -> None:
        from dinokit.data.readers.meshes import read_mesh_file
        from dinokit.data.readers.meshes.content import BOOKKEEPING

        self._path, self._content = path, (content := read_mesh_file(path))
        blocks = [block for block in content.blocks if block.dimension == content.dimension]
        found = {name: (False, steps) for name, steps in content.point_data.items()}
        for name in blocks[0].data if blocks else ():
            pieces = zip(*(block.data[name] for block in blocks), strict=True)
            found.setdefault(name, (True, [np.concatenate(step) for step in pieces]))
        self._fields: dict[str, _Field] = {
            name: (on_cells, np.array(steps).reshape(len(steps), len(steps[0]), -1))
            for name, (on_cells, steps) in found.items()
            if not BOOKKEEPING.fullmatch(name)
        }

    def values_of(self, part: Part, name: str, *, is_free: bool) -> np.ndarray:
        """Return the part's frames. If it `is_free`, the only field will do by any name."""
        name, (on_cells, values) = self._find(name, is_free)
        target = part.nodal or part
        width = target.size // target.frames if target.points is None else target.components
        if values.shape[2] < width or values[..., width:].any():
            raise InputError(
                f"{name} in {self._path} has {values.shape[2]} component(s), and the model's "
                f"{part.name} has {width}."
            )
        values = values[..., :width].astype(np.float64)
        if target.points is None:
            if (values != values[:, :1]).any():
                raise InputError(
                    f"{name} varies over the mesh of {self._path}, and is {part.summary} in the "
                    "model. Give it as a field that is the same everywhere."
                )
            return values[:, 0]
        frames = self._at_nodes(target, on_cells, values).reshape(len(values), -1)
        return frames if part.to_nodal is None else self._coefficients(part, frames)

    def _find(self, name: str, is_free: bool) -> tuple[str, _Field]:
        fields = self._fields
        names = [name] if name in fields else [n for n in fields if n.lower() == name.lower()]
        if not names and is_free:  # Whole numbers are tags.
            names = [n for n, (_, own) in fields.items() if own.dtype.kind == "f"] or list(fields)
        if len(names) != 1:
            raise InputError(
                f"{self._path} has no field named {name!r}. It has: {', '.join(fields) or 'none'}. "
                f"Choose one with --array {'' if is_free else f'{name}='}NAME."
            )
        return names[0], fields[names[0]]

    def _at_nodes(self, target: Part, on_cells: bool, values: np.ndarray) -> np.ndarray:
        assert target.points is not None
        content, wanted = self._content, target.points
        extents = np.ptp(content.points, axis=0)
        kept = np.sort(
            np.argsort(extents <= 1e-6 * extents.max(), kind="stable")[: wanted.shape[1]]
        )
        if content.dimension > wanted.shape[1]:
            raise InputError(
                f"{self._path} has a {content.dimension}D mesh, and the model a {len(kept)}D one."
            )
        points = np.pad(content.points[:, kept], ((0, 0), (0, wanted.shape[1] - len(kept))))
        cells = content.cells() if content.dimension else None
        nodes = points[cells.vertices].mean(axis=1) if cells and on_cells else points
        if values.shape[1] != len(nodes):
            raise InputError(f"A field of {self._path} does not have one value for each node.")
        own = target.nodes_of_cells
        is_broken = own is not None and own.shape[1] > 1 and own.size == len(wanted) > own.shape[1]
        if not is_broken and (order := match_points(nodes, wanted)) is not None:
            return values[:, order]
        if cells is None or cells.shape in ("wedge", "pyramid"):
            raise InputError(
                f"The points of {self._path} are not the model's nodes, and it has no triangles, "
                "quadrilaterals, tetrahedra or hexahedra to interpolate in."
            )
        if is_broken:  # Each node takes its value from the side of its own cell.
            wanted = wanted.copy()
            wanted[own] += 1e-7 * (wanted[own].mean(axis=1, keepdims=True) - wanted[own])
        cell_nodes = np.arange(len(nodes))[:, None] if on_cells else cells.nodes
        mesh = Mesh(points, cells.ordered_vertices, cells.shape)
        try:
            matrix = Part("f", len(nodes), nodes, mesh=mesh, cell_nodes=cell_nodes).interpolation(
                wanted
            )
        except InputError as error:
            cause = str(error).partition(" lies ")[0].replace("Point", "node")
            raise InputError(
                f"The model's {cause} lies outside the mesh of {self._path}. Give a field that "
                "covers the model's domain, in its unit of length."
            ) from None
        return np.array([matrix @ step for step in values])

    def _coefficients(self, part: Part, frames: np.ndarray) -> np.ndarray:
        """Return the values of zones or the like that give these nodal values."""
        matrix, solve = part.to_nodal, scipy.sparse.linalg.lsmr
        assert matrix is not None
        found = np.array(
            [solve(matrix, frame, atol=1e-14, btol=1e-14, maxiter=10**4)[0] for frame in frames]
        )
        if np.abs((matrix @ found.T).T - frames).max() > 1e-5 * np.abs(frames).max():
            raise InputError(
                f"The field in {self._path} is not one that the model's {part.name} can take, "
                "such as one that is constant in each zone. Give its values as an array."
            )
        return found
