"""Parameter samples that the user supplies in place of draws from a prior."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from dinokit.data import InputError
from dinokit.data.arrays import ONLY_ARRAY, open_arrays, pick_array


@dataclass(frozen=True)
class SuppliedParameters:
    """The rows of a file, read one at a time and put into the model's node order."""

    path: Path
    _rows: Any
    _order: np.ndarray | slice

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> np.ndarray:
        row = np.array(self._rows[index], dtype=np.float64)[self._order]
        if not np.isfinite(row).all():
            raise InputError(f"Row {index} of {self.path} holds NaN or infinity. Correct it.")
        return row


@contextlib.contextmanager
def open_parameters(path: Path, nodes: np.ndarray | None) -> Iterator[SuppliedParameters]:
    """Open a file with one sample in each row, for a model with these nodes.

    Where the file has `parameter_coordinates`, its columns may come in any order.
    """
    with open_arrays(path) as arrays:
        only = list(arrays) if len(arrays) == 1 else []
        rows = pick_array(arrays, path, "parameters", "m_data", "m", ONLY_ARRAY, *only)
        if len(rows.shape) != 2 or (nodes is not None and rows.shape[1] != len(nodes)):
            size = "dM" if nodes is None else len(nodes)
            raise InputError(
                f"The parameters in {path} have the shape {rows.shape}. They must be "
                f"(samples, {size}): one row for each sample, one column for each node."
            )
        given = arrays.get("parameter_coordinates")
        if given is None or nodes is None:
            yield SuppliedParameters(path, rows, slice(None))
        else:
            yield SuppliedParameters(path, rows, match_nodes(np.array(given), nodes, path))


def match_nodes(given: np.ndarray, nodes: np.ndarray, path: Path) -> np.ndarray:
    """Return the row of `given` for each row of `nodes`. Rows at one point keep their order."""
    if given.ndim == 2 and len(given) == len(nodes) and given.shape[1] >= nodes.shape[1]:
        points, point_of_node = np.unique(nodes, axis=0, return_inverse=True)
        distances, point_of_given = scipy.spatial.KDTree(points).query(given[:, : nodes.shape[1]])
        wanted, found = (np.argsort(at, kind="stable") for at in (point_of_node, point_of_given))
        close = distances.max() <= 1e-6 * np.ptp(nodes, axis=0).max()
        if close and np.array_equal(point_of_node[wanted], point_of_given[found]):
            return found[np.argsort(wanted)]
    raise InputError(f"The parameter_coordinates in {path} are not the nodes of this mesh.")
