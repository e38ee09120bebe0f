"""Parameters from a user's file or a dataset, in the order of a model's nodes."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.arrays import Arrays, is_table, open_arrays
from dinokit.data.readers.fields import FIELD_SUFFIXES, read_fields
from dinokit.data.readers.headings import LABELS, split_number, words
from dinokit.data.readers.layout import Layout
from dinokit.data.readers.matching import label_numbers, match_points
from dinokit.data.readers.placing import place, undivided
from dinokit.data.readers.points import coordinate_columns, matching_columns
from dinokit.data.readers.tables import Column, Table
from dinokit.data.space import Part, Space
from dinokit.data.store.dataset import open_dataset
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError

_NAMES = ("parameters", "m_data", "m", "samples")


@contextlib.contextmanager
def open_parameter_rows(
    path: str | os.PathLike[str],
    parameters: Space | int | None,
    *,
    nodes: np.ndarray | None = None,
    array: str | None = None,
) -> Iterator[LazyArray]:
    """Open a table, an array file, a mesh with fields or a dataset as rows (samples, size).

    Where a file has coordinates, numbers or the names of parts, its values may come in any order.

    - `path`: the file or the dataset's folder. One parameter may be a vector or a column.
    - `parameters`: the model's `description.parameters`, or their number, if either is known.
    - `nodes`: the coordinates of each entry, if `parameters` is a number.
    - `array`: the array, column or field to read, where several could be.

        >>> np.savez("designs.npz", load=[[5.0], [6.0]], size=[[1.0, 2.0], [3.0, 4.0]])
        >>> space = Space([Part("size", 2), Part("load", 1)])
        >>> with open_parameter_rows("designs.npz", space) as rows:
        ...     rows[1]
        array([3., 4., 6.])
    """
    path, space = Path(path), undivided(parameters) if isinstance(parameters, Space) else None
    if isinstance(parameters, int):
        space = Space([Part("m", parameters, nodes)], is_anonymous=True)
    nodes = nodes if space is None else space.coordinates
    rows: Any
    given: Any = None
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            data = open_dataset(path)
            rows, given = data.parameters, data.parameter_coordinates
        elif path.suffix.lower() in FIELD_SUFFIXES:
            rows = read_fields(path, space, array)
        elif is_table(path):
            rows, given = _from_table(Table.read(path, "parameters"), space, array)
        else:
            arrays = stack.enter_context(open_arrays(path))
            rows = _from_arrays(arrays, space, array)
            given = arrays.find("parameter_coordinates", "coordinates", "coords", "nodes", "points")
            if given is None and nodes is not None and arrays.find("x") is not None:
                axes = [arrays.find(axis) for axis in "xyz"[: nodes.shape[1]]]
                if all(axis is not None and math.prod(axis.shape) == len(nodes) for axis in axes):
                    given = np.column_stack([np.ravel(axis) for axis in axes])  # type: ignore[arg-type]
        rows = _as_rows(rows, space, path)
        order: Any = slice(None)
        if given is not None and nodes is not None:
            order = match_points(np.array(given, np.float64).reshape(len(given), -1), nodes)
        if order is None:
            raise InputError(
                f"The coordinates in {path} are not the nodes of the model's mesh. Interpolate "
                "the parameters to its `parameter_coordinates`, or give them with their own mesh "
                "as a .vtu or .xdmf file."
            )

        def read(wanted: np.ndarray) -> np.ndarray:
            block = rows[wanted]
            if not (finite := np.isfinite(block).all(axis=1)).all():
                row = wanted[np.argmin(finite)]
                raise InputError(f"Row {row} of {path} holds NaN or infinity. Correct it.")
            return block[:, order]

        yield LazyArray(tuple(rows.shape), np.dtype(np.float64), read)


def _from_arrays(arrays: Arrays, space: Space | None, name: str | None) -> LazyArray:
    if name or space is None or space.is_anonymous or arrays.find(*space.names) is None:
        remedy = "Choose one with --array."
        return arrays.pick(*([name] if name else [*_NAMES, *arrays.lone_name()]), remedy=remedy)
    parts, orders = {}, {}
    for part in space:
        own = arrays.pick(part.name, remedy=f"Give an array for each of {space.names}.")
        # A grid is laid out as in the whole vector, and a flat array as `Space.split` gives it.
        ranks = np.argsort(np.argsort(part.entries))
        orders[part.name] = np.sort(ranks) if own.shape[-1] == part.size else ranks
        alone = Space([replace(part, entries=orders[part.name])])
        parts[part.name] = _as_rows(own, alone, arrays.path)
    if len(counts := {len(rows) for rows in parts.values()} - {1}) > 1:
        raise InputError(f"The parts in {arrays.path} have {sorted(counts)} samples. Give as many.")

    def read(rows: np.ndarray) -> np.ndarray:
        return space.join(
            {name: own[rows % len(own)][:, orders[name]] for name, own in parts.items()}
        )

    return LazyArray((max(counts, default=1), space.size), np.dtype(np.float64), read)


def _from_table(table: Table, space: Space | None, name: str | None) -> tuple[np.ndarray, Any]:
    """Return the samples, and the coordinates if the table has a row for each node."""
    size, nodes = (None, None) if space is None else (space.size, space.coordinates)
    if not table.has_header:
        numbers = table.numbers()
        if len(table) > 1 and numbers.shape[1] == size and _is_count(numbers[0]):
            return numbers[1:, np.argsort(numbers[0])], None  # A header that numbers the nodes.
        return numbers, None
    named = [] if space is None or space.is_anonymous else list(map(words, space.names))
    labels = [c for c in table.having(*LABELS, "remark") if c.name not in named]
    columns = [column for column in table.columns if column not in labels]
    if space is not None and (by_part := _by_part(columns, space)):
        return space.join({part: table.numbers(own) for part, own in by_part.items()}), None
    if (series := _numbered(columns, size)) and len(table) != size:
        return table.numbers(series), None
    axes = list(coordinate_columns(table, 3 if nodes is None else nodes.shape[1]).values())
    if not axes and nodes is not None and len(table) == size != len(columns):
        axes = list(matching_columns(table, columns[:-1], nodes).values())
    rest = [column for column in columns if column not in axes]
    rest = [column for column in rest if column.role != "z" or not axes] or rest
    if space is not None and axes and rest and (len(table) != size or len(space.parts) > 1):
        values = place(Layout(table, space, column=name).values(), space)[0]
        if np.isnan(values).any():
            raise InputError(
                f"{table.path} has {np.isfinite(values).sum()} of the model's {size} values. Give "
                "a row for each node and a column for each part, or a .vtu or .xdmf file."
            )
        return values[None], None
    if name is not None and not (rest := [c for c in rest if words(name) == c.name]):
        raise InputError(f"{table.path} has no column named {name!r}.")
    if axes and rest and (len(table) == size or size is None):
        return table.numbers(rest).T, table.numbers(axes)
    columns = series or (columns if name is None else rest)
    for label in labels if len(table) == size and columns else ():
        is_by_node = label.role == "sensor" or len(columns) != size
        counts = label_numbers(np.array(label.cells))
        if is_by_node and counts is not None and _is_count(counts):
            return table.numbers(columns)[np.argsort(counts)].T, None
    return table.numbers(columns), None


def _by_part(columns: list[Column], space: Space) -> dict[str, list[Column]]:
    """Return the columns of each part, as in `load,rates_1,rates_2`, if all parts have theirs."""
    found = {}
    for part in () if space.is_anonymous else space:
        own = [c for c in columns if words(part.name) in (c.name, c.name.rstrip("0123456789 "))]
        own = [c for c in own if words(c.text) == words(part.name)] or own
        if len(own) != part.size or (len(own) > 1 and not (own := _numbered(own, part.size))):
            return {}
        found[part.name] = own
    return found


def _numbered(columns: list[Column], size: int | None) -> list[Column]:
    """Return the `size` columns with names such as m0, m1, m2 by their numbers, or nothing."""
    series: dict[str, dict[int, Column]] = {}
    for column in columns:
        if found := split_number(column.bare):
            series.setdefault(found[0], {})[found[1]] = column
    whole = [own for own in series.values() if len(own) == size]
    return [whole[0][number] for number in sorted(whole[0])] if len(whole) == 1 else []


def _is_count(values: np.ndarray) -> bool:
    """Whether these are the numbers 0, 1, 2, ... or 1, 2, 3, ..., in any order."""
    return (
        len(values) > 2 and values.min() in (0, 1) and bool((np.diff(np.sort(values)) == 1).all())
    )


def _as_rows(rows: Any, space: Space | None, path: Path) -> Any:
    shape, size = tuple(rows.shape), None if space is None else space.size
    if size == 1 and len(shape) == 1:
        return rows[:][:, None]
    if len(shape) == 1 or (shape == (size, 1) and size != 1) or _is_grid(shape, space):
        rows = rows[:].reshape(1, -1) if size in (None, math.prod(shape)) else rows
    elif len(shape) > 2 and _is_grid(shape[1:], space):
        read = rows.__getitem__
        rows = LazyArray((shape[0], size or 0), rows.dtype, lambda at: read(at).reshape(-1, size))
    if len(rows.shape) != 2 or 0 in shape or size not in (None, rows.shape[1]):
        hint = " Transpose them." if len(shape) == 2 and shape[0] == size else ""
        raise InputError(
            f"The parameters in {path} have the shape {shape}. They must be (samples, "
            f"{size or 'dM'}): one row for each sample, one column for each node.{hint}"
        )
    return rows


def _is_grid(shape: tuple[int, ...], space: Space | None) -> bool:
    """Whether an array of this shape, made flat, has each grid of the space in its place."""
    if space is None or math.prod(shape) != space.size or any(p.axes is None for p in space):
        return False
    steps = {(length, math.prod(shape[n + 1 :])) for n, length in enumerate(shape)}
    for part in space:
        lengths = list(map(len, part.axes or ()))
        entries = part.entries.reshape(part.frames, *lengths, part.components)[0, ..., 0]
        own = (np.diff(entries, axis=axis).flat[0] for axis in range(len(lengths)))
        if not steps.issuperset(zip(lengths, own, strict=True)):
            return False
    return True
