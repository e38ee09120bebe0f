"""What a mesh file holds, whatever its format."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy

from dinokit.data.support.errors import InputError
from dinokit.data.support.limits import LARGEST, require_at_most

SHAPES = {"vertex": (0, 1), "line": (1, 2), "triangle": (2, 3), "quad": (2, 4), "tetra": (3, 4)}
SHAPES |= {"pyramid": (3, 5), "wedge": (3, 6), "hexahedron": (3, 8)}
"""The dimension of each shape, and the number of its vertices."""

BOOKKEEPING = re.compile(r"gmsh:(?!physical).*|vtk[A-Z].*|(Global|Pedigree)\w+Id|med:.*")
"""The names of arrays that programs add for their own use."""
VERTEX_ORDER = {"quad": [0, 1, 3, 2], "hexahedron": [0, 1, 3, 2, 4, 5, 7, 6]}
"""From the order of VTK to that of FEniCSx, and back."""

type Arrays = dict[str, list[np.ndarray]]
"""Named values, with an array for each time step."""


@dataclass
class Block:
    """Cells of one shape. The vertices come first in `nodes`, and go round a square as in VTK."""

    shape: str
    nodes: np.ndarray
    data: Arrays = field(default_factory=dict)

    @property
    def dimension(self) -> int:
        return SHAPES[self.shape][0]

    @property
    def vertices(self) -> np.ndarray:
        return self.nodes[:, : SHAPES[self.shape][1]]

    @property
    def ordered_vertices(self) -> np.ndarray:
        """In the order of FEniCSx."""
        return self.vertices[:, VERTEX_ORDER.get(self.shape, slice(None))]


class Group(NamedTuple):
    """Some cells, facets, edges or nodes, each as the row of its vertices."""

    name: str
    number: int | None
    dimension: int
    vertices: np.ndarray
    is_node_set: bool = False
    """Whether the nodes stand for the piece of the boundary that they span."""


@dataclass
class MeshFile:
    """Points and blocks of cells of any dimension, with the groups and arrays on them."""

    path: Path
    points: np.ndarray
    blocks: list[Block]
    groups: list[Group] = field(default_factory=list)
    """Entries with one name, number and dimension are pieces of one group."""
    point_data: Arrays = field(default_factory=dict)
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    """Those of the whole numbers in the blocks' data, by dimension and number."""

    @property
    def dimension(self) -> int:
        """The highest of any cell."""
        return max((block.dimension for block in self.blocks), default=0)

    def check(self) -> None:
        """Raise unless the points are finite and every cell has them."""
        self.points = np.array(self.points, dtype=np.float64)
        self.blocks = [block for block in self.blocks if len(block.nodes)]
        if self.points.ndim != 2 or not len(self.points) or not 1 <= self.points.shape[1] <= 3:
            raise InputError(f"{self.path} has no nodes with one to three coordinates.")
        if not np.isfinite(self.points).all():
            raise InputError(f"A node of {self.path} has a coordinate that is NaN or infinite.")
        require_at_most(sum(len(block.nodes) for block in self.blocks), LARGEST.cells, "cells")
        for block in self.blocks:
            block.nodes = np.asarray(block.nodes).astype(np.int64)
            if block.nodes.ndim != 2 or block.nodes.shape[1] < SHAPES[block.shape][1]:
                raise ValueError(f"a {block.shape} has too few nodes")
        for nodes in [b.nodes for b in self.blocks] + [g.vertices for g in self.groups]:
            if nodes.size and not 0 <= nodes.min() <= nodes.max() < len(self.points):
                raise ValueError("a cell or a group has a node that the file does not list")

    def join_loose_cells(self) -> None:
        """Join the nodes at each place if no two cells share one, as in plots of broken fields."""
        if np.bincount(self.cells().nodes.ravel()).max() == 1:
            first = first_at_each_place(self.points)
            for block in self.blocks:
                block.nodes = first[block.nodes]
            self.groups = [g._replace(vertices=first[g.vertices]) for g in self.groups]

    def cells(self) -> Block:
        """Return the cells of the highest dimension, which must be of one kind."""
        blocks = [block for block in self.blocks if block.dimension == self.dimension]
        if self.dimension == 0:
            raise InputError(f"{self.path} has no cells. Mesh the geometry before you save it.")
        kinds = sorted({f"{block.shape} with {block.nodes.shape[1]} nodes" for block in blocks})
        if len(kinds) > 1:
            raise InputError(
                f"{self.path} mixes cells of several kinds ({', '.join(kinds)}). Mesh it with "
                "one, such as triangles or tetrahedra."
            )
        return Block(blocks[0].shape, np.concatenate([block.nodes for block in blocks]))


def first_at_each_place(points: np.ndarray) -> np.ndarray:
    """Return for each point the first one that lies at the same place, up to rounding."""
    tolerance = 1e-12 * np.abs(points).max()
    pairs = scipy.spatial.KDTree(points).query_pairs(tolerance, output_type="ndarray")
    first = np.arange(len(points))
    np.minimum.at(first, pairs[:, 1], pairs[:, 0])
    return first


def shape_of(dimension: int, nodes: int) -> str:
    """Return the shape of a first- or second-order cell with so many nodes."""
    counts = {"vertex": (1,), "line": (2, 3), "triangle": (3, 6, 7), "quad": (4, 8, 9)}
    counts |= {"tetra": (4, 10), "pyramid": (5, 13), "wedge": (6, 15), "hexahedron": (8, 20, 27)}
    for shape, known in counts.items():
        if SHAPES[shape][0] == dimension and nodes in known:
            return shape
    raise ValueError(f"it has {dimension}D cells of an unknown kind, with {nodes} nodes")


def rows_of(numbers: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the place of each of `wanted` among `numbers`, which may have gaps, or else -1."""
    if not len(numbers):
        return np.full(wanted.shape, -1)
    order = np.argsort(numbers, kind="stable")
    found = order[np.searchsorted(numbers, wanted, sorter=order).clip(max=len(numbers) - 1)]
    return np.where(numbers[found] == wanted, found, -1)


def side_vertices(block: Block, cells: np.ndarray, side: int, faces: dict[str, str]) -> np.ndarray:
    """Return the vertices of one side of some cells. `faces` spells out those of the solids."""
    sides = {"line": "0 1", "triangle": "01 12 20", "quad": "01 12 23 30"} | faces
    return block.nodes[cells][:, [int(digit) for digit in sides[block.shape].split()[side]]]
