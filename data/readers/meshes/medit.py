"""Medit's text files of any order, as Gmsh, Mmg, TetGen and FreeFEM write them."""

import re
from pathlib import Path

import numpy as np

from dinokit.data.readers.meshes.content import Block, MeshFile

_SHAPES = {"edges": "line", "triangles": "triangle", "quadrilaterals": "quad", "prisms": "wedge"}
_SHAPES |= {"tetrahedra": "tetra", "pyramids": "pyramid"}
_SHAPES |= {"hexahedra": "hexahedron", "hexaedra": "hexahedron"}


def read_medit(path: Path) -> MeshFile:
    """Read the vertices and cells, each of whose rows ends in its tag."""
    text = re.sub(r'#.*|"[^"]*"', "", path.read_text("utf-8-sig", errors="replace"))
    _, *pieces = re.split(r"(?<!\S)([A-Z][A-Za-z]{2}\w*)", text)
    content = MeshFile(path, np.empty(0), [])
    for keyword, numbers in zip(pieces[::2], pieces[1::2], strict=True):
        name = re.sub(r"[pq]\d$", "", keyword.lower())  # As in TrianglesP2.
        if name != "vertices" and name not in _SHAPES:
            continue
        values = np.fromstring(numbers, np.int64 if name in _SHAPES else np.float64, sep=" ")
        if not (count := int(values[0])):
            continue
        if (len(values) - 1) % count:
            raise ValueError(f"it does not have {count} rows of one length under {keyword}")
        table = values[1:].reshape(count, -1)
        if name in _SHAPES:
            tags = {"medit:ref": [table[:, -1]]}
            content.blocks.append(Block(_SHAPES[name], table[:, :-1] - 1, tags))
        else:
            content.points = table[:, :-1]
    return content
