"""Exodus II files, whose element blocks, side sets and node sets become groups."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.meshes.content import Block, Group, MeshFile, shape_of, side_vertices

_DIMENSIONS = {"SPH": 0, "CIR": 0, "BAR": 1, "BEA": 1, "TRU": 1, "EDG": 1}
_DIMENSIONS |= {"TRI": 2, "QUA": 2, "SHE": 2}
_FACES = {"tetra": "013 123 032 021", "hexahedron": "0154 1265 2376 0473 0321 4567"}


def read_exodus(path: Path) -> MeshFile:
    """Read the mesh, without the results that the file may also hold."""
    import netCDF4

    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        file.set_auto_chartostring(False)
        arrays = file.variables
        axes = [arrays[name][:] for name in ("coordx", "coordy", "coordz") if name in arrays]
        content = MeshFile(path, np.transpose(axes or arrays["coord"][:]), [])
        faces = []  # How many sides of each block's cells come before their edges.
        for key, name, number in _sets(arrays, "connect", "eb"):
            nodes, kind = arrays[key][:] - 1, arrays[key].elem_type.upper()
            block = Block(shape_of(_DIMENSIONS.get(kind[:3], 3), nodes.shape[1]), nodes)
            content.blocks.append(block)
            is_shell = "SHE" in kind or (kind.startswith("TRI") and content.points.shape[1] == 3)
            faces.append(2 * (is_shell and block.dimension == 2))
            content.groups.append(Group(name, number, block.dimension, block.vertices))
        for key, name, number in _sets(arrays, "elem_ss", "ss"):
            cells, sides = arrays[key][:] - 1, arrays[key.replace("elem", "side")][:] - 1
            for block, first in zip(content.blocks, faces, strict=True):
                own = (cells >= 0) & (cells < len(block.nodes))
                for side in np.unique(sides[own]).tolist() if block.shape != "wedge" else ():
                    some = cells[own & (sides == side)]
                    if side < first:
                        content.groups.append(Group(name, None, 2, block.vertices[some]))
                    else:
                        vertices = side_vertices(block, some, side - first, _FACES)
                        content.groups.append(Group(name, number, block.dimension - 1, vertices))
                cells = cells - len(block.nodes)
        for key, name, number in _sets(arrays, "node_ns", "ns"):
            nodes = arrays[key][:].reshape(-1, 1) - 1
            content.groups.append(Group(name or f"nodeset_{number}", None, 0, nodes, True))
    return content


def _sets(arrays: Any, stem: str, kind: str) -> Iterator[tuple[str, str, int]]:
    """Yield the array's name, the user's name and the number of each set that is not empty."""
    places = sorted(int(key.removeprefix(stem)) for key in arrays if key.startswith(stem))
    for place in places:
        names, numbers = arrays.get(f"{kind}_names"), arrays.get(f"{kind}_prop1")
        name = b"" if names is None else names[place - 1].tobytes().partition(b"\0")[0]
        number = place if numbers is None else int(numbers[place - 1])
        yield f"{stem}{place}", name.decode(errors="replace").strip(), number
