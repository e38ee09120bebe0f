"""Observations that come as arrays, laid out as the tables that say the same."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.arrays import Arrays, is_table, open_arrays
from dinokit.data.readers.cells import Row, is_missing
from dinokit.data.readers.headings import VALUE_NAMES, Heading
from dinokit.data.readers.matching import label_numbers
from dinokit.data.readers.points import POINT_ARRAYS
from dinokit.data.readers.tables import Table
from dinokit.data.space import Space
from dinokit.data.support.errors import InputError
from dinokit.data.support.limits import LARGEST, require_at_most

_NOISE = ("noise", "sigma", "std", "sd", "stddev", "noise_std", "uncertainty")
_COVARIANCE = ("covariance", "noise_covariance", "cov")
_PLACING = ("x", "y", "z", "time", "sensor", "name", "index", "noise")


def array_tables(path: Path, space: Space, chosen: str | None, is_noise: bool) -> list[Table]:
    """Return a table for the array of values, or for that of each part."""
    with open_arrays(path) as arrays:
        parts = [] if space.is_anonymous else [n for n in space.names if n in arrays.shapes]
        if parts and chosen is None:
            return [_table(arrays, name, name, space) for name in parts]
        others = [
            name
            for name in arrays.lone_name() or arrays.shapes
            if not name or not (Heading(name).role in _PLACING or name.lower() in POINT_ARRAYS)
            if not name.endswith("coordinates") and name.lower() not in _COVARIANCE
        ]
        names = [*(_NOISE if is_noise else VALUE_NAMES), *(others if len(others) == 1 else ())]
        name = arrays.name_of(*([chosen] if chosen else names), remedy="Choose one with --column.")
        return [_table(arrays, name, name if name in parts else "value", space)]


def flat_table(table: Table, space: Space) -> Table:
    """Turn a row or a block of numbers without a header into one column."""
    columns = table.columns
    has_words = not all(c.has_numbers or all(map(is_missing, c.cells)) for c in columns)
    if table.has_header or len(columns) == 1 or has_words:
        return table
    cells = np.array([column.cells for column in columns]).T
    if len(table) == 2 and cells.size != space.size and label_numbers(cells[0]) is not None:
        return Table(table.path, cells[0].tolist(), [Row(table.lines[1], cells[1].tolist())])
    if len(table) > 1 and cells.shape != _shape(space):
        return table
    lines = table.lines.repeat(len(columns))
    return Table(
        table.path, (), [Row(n, [c]) for n, c in zip(lines, cells.ravel().tolist(), strict=True)]
    )


def covariance_in(path: Path, space: Space, *, alone: bool) -> np.ndarray | None:
    """Return the file's square matrix, which needs no name in a file that has the noise `alone`."""
    square = (space.size, space.size)
    if is_table(path):
        table = Table.read(path, "noise") if alone else None
        if table is None or len(table) != space.size or space.size == 1 or table.having("noise"):
            return None
        columns = [c for c in table.columns if not table.has_header or c.role in ("", "value")]
        is_placed = len(table.columns) - len(columns) > 1 or table.having("x")
        return table.numbers(columns) if len(columns) == space.size and not is_placed else None
    with open_arrays(path) as arrays:
        found = arrays.find(*_COVARIANCE, *_NOISE, *(arrays.lone_name() if alone else ()))
        return found[:] if found is not None and found.shape == square != (1, 1) else None


def _dimension(space: Space) -> int:
    return 0 if space.coordinates is None else space.coordinates.shape[1]


def _shape(space: Space, name: str = "") -> tuple[int, ...]:
    """The axes of a part that are longer than one."""
    if name not in space.names and len(space.parts) > 1:
        return (space.size,)
    part = space[name] if name in space.names else space.parts[0]
    points = [part.size // part.frames // part.components]
    places = points if part.axes is None else list(map(len, part.axes))
    lengths = part.experiments, part.frames // part.experiments, *places, part.components
    return tuple(length for length in lengths if length > 1)


def _table(arrays: Arrays, name: str, heading: str, space: Space) -> Table:
    def read(*names: str) -> Any:
        if (array := arrays.find(*names)) is not None:
            require_at_most(math.prod(array.shape), LARGEST.samples, "observations")
        return None if array is None else array[:]

    values, keys = np.atleast_1d(np.squeeze(read(name))), {}
    roles = {Heading(key).role: key for key in arrays.shapes if key and key != name}
    if (points := read(*(n for n in (f"{name}_coordinates", *POINT_ARRAYS) if n != name))) is None:
        keys = {axis: read(roles[axis]) for axis in "xyz" if axis in roles}
    elif points.squeeze().ndim == 1 and _dimension(space) != 1 and values.size > 1:
        roles["sensor"] = arrays.name_of(*POINT_ARRAYS)
    else:
        points = points.reshape(-1, 1) if points.shape == (1, values.size) else points
        keys = dict(zip("xyz", points.reshape(len(points), -1).T, strict=False))
    keys |= {role: read(roles[role]) for role in ("sensor", "name", "time") if role in roles}
    if not keys.keys() - {"time"} and values.shape not in ((values.size,), _shape(space, heading)):
        raise InputError(
            f"The observations in {arrays.path} have the shape {values.shape}. Give one row or "
            f"column, or the shape {_shape(space, heading)}."
        )
    names = [*(f"{name}_{n}" for n in _NOISE), *(f"{n}_{name}" for n in _NOISE), *_NOISE]
    noise = None if name.lower() in _NOISE else read(*names)
    if noise is not None and (noise.size == 1 or noise.shape != (values.size, values.size)):
        keys["noise"] = noise
    columns = {
        key: _along(key, np.ravel(own), values, space, arrays.path) for key, own in keys.items()
    }
    return _as_table(arrays.path, columns | {heading: values}, values.shape)


def _along(key: str, own: np.ndarray, values: np.ndarray, space: Space, path: Path) -> np.ndarray:
    """Lay an array along the axis of the values that it describes."""
    if len(own) in (1, values.size):
        return own.reshape(values.shape if len(own) > 1 else ())
    axes = [axis for axis, length in enumerate(values.shape) if length == len(own)]
    if len(axes) > 1 and space.parts[0].components == len(own):
        axes.pop()
    if not axes:
        raise InputError(
            f"{path} has {len(own)} entries for {key}, which fit no axis of its observations "
            f"{values.shape}."
        )
    axis = axes[0] if key == "time" or (key == "x" and space.parts[0].axes) else axes[-1]
    return own.reshape(-1, *[1] * (values.ndim - axis - 1))


def _as_table(path: Path, columns: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> Table:
    cells = zip(
        *(np.broadcast_to(own, shape).ravel().tolist() for own in columns.values()), strict=True
    )
    rows = [Row(n, [re.sub(r"\.0$", "", repr(x)) for x in row]) for n, row in enumerate(cells, 1)]
    return Table(path, list(columns), rows)
