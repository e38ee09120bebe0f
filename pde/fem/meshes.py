"""Reading a mesh with its tags from a Gmsh or XDMF file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import dolfinx
import numpy as np
from dolfinx.mesh import Mesh, MeshTags
from mpi4py import MPI

from dinokit.data import InputError


class TaggedMesh(NamedTuple):
    """A mesh on this rank alone, with the tags that its file has."""

    mesh: Mesh
    cell_tags: MeshTags | None
    facet_tags: MeshTags | None
    tags: dict[str, int]
    """The number of each named physical group of a Gmsh file."""


def read_mesh(path: str | os.PathLike[str]) -> TaggedMesh:
    """Read a `.msh` or `.xdmf` file. A Gmsh mesh in the plane z = 0 becomes two-dimensional."""
    path = Path(path)
    reader = {".msh": _read_gmsh, ".xdmf": _read_xdmf}.get(path.suffix.lower())
    if reader is None or not path.is_file():
        raise InputError(f"{path} is not a mesh file. Give an existing .msh or .xdmf file.")
    try:
        return reader(path)
    except ImportError, InputError:
        raise
    except Exception as error:  # Gmsh raises plain exceptions.
        raise InputError(
            f"Cannot read the mesh {path}: {error}. A Gmsh mesh needs a physical group for its "
            "cells, and an XDMF file needs its .h5 file beside it."
        ) from error


def _read_gmsh(path: Path) -> TaggedMesh:
    import gmsh
    from dolfinx.io.gmsh import model_to_mesh

    with path.open("rb") as file:  # Gmsh would run any other text as a script.
        if not file.read(11).startswith(b"$MeshFormat"):
            raise ValueError("it does not start with $MeshFormat")
    with _empty_model(gmsh):
        gmsh.merge(str(path))
        if len(gmsh.model.mesh.getElementTypes(gmsh.model.getDimension())) > 1:
            raise InputError(
                f"{path} mixes cells of several shapes. Mesh it with one, such as triangles or "
                "tetrahedra."
            )
        points = gmsh.model.mesh.getNodes()[1].reshape(-1, 3)
        dimension = int(np.flatnonzero(points.any(axis=0))[-1]) + 1
        data = model_to_mesh(gmsh.model, MPI.COMM_SELF, 0, gdim=dimension)
    tags = {name: group.tag for name, group in data.physical_groups.items()}
    return TaggedMesh(data.mesh, data.cell_tags, data.facet_tags, tags)


@contextlib.contextmanager
def _empty_model(gmsh: Any) -> Iterator[None]:
    """Gmsh has one session for a process. Leave it as it was if the user has begun it."""
    with contextlib.ExitStack() as stack:
        if gmsh.isInitialized():
            terminal = gmsh.option.getNumber("General.Terminal")
            stack.callback(gmsh.option.setNumber, "General.Terminal", terminal)
            stack.callback(gmsh.model.setCurrent, gmsh.model.getCurrent())
            gmsh.model.add("dinokit")
            stack.callback(gmsh.model.remove)
        else:
            gmsh.initialize(interruptible=False)
            stack.callback(gmsh.finalize)
        gmsh.option.setNumber("General.Terminal", 0)
        yield


def _read_xdmf(path: Path) -> TaggedMesh:
    grids = ElementTree.parse(path).findall("Domain/Grid[Topology]")
    with dolfinx.io.XDMFFile(MPI.COMM_SELF, path, "r") as file:
        mesh = file.read_mesh(name=grids[0].attrib["Name"])
        dimension = mesh.topology.dim
        for lower in range(dimension):
            mesh.topology.create_connectivity(lower, dimension)
        tagged = [grid.attrib["Name"] for grid in grids if grid.find("Attribute") is not None]
        found = {tags.dim: tags for tags in (file.read_meshtags(mesh, name) for name in tagged)}
    return TaggedMesh(mesh, found.get(dimension), found.get(dimension - 1), {})
