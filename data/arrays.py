"""Opening users' array files without loading them whole and without unpickling anything."""

import contextlib
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dinokit.data.errors import DinokitError, InputError
from dinokit.data.hdf5 import arrays_in
from dinokit.data.tables import read_table

ONLY_ARRAY = ""
"""The name of the array in a file whose format has no names."""


@contextlib.contextmanager
def open_arrays(path: str | os.PathLike[str]) -> Iterator[Mapping[str, Any]]:
    """Yield the numeric arrays of a `.npy`, `.npz`, HDF5 or text file, by name.

    Each has a `shape`, and gives numpy rows when indexed. Other entries, such as pickled objects,
    are left out unread.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    with contextlib.ExitStack() as stack:
        try:
            arrays = _open(path, stack)
        except DinokitError:
            raise
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read {path}: {error}. Is the file complete?") from error
        yield {name: array for name, array in arrays.items() if array.dtype.kind in "fiu"}


def pick_array(arrays: Mapping[str, Any], path: Path, *names: str) -> Any:
    """Return the first of the arrays `names`, in any letter case, that the file has."""
    folded = {key.lower(): array for key, array in arrays.items()}
    for name in names:
        if name in arrays or name.lower() in folded:
            return arrays[name] if name in arrays else folded[name.lower()]
    raise InputError(
        f"{path} has no numeric array named {names[0]!r}. It has: {', '.join(arrays) or 'none'}."
    )


def _open(path: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {ONLY_ARRAY: np.load(path, mmap_mode="r", allow_pickle=False)}
    if suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            members = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            found = {entry.filename[:-4]: _open_member(path, archive, entry) for entry in members}
        return {name: array for name, array in found.items() if array is not None}
    if suffix in (".h5", ".hdf5", ".hdf", ".mat") or h5py.is_hdf5(path):
        return arrays_in(stack.enter_context(h5py.File(path, "r", locking=False)))
    return {ONLY_ARRAY: read_table(path)}


def _open_member(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    """Map a member that `numpy.savez` wrote, so that it can exceed memory. Load any other."""
    with archive.open(entry) as member:
        read_header = {
            (1, 0): np.lib.format.read_array_header_1_0,
            (2, 0): np.lib.format.read_array_header_2_0,
        }.get(np.lib.format.read_magic(member))
        if read_header is None:
            return None
        shape, fortran, dtype = read_header(member)
        if dtype.hasobject:
            return None
        header_size = member.tell()
        if header_size + dtype.itemsize * np.prod(shape, dtype=object) > entry.file_size:
            raise ValueError(f"{entry.filename} claims the shape {shape}, more than it holds")
        if entry.compress_type != zipfile.ZIP_STORED or not all(shape):
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
        while member.read(2**22):  # Reading to the end checks the archive's CRC.
            pass
    with path.open("rb") as file:
        file.seek(entry.header_offset + 26)
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return np.memmap(path, dtype, "r", start + header_size, shape, "F" if fortran else "C")
