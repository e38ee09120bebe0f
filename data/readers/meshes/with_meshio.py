"""MED, Nastran, SU2 and the other formats that meshio reads."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.meshes.content import SHAPES, Block, Group, MeshFile
from dinokit.data.support.errors import InputError

_OTHER_NAMES = {"curve": "line", "quadrilateral": "quad", "tetrahedron": "tetra"}


def read_with_meshio(path: Path, kind: str | None = None) -> MeshFile:
    """Read the format `kind`, or else the one that the suffix stands for."""
    import meshio

    known = meshio.extension_to_filetypes
    kind = kind or next((known[end][0] for end in known if path.name.lower().endswith(end)), "")
    # `meshio.read` itself would end the process for a bad file.
    if (read := getattr(getattr(meshio, kind, None), "read", None)) is None:
        raise InputError(
            f"{path} is not a mesh file of a known format. Give .msh, .xdmf, .inp, .vtu, .vtk, "
            ".mesh, .exo, .xml or another that meshio reads."
        )
    try:
        mesh = read(_bulk_data(path) if kind == "nastran" else str(path))
    except KeyError as error:
        raise InputError(
            f"meshio does not know {error} in {path}. If that is a kind of cell, save the mesh as "
            ".msh, .vtu or .xdmf."
        ) from None
    content = MeshFile(path, mesh.points, [])
    content.point_data = {name: [values] for name, values in mesh.point_data.items()}
    for at, cells in enumerate(mesh.cells):
        data = {name: [values[at]] for name, values in mesh.cell_data.items()}
        content.blocks.append(block := Block(_shape(cells, path), cells.data, data))
        sets = {name: rows[at] for name, rows in mesh.cell_sets.items() if rows[at] is not None}
        if families := getattr(mesh, "cell_tags", None):  # MED numbers each overlap of groups.
            numbers = data.pop("cell_tags")[0]
            for name in dict.fromkeys(name for names in families.values() for name in names):
                own = [number for number, names in families.items() if name in names]
                sets[name] = np.flatnonzero(np.isin(numbers, own))
        content.groups += [
            Group(name, None, block.dimension, block.vertices[rows])
            for name, rows in sets.items()
            if len(rows)
        ]
    content.groups += [
        Group(name, None, 0, np.reshape(nodes, (-1, 1)), is_node_set=True)
        for name, nodes in mesh.point_sets.items()
    ]
    for name, pair in mesh.field_data.items():
        if isinstance(pair, np.ndarray) and pair.shape == (2,) and pair.dtype.kind in "iu":
            content.names[int(pair[1]), int(pair[0])] = name
    return content


def _bulk_data(path: Path) -> io.StringIO:
    """Return a whole Nastran deck, also for a mesh that is meant to be included in one."""
    text = path.read_text(errors="replace")
    if "BEGIN BULK" not in text:
        text = f"BEGIN BULK\n{text}\nENDDATA\n"
    if "ENDDATA" not in text:  # meshio would wait for it for ever.
        raise ValueError("it does not end in ENDDATA")
    return io.StringIO(text)


def _shape(cells: Any, path: Path) -> str:
    name = cells.type.lower().removeprefix("vtk_lagrange_").rstrip("0123456789")
    if name == "polygon":
        name = {3: "triangle", 4: "quad"}.get(cells.data.shape[1], name)
    if (name := _OTHER_NAMES.get(name, name)) not in SHAPES:
        raise InputError(
            f"{path} has cells of the kind {cells.type}. Mesh it with triangles, quadrilaterals, "
            "tetrahedra or hexahedra."
        )
    return name
