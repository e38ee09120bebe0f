"""VTK's unstructured grids in XML, as ParaView, FEniCSx and meshio write them."""

import base64
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from dinokit.data.readers.meshes.content import (
    VERTEX_ORDER,
    Arrays,
    Block,
    MeshFile,
    first_at_each_place,
)
from dinokit.data.support.errors import InputError

_TYPES: dict[str, tuple[int, ...]] = {"wedge": (13, 26, 73)}
_TYPES |= {"vertex": (1, 2), "line": (3, 21, 68), "triangle": (5, 22, 34, 69)}
_TYPES |= {"quad": (8, 9, 23, 28, 70), "tetra": (10, 24, 71), "pyramid": (14, 27)}
_TYPES |= {"hexahedron": (11, 12, 25, 29, 72)}
_PIXELS = {8: VERTEX_ORDER["quad"], 11: VERTEX_ORDER["hexahedron"]}
_POLYGON = 7


def read_vtu(path: Path) -> MeshFile:
    """Read a `.vtu` file, the pieces of a `.pvtu` file, or the time steps of a `.pvd` file."""
    if path.suffix.lower() != ".pvd":
        return _joined(path, list(_pieces(path)))
    steps: dict[str, list[MeshFile]] = {}
    for entry in ElementTree.parse(path).iter("DataSet"):
        pieces = _pieces(path.parent / entry.attrib["file"])
        steps.setdefault(entry.get("timestep", ""), []).extend(pieces)
    first, *later = (_joined(path, pieces) for pieces in steps.values())
    for step in later:
        if not np.array_equal(step.points, first.points):
            raise InputError(f"{path} holds several meshes. Give one of its files.")
        pairs = [(a.data, b.data) for a, b in zip(first.blocks, step.blocks, strict=True)]
        for ours, theirs in [(first.point_data, step.point_data), *pairs]:
            for name in ours:
                ours[name] += theirs.get(name, [])
    return first


def _joined(path: Path, pieces: list[MeshFile]) -> MeshFile:
    """Make one mesh of the pieces that several ranks wrote, which repeat the nodes they share."""
    if len(pieces) == 1:
        return pieces[0]
    every = np.concatenate([piece.points for piece in pieces])
    first, number = np.unique(first_at_each_place(every), return_inverse=True)
    whole = MeshFile(path, every[first], [])
    for name in pieces[0].point_data:
        whole.point_data[name] = [np.concatenate([p.point_data[name][0] for p in pieces])[first]]
    for piece in pieces:
        whole.blocks += [Block(b.shape, number[b.nodes], b.data) for b in piece.blocks]
        number = number[len(piece.points) :]
    return whole


def _pieces(path: Path) -> Iterator[MeshFile]:
    file = _File(path)
    for piece in file.root.iter("Piece"):
        if source := piece.get("Source"):
            yield from _pieces(path.parent / source)
        elif int(piece.attrib["NumberOfPoints"]):
            yield _piece(file, piece)


def _piece(file: _File, piece: Element) -> MeshFile:
    def arrays(section: str) -> Arrays:
        numeric = (a for a in piece.iterfind(f"{section}/DataArray") if a.get("type") != "String")
        return {array.get("Name", ""): [file.array(array)] for array in numeric}

    ((points,),) = arrays("Points").values()
    cells = arrays("Cells")
    nodes, ends, types = (cells[name][0] for name in ("connectivity", "offsets", "types"))
    blocks = blocks_of(file.path, nodes, ends, types, arrays("CellData"))
    return MeshFile(file.path, points, blocks, point_data=arrays("PointData"))


def blocks_of(
    path: Path, nodes: np.ndarray, ends: np.ndarray, types: np.ndarray, data: Arrays
) -> list[Block]:
    """Sort VTK's cells by their type. `ends` has the place in `nodes` where each cell ends."""
    nodes, ends, types = (array.astype(np.int64) for array in (nodes, ends, types))
    widths, blocks = np.diff(ends, prepend=0), []
    for kind, width in zip(*np.divmod(np.unique(types << 32 | widths), 2**32), strict=True):
        like = {3: 5, 4: 9}.get(width) if kind == _POLYGON else kind
        if (shape := next((name for name in _TYPES if like in _TYPES[name]), None)) is None:
            raise InputError(
                f"{path} has cells of VTK's type {kind}. Mesh it with triangles, "
                "quadrilaterals, tetrahedra or hexahedra."
            )
        own = (types == kind) & (widths == width)
        columns = np.array(_PIXELS.get(kind, range(width))) - width
        values = {name: [array[own]] for name, (array,) in data.items()}
        blocks.append(Block(shape, nodes[ends[own, None] + columns], values))
    return blocks


class _File:
    """The XML of a file, and its arrays in any of VTK's encodings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text, has_tail, tail = path.read_bytes().partition(b"<AppendedData")
        self.root = ElementTree.fromstring(text + b"</VTKFile>" * bool(has_tail))
        if not self.root.get("type", "").endswith("UnstructuredGrid"):
            raise ValueError("it is not an unstructured grid")
        opening, _, tail = tail.partition(b"_")
        self._is_raw, self._tail = b"raw" in opening, tail.rpartition(b"</AppendedData>")[0]
        self._count = self._dtype(self.root.get("header_type", "UInt32"))
        self._compressor = self.root.get("compressor")
        if self._compressor not in (None, "", "vtkZLibDataCompressor", "vtkLZMADataCompressor"):
            raise InputError(f"{path} is packed by {self._compressor}. Save it with ZLib or none.")
        starts = sorted({int(a.attrib["offset"]) for a in self.root.iterfind(".//*[@offset]")})
        self._ends = dict(zip(starts, [*starts[1:], None], strict=False))

    def array(self, element: Element) -> np.ndarray:
        dtype, form = self._dtype(element.attrib["type"]), element.get("format", "ascii")
        if form == "ascii":
            values = np.array((element.text or "").split(), dtype=np.float64).astype(dtype)
        elif form == "binary":
            values = np.frombuffer(self._unpacked(_decoded((element.text or "").encode())), dtype)
        else:
            stored = self._tail[(start := int(element.attrib["offset"])) : self._ends[start]]
            values = np.frombuffer(
                self._unpacked(stored if self._is_raw else _decoded(stored)), dtype
            )
        components = int(element.get("NumberOfComponents") or 1)
        return values.reshape(-1, components) if components > 1 else values

    def _dtype(self, name: str) -> np.dtype:
        is_big = self.root.get("byte_order") == "BigEndian"
        return np.dtype(name.lower()).newbyteorder(">" if is_big else "<")

    def _unpacked(self, stored: bytes) -> bytes:
        """The data follow their size or, if packed, the count of their blocks and the sizes."""
        first, size = int(np.frombuffer(stored, self._count, 1)[0]), self._count.itemsize
        if not self._compressor:
            return stored[size : size + first]
        sizes = np.frombuffer(stored, self._count, 3 + first)[3:].astype(np.int64)
        starts = (3 + first) * size + np.cumsum(sizes) - sizes
        unpack = zlib.decompress if "ZLib" in self._compressor else lzma.decompress
        return b"".join(unpack(stored[at : at + n]) for at, n in zip(starts, sizes, strict=True))


def _decoded(text: bytes) -> bytes:
    """Decode base64, in which the sizes may have been encoded and padded on their own."""
    return b"".join(base64.b64decode(part + b"==") for part in text.split(b"=") if part.strip())
