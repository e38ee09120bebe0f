"""Parameters from a user's file or a dataset, in the order of a model's nodes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers.arrays import is_table, open_arrays
from dinokit.data.readers.columns import AXES, column_names, counts_rows, is_label, numbered
from dinokit.data.readers.matching import match_points
from dinokit.data.readers.tables import Table
from dinokit.data.store.dataset import open_dataset
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError

_NAMES = ("parameters", "m_data", "m", "samples")


@contextlib.contextmanager
def open_parameter_rows(
    path: str | os.PathLike[str],
    size: int | None,
    *,
    nodes: np.ndarray | None = None,
    array: str | None = None,
) -> Iterator[LazyArray]:
    """Open a `.npy`, `.npz`, HDF5 or CSV file, or a dataset, as rows (samples, `size`).

    One parameter may also be a vector or a column. A table with the columns x, y and z has a row
    for each node, and a parameter in each other column. Where a file has coordinates, its nodes
    may come in any order. `array` names the array to read.
    """
    path = Path(path)
    rows: Any
    given: Any
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            data = open_dataset(path)
            rows, given = data.parameters, data.parameter_coordinates
        elif is_table(path):
            rows, given = _read_table(Table(path), size)
        else:
            arrays = stack.enter_context(open_arrays(path))
            rows = arrays.pick(*([array] if array else [*_NAMES, *arrays.lone_name()]))
            given = arrays.find("parameter_coordinates")
        rows = _as_rows(rows, size, path)
        order: Any = slice(None)
        if given is not None and nodes is not None:
            order = match_points(np.array(given, dtype=np.float64), nodes)
        if order is None:
            raise InputError(
                f"The coordinates in {path} are not the nodes of the model's mesh. Interpolate "
                "the parameters to its `parameter_coordinates`."
            )

        def read(wanted: np.ndarray) -> np.ndarray:
            block = rows[wanted]
            if not (finite := np.isfinite(block).all(axis=1)).all():
                row = wanted[np.argmin(finite)]
                raise InputError(f"Row {row} of {path} holds NaN or infinity. Correct it.")
            return block[:, order]

        yield LazyArray(tuple(rows.shape), np.dtype(np.float64), read)


def _read_table(text: Table, size: int | None) -> tuple[np.ndarray, np.ndarray | None]:
    names = column_names(text)
    names = names if len(set(names)) == len(names) else []
    axes = [axis for axis in AXES if axis in names]
    wanted = [name for name in names if not is_label(name) and name not in axes]
    if axes and wanted:
        return text.numbers(wanted).T, text.numbers(axes)
    table = text.numbers(() if (wanted := numbered(wanted, size)) == names else wanted)
    if len(table) > 1 and counts_rows(table[0]) and table.shape[1] == size:
        return table[1:], None  # A header that numbers the nodes.
    return table, None


def _as_rows(rows: Any, size: int | None, path: Path) -> Any:
    shape = tuple(rows.shape)
    if len(shape) == 1 or (shape == (size, 1) and size != 1):
        rows = rows[:].reshape(1, -1) if size in (None, shape[0]) else rows
    if len(rows.shape) != 2 or 0 in shape or size not in (None, rows.shape[1]):
        hint = " Transpose them." if len(shape) == 2 and shape[0] == size else ""
        raise InputError(
            f"The parameters in {path} have the shape {shape}. They must be (samples, "
            f"{size or 'dM'}): one row for each sample, one column for each node.{hint}"
        )
    return rows
