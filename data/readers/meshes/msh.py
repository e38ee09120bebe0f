"""Gmsh's files of any version, which Gmsh itself reads."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.meshes.content import SHAPES, Block, Group, MeshFile, rows_of
from dinokit.data.readers.meshes.with_meshio import read_with_meshio


def read_msh(path: Path) -> MeshFile:
    """Read a file with physical groups that may overlap. This takes over Gmsh's session."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.lstrip().startswith(b"("):  # Fluent has the same suffix.
        return read_with_meshio(path, "ansys")
    if not start.startswith((b"$MeshFormat", b"$Comments", b"$NOD")):
        raise ValueError("it does not start with $MeshFormat")  # Gmsh would run it as a script.
    import gmsh

    gmsh.initialize(readConfigFiles=False)
    with tempfile.TemporaryDirectory() as folder:
        # In another folder, so that Gmsh runs no script of options that lies beside the file.
        (link := Path(folder, path.stem + ".msh")).symlink_to(path.resolve())
        gmsh.merge(str(link))
    return _content(path, gmsh.model)


def _content(path: Path, model: Any) -> MeshFile:
    groups: dict[tuple[int, int], list[tuple[str, int]]] = {}
    for dimension, number in model.getPhysicalGroups():
        name = model.getPhysicalName(dimension, number)
        for entity in model.getEntitiesForPhysicalGroup(dimension, number).tolist():
            groups.setdefault((dimension, entity), []).append((name, number))
    numbers, points, _ = model.mesh.getNodes()
    order = np.argsort(numbers)
    content, numbers = MeshFile(path, points.reshape(-1, 3)[order], []), numbers[order]
    for entity in dict.fromkeys([*groups, *model.getEntities()]):
        for kind, _, nodes in zip(*model.mesh.getElements(*entity), strict=True):
            _, dimension, _, count, _, vertices = model.mesh.getElementProperties(kind)
            shape = next(shape for shape, known in SHAPES.items() if known == (dimension, vertices))
            content.blocks.append(block := Block(shape, rows_of(numbers, nodes.reshape(-1, count))))
            content.groups += [Group(*g, dimension, block.vertices) for g in groups.get(entity, ())]
    return content
