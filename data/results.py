"""Files of results, which appear whole or not at all and may be larger than memory."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from dinokit.data.errors import DinokitError
from dinokit.data.files import PARTIAL, write_atomically
from dinokit.data.hdf5 import creating


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a writer that needs one, and rename the file if all goes well."""
    partial = path.with_name(f".{path.stem}.{secrets.token_hex(4)}{PARTIAL}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise DinokitError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray | None], **attributes: str) -> None:
    """Write an HDF5 file with the arrays that are not None."""
    path.parent.mkdir(parents=True, exist_ok=True)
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
