"""Gmsh's files of any version, and I-deas universal files, which Gmsh itself reads."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.meshes.content import SHAPES, Block, Group, MeshFile, rows_of
from dinokit.data.readers.meshes.with_meshio import read_with_meshio
from dinokit.data.support.errors import InputError


def read_msh(path: Path) -> MeshFile:
    """Read a file with physical groups that may overlap."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.lstrip().startswith(b"("):  # Fluent has the same suffix.
        return read_with_meshio(path, "ansys")
    if not start.startswith((b"$MeshFormat", b"$Comments", b"$NOD")):
        raise InputError(  # Gmsh would run it as a script.
            f"{path} does not start with $MeshFormat, as Gmsh's files do. If it is FreeFEM's, "
            "save it with the suffix .mesh."
        )
    content = read_with_gmsh(path, ".msh")
    # Of the elements that have one number in the older formats, Gmsh keeps only the last.
    if listed := re.search(rb"\$(?:Elements|ELM)\s+(\d+)\s*\n", path.read_bytes()):
        count, kept = int(listed[1]), sum(len(block.nodes) for block in content.blocks)
        if kept < count:
            raise InputError(
                f"{path} has only {kept} different number(s) for its {count} elements. Give each "
                "element a number of its own."
            )
    return content


def read_with_gmsh(path: Path, suffix: str = ".unv") -> MeshFile:
    """Read the format that `suffix` stands for. This takes over Gmsh's session."""
    import gmsh

    gmsh.initialize(readConfigFiles=False)
    with tempfile.TemporaryDirectory() as folder:
        # In another folder, so that Gmsh runs no script of options that lies beside the file.
        (link := Path(folder, path.stem + suffix)).symlink_to(path.resolve())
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
