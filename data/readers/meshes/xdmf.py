"""XDMF files with any number of grids and time steps, as FEniCS, FEniCSx and meshio write them."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from dinokit.data.readers.meshes.content import SHAPES, Block, MeshFile
from dinokit.data.store.hdf5 import checked, open_unlocked
from dinokit.data.support.errors import InputError

_SHAPES = {"polyv": "vertex", "polyl": "line", "edge": "line", "tri": "triangle", "quad": "quad"}
_SHAPES |= {"tet": "tetra", "hex": "hexahedron", "wedge": "wedge", "pyramid": "pyramid"}


def read_xdmf(path: Path) -> MeshFile:
    """Read all grids on the first one's nodes. A grid without cells of its own has the first's."""
    root = ElementTree.parse(path).getroot()
    if (geometry := root.find(".//Geometry[DataItem]")) is None:
        raise ValueError("it has no Geometry")
    content = MeshFile(path, _points(geometry, root, path), [])
    known: dict[bytes, list[Block]] = {}
    for grid in root.iter("Grid"):
        own = grid.find("Geometry[DataItem]")
        if (
            own is not None
            and own is not geometry
            and not np.array_equal(_points(own, root, path), content.points)
        ):
            raise InputError(f"{path} holds several meshes. Save each in a file of its own.")
        blocks = next(iter(known.values()), [])
        if (topology := grid.find("Topology[DataItem]")) is not None:
            blocks = _blocks(topology, root, path)
            blocks = known.setdefault(b"".join(block.nodes.tobytes() for block in blocks), blocks)
        for attribute in grid.findall("Attribute"):
            _add(attribute, grid, blocks, content, root)
    content.blocks = [block for blocks in known.values() for block in blocks]
    for information in root.iter("Information"):
        if (information.text or "").strip().startswith("<main"):  # The names of Gmsh's groups.
            for entry in ElementTree.fromstring((information.text or "").strip()):
                content.names[int(entry.attrib["dim"]), int(entry.text or 0)] = entry.attrib["key"]
    return content


def _points(geometry: Element, root: Element, path: Path) -> np.ndarray:
    kind = geometry.get("GeometryType") or geometry.get("Type", "XYZ")
    arrays = [_array(item, root, path) for item in geometry.findall("DataItem")]
    if kind not in ("X", "XY", "XYZ", "X_Y", "X_Y_Z"):
        raise InputError(f"{path} is a grid of the kind {kind}. Save it as an unstructured mesh.")
    if "_" in kind:
        return np.column_stack([array.ravel() for array in arrays])
    return arrays[0] if arrays[0].ndim == 2 else arrays[0].reshape(-1, len(kind))


def _blocks(topology: Element, root: Element, path: Path) -> list[Block]:
    kind = (topology.get("TopologyType") or topology.get("Type") or "").lower()
    nodes = _array(topology.findall("DataItem")[0], root, path).astype(np.int64)
    if kind == "mixed":
        from meshio.xdmf.common import translate_mixed_cells

        found = translate_mixed_cells(nodes.ravel())
        return [Block(cells.type.rstrip("0123456789"), cells.data) for cells in found]
    if (shape := next((v for start, v in _SHAPES.items() if kind.startswith(start)), None)) is None:
        raise InputError(f"{path} has cells of the kind {kind}. Mesh it with another.")
    width = int(topology.get("NodesPerElement") or kind.partition("_")[2] or SHAPES[shape][1])
    nodes = nodes if nodes.ndim == 2 else nodes.reshape(-1, width)
    return [Block(shape, nodes - int(topology.get("BaseOffset", 0)))]


def _add(
    attribute: Element, grid: Element, blocks: list[Block], content: MeshFile, root: Element
) -> None:
    name = attribute.get("Name") or grid.get("Name") or ""
    values, *others = (_array(item, root, content.path) for item in attribute.findall("DataItem"))
    centre, counts = attribute.get("Center", "Node"), [len(block.nodes) for block in blocks]
    if attribute.get("ItemType") == "FiniteElementFunction":  # By legacy `write_checkpoint`.
        element = attribute.get("ElementFamily"), attribute.get("ElementDegree")
        nodes = blocks[0].vertices
        local = others[0].ravel()[values.reshape(len(nodes), -1)]
        if element == ("CG", "1"):
            by_vertex = local.reshape(len(nodes), -1, nodes.shape[1]).swapaxes(1, 2)
            values, centre = np.zeros((len(content.points), by_vertex.shape[2])), "Node"
            values[nodes] = by_vertex
        elif element == ("DG", "0"):
            values, centre = local, "Cell"
    if centre == "Node":
        content.point_data.setdefault(name, []).append(values)
    elif centre == "Cell":
        if len(values) != sum(counts):
            raise ValueError(f"{name} has {len(values)} values for {sum(counts)} cells")
        for block, own in zip(blocks, np.split(values, np.cumsum(counts)[:-1]), strict=True):
            block.data.setdefault(name, []).append(own)


def _array(item: Element, root: Element, path: Path) -> np.ndarray:
    text = (item.text or "").strip()
    if reference := item.get("Reference"):
        place = (text if reference == "XML" else reference).removeprefix("/Xdmf/")
        return _array(root.findall(place)[0], root, path)
    if (form := item.get("Format", "XML")) == "HDF":
        file, _, name = text.rpartition(":")
        if not (source := path.parent / file).is_file():
            raise InputError(f"{path} keeps its numbers in {file}. Put that file beside it.")
        with open_unlocked(source) as opened:
            array = opened[name]
            return np.asarray((array if array.chunks else checked(array))[()])
    kind = (item.get("NumberType") or item.get("DataType") or "Float").lower()
    letter = "f" if kind == "float" else "u" if kind.startswith("u") else "i"
    if form == "Binary":
        size = 1 if "char" in kind else item.get("Precision", "4")
        order = ">" if item.get("Endian") == "Big" else "<"
        offset = int(item.get("Seek", 0))
        values = np.fromfile(path.parent / text, f"{order}{letter}{size}", offset=offset)
    else:
        values = np.array(text.split(), dtype=f"{letter}8")
    return values.reshape([int(length) for length in item.attrib["Dimensions"].split()])
