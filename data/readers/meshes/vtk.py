"""VTK's legacy files of versions 2 to 5, as text or binary."""

import contextlib
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

import numpy as np

from dinokit.data.readers.meshes.content import Arrays, MeshFile
from dinokit.data.readers.meshes.vtu import blocks_of
from dinokit.data.readers.meshes.with_meshio import read_with_meshio

_NUMBERS = {"float": "f4", "double": "f8", "char": "i1", "short": "i2", "int": "i4", "long": "i8"}
_NUMBERS |= {"signed_char": "i1", "vtkidtype": "i4"}
_COMPONENTS = {"VECTORS": 3, "NORMALS": 3, "TENSORS": 9, "TENSORS6": 6}
_COMPONENTS |= {"GLOBAL_IDS": 1, "PEDIGREE_IDS": 1}
# The type of cell in each list of a surface, in the order that its cell data have.
_LISTS = {"VERTICES": 2, "LINES": 3, "POLYGONS": 7, "TRIANGLE_STRIPS": 6}


def read_vtk(path: Path) -> MeshFile:
    """Read an unstructured grid or a surface. meshio reads the structured grids."""
    with path.open("rb") as opened:
        file = _File(opened, path.stat().st_size)
        if file.words()[-1:] not in (["UNSTRUCTURED_GRID"], ["POLYDATA"]):
            return read_with_meshio(path)
        content, lists, types = MeshFile(path, np.empty(0), []), {}, None
        cell_data: Arrays = {}
        data, count = dict(cell_data), 0  # Arrays before POINT_DATA belong to no point or cell.
        while words := file.words():
            match words[0].upper(), words[1:]:
                case "POINTS", [length, kind]:
                    content.points = file.array(kind, int(length), 3)
                case key, [length, size] if key == "CELLS" or key in _LISTS:
                    lists[key] = file.cells(int(length), int(size))
                case "CELL_TYPES", [length]:
                    types = file.array("int", int(length))
                case ("POINT_DATA" | "CELL_DATA") as key, [length]:
                    data = cell_data if key == "CELL_DATA" else content.point_data
                    count = int(length)
                case key, details:
                    data |= file.attributes(key, details, count)
    if keys := [key for key in ("CELLS", *_LISTS) if key in lists]:
        nodes, widths = map(np.concatenate, zip(*(lists[key] for key in keys), strict=True))
        if types is None:
            types = np.concatenate([np.full(len(lists[key][1]), _LISTS[key]) for key in keys])
            types[(types == _LISTS["LINES"]) & (widths > 2)] = 4  # A chain of lines.
        content.blocks = blocks_of(path, nodes, np.cumsum(widths), types, cell_data)
    return content


class _File:
    """Lines of keywords, each followed by its numbers."""

    def __init__(self, opened: BinaryIO, size: int) -> None:
        self._file, self._size = opened, size
        if b"vtk datafile" not in opened.readline().lower():
            raise ValueError("it does not start with # vtk DataFile")
        opened.readline()  # The title.
        self._is_binary = "".join(self.words()).upper() == "BINARY"

    def words(self) -> list[str]:
        """Return those of the next line that has any, apart from notes on an array."""
        while line := self._file.readline():
            if line.strip() == b"METADATA":
                while self._file.readline().strip():
                    pass
            elif words := line.decode(errors="replace").split():
                return words
        return []

    def array(self, kind: str, count: int, components: int = 1) -> np.ndarray:
        name, size = kind.lower().removeprefix("vtktype"), count * components
        code = _NUMBERS.get(name.removeprefix("unsigned_"), name)
        try:
            dtype = np.dtype(code.replace("i", "u") if name.startswith("unsigned_") else code)
        except TypeError:
            raise ValueError(f"it has an array of the type {kind}, and not of numbers") from None
        values = np.empty(0)
        if 0 < size <= self._size and self._is_binary:
            values = np.fromfile(self._file, dtype.newbyteorder(">"), size)
        elif 0 < size <= self._size:
            with contextlib.suppress(ValueError):
                values = np.fromfile(self._file, np.float64, size, sep=" ")
        if len(values) != size:
            raise ValueError(f"an array ends before it has its {size} numbers")
        return values.astype(dtype).reshape((count, components) if components > 1 else count)

    def cells(self, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes of all cells in a row, and how many each has."""
        if offsets := self._take("OFFSETS"):  # Since version 5.
            widths = np.diff(self.array(offsets[1], count).astype(np.int64))
            return self.array(self.words()[1], size), widths
        numbers, starts = self.array("int", size), [0]
        every = numbers.tolist()
        while starts[-1] < size:
            starts.append(starts[-1] + max(every[starts[-1]], 0) + 1)
        if (len(starts), starts.pop()) != (count + 1, size):
            raise ValueError(f"its list of {count} cells does not have {size} numbers")
        return np.delete(numbers, starts), numbers[starts].astype(np.int64)

    def attributes(self, key: str, details: list[str], count: int) -> Arrays:
        """Return the arrays under one keyword that have a row for each point or cell."""
        colour = "unsigned_char" if self._is_binary else "float"
        match key, details:
            case "FIELD", [_, arrays]:
                found = {}
                for _ in range(int(arrays)):
                    name, width, length, kind = self.words()
                    found[unquote(name)] = [self.array(kind, int(length), int(width))]
                return {name: own for name, own in found.items() if len(own[0]) == count}
            case "SCALARS", [name, kind, *widths]:
                self._take("LOOKUP_TABLE")
                values = self.array(kind, count, int(widths[0]) if widths else 1)
            case "TEXTURE_COORDINATES", [name, width, kind]:
                values = self.array(kind, count, int(width))
            case "COLOR_SCALARS", [name, width]:
                values = self.array(colour, count, int(width)) / (255 if self._is_binary else 1)
            case "LOOKUP_TABLE", [_, length]:
                self.array(colour, int(length), 4)
                return {}
            case _, [name, kind] if key in _COMPONENTS:
                values = self.array(kind, count, _COMPONENTS[key])
            case _:
                raise ValueError(f"it has the unknown line {' '.join([key, *details])[:40]!r}")
        return {unquote(name): [values]}

    def _take(self, keyword: str) -> list[str]:
        """Return the next line's words if it starts with this keyword, and else leave it."""
        start, words = self._file.tell(), self.words()
        if words and words[0].upper() == keyword:
            return words
        self._file.seek(start)
        return []
