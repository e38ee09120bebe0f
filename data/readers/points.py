"""The coordinates in a table, and a file that lists sensors."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dinokit.data.readers import units
from dinokit.data.readers.arrays import is_table, open_arrays
from dinokit.data.readers.headings import LABELS
from dinokit.data.readers.matching import label_numbers, nearest
from dinokit.data.readers.tables import Column, Table
from dinokit.data.support.errors import InputError

POINT_ARRAYS = ("output_coordinates", "coordinates", "coords", "sensors", "points", "locations")
_OTHER_AXES = [("east", "north", "up"), ("e", "n"), ("x0", "x1", "x2"), ("x1", "x2", "x3")]
_VERTICAL = r"elev(ation)?|depth|height|altitude"


def read_points(
    path: str | os.PathLike[str], dimension: int, *, within: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return the points (n, `dimension`) that a table or an array file lists, and their names.

    - `path`: a file with the columns x, y and z in any order, or with nothing but coordinates.
    - `dimension`: how many coordinates a point has.
    - `within`: the nodes of the mesh, to notice a file in another unit of length.

        >>> _ = Path("wells.csv").write_text("well,y (m),x (m)\\nnorth,9,5\\n#2,1,5\\n")
        >>> points, names = read_points("wells.csv", 2)
        >>> points.tolist(), names
        ([[5.0, 9.0], [5.0, 1.0]], ('north', '#2'))
    """
    if not is_table(path := Path(path)):
        with open_arrays(path) as arrays:
            points = arrays.pick(*POINT_ARRAYS, *arrays.lone_name())[:]
        return _fitted(points.reshape(len(points), -1), dimension, path), None
    table = Table.read(path, "sensors")
    labels = [c for c in table.columns if (c.text and c.role in LABELS) or not c.has_numbers]
    labels += [c for c in table.columns if table.has_header and not c.text]
    axes = list(coordinate_columns(table, dimension).values())
    if len(axes) < dimension:
        if axes and len(table.columns) - len(labels) >= dimension:
            raise _no_coordinates(path, dimension, f"has only the coordinate {axes[0].text}")
        axes = [column for column in table.columns if column not in labels]
    if not axes:
        raise _no_coordinates(path, dimension, "has no coordinates")
    points, unit = coordinates(table, axes)
    require_same_unit(points := _fitted(points, dimension, path), unit, within, path)
    # A column that only counts the rows names nothing.
    named = [c for c in labels if c.role in ("sensor", "name") or not table.has_header]
    named = [c for c in named or labels if c.role not in ("remark", "unit") and all(c.cells)]
    named = [c for c in named if c.role != "index" or label_numbers(np.array(c.cells)) is None]
    return points, next((tuple(c.cells) for c in named if len(set(c.cells)) == len(table)), None)


def coordinate_columns(table: Table, dimension: int) -> dict[int, Column]:
    """Return the column of each axis that the header names."""
    axes: dict[int, Column] = {}
    for axis, role in enumerate("xyz"):
        own = table.having(role)
        if len(own := [c for c in own if c.name == role] or own) > 1:
            raise InputError(f"{table.path} has several columns for {role}. Keep one.")
        axes |= {axis: own[0]} if own else {}
    named = {column.name: column for column in table.columns[:12]}
    for names in () if axes else _OTHER_AXES:
        if {*names[:2]} <= named.keys() and not {"x4", "s", "south"} & named.keys():
            axes = axes or {n: named[name] for n, name in enumerate(names) if name in named}
    vertical = [column for name, column in named.items() if re.fullmatch(_VERTICAL, name)]
    if 2 not in axes and len(axes) == dimension - 1 and len(vertical) == 1:
        others = [c for c in table.having("", "value") if c not in (*vertical, *axes.values())]
        if axes or others:
            axes[2] = vertical[0]
    if len(axes) == dimension:  # A vertical section may have x and z.
        return dict(enumerate(axes.values()))
    return {axis: column for axis, column in axes.items() if axis < dimension}


def matching_columns(table: Table, columns: list[Column], points: np.ndarray) -> dict[int, Column]:
    """Return those of `columns` that hold the model's `points`, whatever they are called."""
    dimension, numbers = points.shape[1], {}
    for column in columns[:5] if len(columns) >= dimension else ():
        try:
            numbers[column] = column.numbers()
        except InputError:
            continue
    found = {}
    for axes in itertools.permutations(numbers, dimension):
        given, wanted = nearest(np.column_stack([numbers[axis] for axis in axes]), points)
        if given.min() >= 0 and len(set(given)) > min(2, wanted.max()):
            if not table.has_header or np.array_equal(given, wanted):
                return dict(enumerate(axes))
            found[given.tobytes()] = axes
    if len(found) > 1:
        names = ", ".join(column.text for column in next(iter(found.values())))
        raise InputError(
            f"The columns {names} of {table.path} hold coordinates, in an order that is not "
            f"clear. Call them {', '.join('xyz'[:dimension])}."
        )
    return dict(enumerate(next(iter(found.values()), ())))


def coordinates(table: Table, axes: Sequence[Column]) -> tuple[np.ndarray, str]:
    """Return the points in these columns, and their unit."""
    named = [column for column in axes if column.unit]
    for first, other in itertools.pairwise(named):
        if units.factor(other.unit, first.unit) not in (1, None):
            raise InputError(
                f"{table.path} has coordinates in two units: {first.text} and {other.text}. Give "
                "all in the mesh's unit."
            )
    return table.numbers(axes), named[0].unit if named else ""


def require_same_unit(points: np.ndarray, unit: str, nodes: np.ndarray | None, path: Path) -> None:
    """Refuse points that would fit a mesh in metres better than they fit it as they stand."""
    if nodes is None or not unit or (factor := units.factor(unit, "m")) in (1, None):
        return
    nodes, metres = nodes[:, : points.shape[1]], points * factor
    low, high, reach = nodes.min(axis=0), nodes.max(axis=0), np.abs(points).max()
    if ((low <= metres) & (metres <= high)).all() and reach:
        misfit = np.abs(np.log(np.array([reach, reach * factor]) / np.abs(nodes).max()))
        if misfit[1] < misfit[0] - 1:
            raise InputError(
                f"The coordinates in {path} are in {unit}, and the mesh seems to be in metres. "
                "Convert them, or leave the unit out if it is the mesh's own."
            )


def _fitted(points: np.ndarray, dimension: int, path: Path) -> np.ndarray:
    if points.shape[1] == 3 and not points[:, dimension:].any():
        points = points[:, :dimension]
    if points.shape[1] != dimension or not np.isfinite(points).all():
        raise _no_coordinates(path, dimension, f"has numbers of the shape {points.shape}")
    return points


def _no_coordinates(path: Path, dimension: int, cause: str) -> InputError:
    return InputError(
        f"{path} {cause}. It must have one row of {dimension} finite coordinates for each sensor. "
        f"In a file with more columns, head the coordinates {', '.join('xyz'[:dimension])}."
    )
