"""The XML meshes of legacy FEniCS, with their markers."""

import gzip
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from dinokit.data.readers.meshes.content import Block, MeshFile
from dinokit.data.support.errors import InputError

_SHAPES = {"interval": ("line", 2), "triangle": ("triangle", 3), "tetrahedron": ("tetra", 4)}


def read_dolfin_xml(path: Path) -> MeshFile:
    """Read a mesh, its `domains`, and the two files of regions that `dolfin-convert` writes."""
    if (mesh := _parse(path).find("mesh")) is None:
        raise InputError(
            f"{path} holds no mesh. If it has markers, give it as `facets` beside the mesh."
        )
    if (kind := mesh.get("celltype", "")) not in _SHAPES:
        raise InputError(f"{path} has cells of the kind {kind}. Save it as XDMF.")
    shape, count = _SHAPES[kind]
    points = _table(mesh.findall("vertices/vertex"), list("xyz"[: int(mesh.attrib["dim"])]), float)
    cells = _table(mesh.findall("cells/*"), [f"v{n}" for n in range(count)], int)
    content = MeshFile(path, points, [Block(shape, cells)])
    for markers in mesh.iterfind("domains/mesh_value_collection"):
        _add(markers, "domains", content)
    for region in ("physical_region", "facet_region"):
        other = path.with_name(re.sub(r"(?i)\.xml(\.gz)?$", rf"_{region}\g<0>", path.name))
        if other.is_file():
            add_markers(other, content)
    return content


def add_markers(path: Path, content: MeshFile) -> None:
    """Add a file with a `MeshFunction` or a `MeshValueCollection` to the mesh it was made for."""
    root = _parse(path)
    found = root.findall(".//mesh_value_collection") or root.findall("mesh_function")
    if not found:
        raise InputError(f"{path} holds no markers.")
    _add(found[0], path.name, content)


def _add(markers: Element, name: str, content: MeshFile) -> None:
    cells, dimension = np.sort(content.blocks[0].vertices), int(markers.attrib["dim"])
    top = content.blocks[0].dimension
    if dimension < top - 1 or markers.get("type") not in ("int", "uint", "size_t"):
        return
    # Facet i of a cell lies opposite its i-th smallest vertex, except on a line.
    sides = [np.delete(cells, side if top > 1 else 1 - side, axis=1) for side in range(top + 1)]
    local = cells[:, None] if dimension == top else np.stack(sides, axis=1)
    values = np.array([float(entry.attrib["value"]) for entry in markers]).clip(max=2**62)
    if markers.tag == "mesh_value_collection":
        places = [(int(e.attrib["cell_index"]), int(e.attrib["local_entity"])) for e in markers]
        entities = local[tuple(np.array(places, dtype=np.int64).reshape(-1, 2).T)]
    else:  # Facets are numbered in the order of their vertices.
        every = cells if dimension == top else np.unique(local.reshape(-1, top), axis=0)
        if len(every) != len(values):
            raise InputError(
                f"{name} marks {len(values)} entities, and {content.path} has {len(every)}. Give "
                "the markers that were made for this mesh."
            )
        entities = every[[int(entry.attrib["index"]) for entry in markers]]
    shape = ("vertex", "line", "triangle", "tetra")[dimension]
    content.blocks.append(Block(shape, entities, {name: [values.astype(np.int64)]}))


def _parse(path: Path) -> Element:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        return ElementTree.parse(file).getroot()


def _table(entries: list[Element], keys: list[str], kind: type) -> np.ndarray:
    ordered = sorted(entries, key=lambda entry: int(entry.attrib["index"]))
    return np.array([[kind(entry.attrib[key]) for key in keys] for entry in ordered])
