"""Files of results, which appear whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dinokit.data.store.hdf5 import creating
from dinokit.data.support.files import write_atomically


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray | None], **attributes: str) -> None:
    """Write an HDF5 file with the arrays that are not None."""
    with creating(path) as file:
        file.attrs.update(attributes)
        for name, array in arrays.items():
            if array is not None:
                file[name] = array


def write_columns(path: Path, points: np.ndarray | None, columns: Mapping[str, np.ndarray]) -> None:
    """Write a CSV file with a header, and with the columns x, y and z first if there are points."""
    table = {} if points is None else dict(zip("xyz", points.T, strict=False))
    table |= columns
    rows = (",".join(map(str, row)) for row in zip(*table.values(), strict=True))
    write_atomically(path, "\n".join([",".join(table), *rows, ""]).encode())
