"""Abaqus and CalculiX input files of one part, whose sets and surfaces become groups."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dinokit.data.readers.meshes.content import (
    Block,
    Group,
    MeshFile,
    rows_of,
    shape_of,
    side_vertices,
)
from dinokit.data.support.errors import InputError
from dinokit.data.support.limits import LARGEST, require_at_most

_FACES = {"tetra": "012 031 132 230", "hexahedron": "0123 4765 0451 1562 2673 3740"}
_FACES |= {"wedge": "012 354 0341 1452 2530"}
# The dimension of each family of elements. The group in its name is the number of nodes.
_FAMILIES = {
    r"(?:[A-Z]*C3D|SC|COH3D|[QF]3D)(\d+)": 3,
    r"(?:CPEG|CP[ES]|CG?AX|D?C+2D|DC+AX|AC2D|ACAX|COH2D|M3D|R3D|SFM3D|D?S|STRI)(\d)": 2,
    r"(?:T[23]D|R2D|DC+1D)(\d)": 1,
}
_GENERATORS = ("NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY", "SYSTEM")

type _Lines = list[list[str]]


def read_abaqus(path: Path) -> MeshFile:
    """Read the nodes, elements, sets and surfaces. Other keywords are passed over."""
    deck = _Deck(path)
    for keyword, options, lines in _cards(path):
        deck.add(keyword, options, lines)
    return deck.content()


class _Deck:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.nodes: dict[int, list[float]] = {}
        self.blocks: list[tuple[np.ndarray, Block]] = []
        self.sets: dict[str, dict[str, list[int]]] = {"NSET": {}, "ELSET": {}}
        self.sides: dict[tuple[str, str], list[int]] = defaultdict(list)
        self.spellings: dict[str, str] = {}
        self.placements: list[_Lines] = []
        self.in_assembly = False

    def add(self, keyword: str, options: dict[str, str], lines: _Lines) -> None:
        kind, numbers = {"NODE": "NSET", "ELEMENT": "ELSET"}.get(keyword, keyword), []
        if keyword in _GENERATORS and lines:
            raise InputError(
                f"{self.path} makes or moves nodes or elements with *{keyword}. Export a file "
                "that lists them all."
            )
        if keyword in ("INSTANCE", "ENDINSTANCE"):
            self.placements += [lines] * (keyword == "INSTANCE")
            self.in_assembly = keyword == "ENDINSTANCE"
        elif self.in_assembly and keyword != "SURFACE" and "INSTANCE" not in options:
            return  # Reference points and their sets have numbers of their own.
        elif keyword == "NODE":
            numbers = [int(line[0]) for line in lines]
            if self.nodes.keys() & numbers:
                raise self._several_parts()
            for number, line in zip(numbers, lines, strict=True):
                place = [float(x.lower().replace("d", "e") or 0) for x in line[1:4]]
                self.nodes[number] = place + [0.0] * (3 - len(place))
        elif keyword == "ELEMENT" and (found := _element(options["TYPE"].upper())):
            table = _rows(lines, found[1] + 1)
            numbers = table[:, 0].tolist()
            self.blocks.append((table[:, 0], Block(shape_of(*found), table[:, 1:])))
        elif keyword in self.sets:
            numbers = [n for line in lines for n in self._members(kind, line, options)]
        elif keyword == "SURFACE" and options.get("TYPE", "ELEMENT").upper() == "ELEMENT":
            for line in lines:
                side = (options["NAME"], "".join(line[1:2]).upper())
                self.sides[side] += self._members("ELSET", line[:1], {})
        if kind in self.sets and (name := options.get(kind)):
            self.sets[kind].setdefault(name.upper(), []).extend(numbers)
            if "INTERNAL" not in options:
                self.spellings.setdefault(name.upper(), name)

    def content(self) -> MeshFile:
        if len(self.placements) > 1:
            raise self._several_parts()
        points = _placed(np.array(list(self.nodes.values())), *self.placements)
        content, numbers = MeshFile(self.path, points, []), np.array(list(self.nodes))
        for elements, block in self.blocks:
            block.nodes = rows_of(numbers, block.nodes)
            if block.nodes.shape[1] == 3 and block.shape == "line":
                block.nodes = _ends_first(block.nodes, points)
            content.blocks.append(block)
            for key, members in self.sets["ELSET"].items():
                if key in self.spellings and (own := np.isin(elements, members)).any():
                    name = self.spellings[key]
                    content.groups.append(Group(name, None, block.dimension, block.vertices[own]))
            for (name, side), members in self.sides.items():
                if re.fullmatch(r"[SE]\d", side) and (own := np.isin(elements, members)).any():
                    vertices = side_vertices(block, own, int(side[1]) - 1, _FACES)
                    content.groups.append(Group(name, None, block.dimension - 1, vertices))
        for key, members in self.sets["NSET"].items():
            if key in self.spellings:
                nodes = np.flatnonzero(np.isin(numbers, members))[:, None]
                content.groups.append(Group(self.spellings[key], None, 0, nodes, True))
        return content

    def _members(self, kind: str, line: list[str], options: dict[str, str]) -> list[int]:
        words = [word.rpartition(".")[2].upper() for word in line if word]
        if "GENERATE" in options:
            first, last, step = map(int, [*words, "1"][:3])
            require_at_most((last - first) // step, LARGEST.cells, "members of a set")
            return list(range(first, last + 1, step))
        if unknown := [w for w in words if not w.isdecimal() and w not in self.sets[kind]]:
            raise ValueError(f"it uses the set {unknown[0]} before it defines it")
        return [n for w in words for n in ([int(w)] if w.isdecimal() else self.sets[kind][w])]

    def _several_parts(self) -> InputError:
        return InputError(
            f"{self.path} has several parts or instances. Merge them into one, or write the file "
            "without parts and assemblies."
        )


def _cards(path: Path) -> Iterator[tuple[str, dict[str, str], _Lines]]:
    """Yield each keyword with its options and its lines of data."""
    card: tuple[str, dict[str, str], _Lines] = ("", {}, [])
    for line in _lines(path):
        if line.startswith("*"):
            yield card
            card = (*_keyword(line), [])
        else:
            card[2].append([word.strip().strip('"') for word in line.split(",")])
    yield card


def _lines(path: Path) -> Iterator[str]:
    for line in map(str.strip, path.read_text("utf-8-sig", errors="replace").splitlines()):
        if not line.strip(",") or line.startswith("**"):
            continue
        keyword, options = _keyword(line) if line.startswith("*") else ("", {})
        if keyword != "INCLUDE":
            yield line
        if keyword in ("INCLUDE", "NODE", "ELEMENT") and "INPUT" in options:
            yield from _lines(path.parent / options["INPUT"])


def _keyword(line: str) -> tuple[str, dict[str, str]]:
    keyword, *pairs = (word.partition("=") for word in line[1:].split(","))
    options = {key.strip().upper(): value.strip().strip('"') for key, _, value in pairs}
    return keyword[0].replace(" ", "").upper(), options


def _element(name: str) -> tuple[int, int] | None:
    """Return the dimension and the number of nodes, or None for springs, masses and the like."""
    for family, dimension in _FAMILIES.items():
        if found := re.match(family, name):
            return dimension, int(found[1])
    if beam := re.match(r"(?:B|PIPE)[23]([123])", name):
        return 1, 3 if beam[1] == "2" else 2
    if re.match(r"SPRING|DASHPOT|MASS|ROTARYI|CONN|GAP|DCOUP|HEATCAP|D$", name):
        return None
    raise ValueError(f"it has elements of the unknown type {name}")


def _rows(lines: _Lines, width: int) -> np.ndarray:
    """An element takes several lines, or one that may have further nodes, as to orient a beam."""
    rows: list[list[str]] = []
    for line in lines:
        words = list(filter(None, line))
        if rows and len(rows[-1]) < width:
            rows[-1] += words
        else:
            rows.append(words[:width])
    if wrong := [row[0] for row in rows if len(row) != width]:
        raise ValueError(f"its element {wrong[0]} does not have {width - 1} nodes")
    return np.array(rows, dtype=np.int64).reshape(-1, width)


def _ends_first(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Abaqus puts the middle of a line second, and some converters put it last."""
    first, second, third = points[nodes].swapaxes(0, 1)
    is_second = np.square(third - first).sum() > np.square(second - first).sum()
    return nodes[:, [0, 2, 1]] if is_second else nodes


def _placed(points: np.ndarray, placement: _Lines | None = None) -> np.ndarray:
    """Shift an instance, and then turn it about an axis through two points."""
    from scipy.spatial.transform import Rotation

    for line in placement or ():
        numbers = np.array([word or 0 for word in line], dtype=np.float64)
        if len(numbers) < 7:
            points = points + np.append(numbers, [0, 0])[:3]
        else:
            origin, axis = numbers[:3], numbers[3:6] - numbers[:3]
            turn = Rotation.from_rotvec(numbers[6] * axis / np.linalg.norm(axis), degrees=True)
            points = origin + turn.apply(points - origin)
    return points
