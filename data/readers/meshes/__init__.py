"""Mesh files of many formats as plain arrays, without FEniCSx."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from dinokit.data.readers.meshes.abaqus import read_abaqus
from dinokit.data.readers.meshes.content import MeshFile
from dinokit.data.readers.meshes.dolfin_xml import read_dolfin_xml
from dinokit.data.readers.meshes.exodus import read_exodus
from dinokit.data.readers.meshes.medit import read_medit
from dinokit.data.readers.meshes.msh import read_msh, read_with_gmsh
from dinokit.data.readers.meshes.vtk import read_vtk
from dinokit.data.readers.meshes.vtu import read_vtu
from dinokit.data.readers.meshes.with_meshio import read_with_meshio
from dinokit.data.readers.meshes.xdmf import read_xdmf
from dinokit.data.support.errors import InputError
from dinokit.data.support.files import reading

# Of these formats meshio loses groups, pieces or grids, or refuses usual files. It reads the rest.
_READERS: dict[tuple[str, ...], Callable[[Path], MeshFile]] = {
    (".msh", ".msh2", ".msh4"): read_msh,
    (".xdmf", ".xmf"): read_xdmf,
    (".vtu", ".pvtu", ".pvd"): read_vtu,
    (".vtk",): read_vtk,
    (".mesh",): read_medit,
    (".unv",): read_with_gmsh,
    (".inp",): read_abaqus,
    (".e", ".exo", ".ex2", ".g", ".gen"): read_exodus,
    (".xml", ".xml.gz"): read_dolfin_xml,
}
_HARMLESS = (".vtu", ".pvtu", ".pvd", ".inp", ".xml", ".xml.gz", ".vtk", ".mesh")


def read_mesh_file(path: Path) -> MeshFile:
    """Read a file by its suffix, and check that its cells and points fit each other.

    A damaged file can crash Gmsh or HDF5, or keep meshio in a loop. So most formats are read in a
    process of their own, which also leaves a user's session of Gmsh alone.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.name.lower().endswith(_HARMLESS):
        return read_here(path)
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(
            [sys.executable, "-P", "-m", __name__, path, answer := Path(folder, "answer")],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if run.returncode:
            last = run.stderr.strip().rpartition("\n")[2] or "its reader crashed or never ended"
            raise InputError(f"Cannot read {path}: {last}. Is the file damaged?")
        found = pickle.loads(answer.read_bytes())  # Written by the process above.
    if isinstance(found, Exception):
        raise found
    return found


def read_here(path: Path) -> MeshFile:
    """Do the work of `read_mesh_file` in this process."""
    name = path.name.lower()
    read = next((read for ends, read in _READERS.items() if name.endswith(ends)), read_with_meshio)
    with reading(path):
        content = read(path)
        content.check()
    return content
