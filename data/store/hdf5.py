"""The HDF5 conventions that all files of a dataset share."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np

from dinokit.data.support.errors import DatasetError, DinokitError
from dinokit.data.support.files import publishing, system_fault

FORMAT_VERSION = 2
_METADATA_BLOCK = 2**14
_SECTOR, _DIRECT_WRITE = 2**12, 2**22


@contextlib.contextmanager
def creating(
    path: Path, *, overwrite: bool = True, stacks: Mapping[str, Sequence[np.ndarray]] | None = None
) -> Iterator[h5py.File]:
    """Build a file in memory and publish it whole. Each of `stacks` gives the rows of an array.

    HDF5 never touches the disk, so it needs no locks and cannot be left hanging by a full disk.
    It only sets room aside for the stacks, whose rows are never gathered in memory. The 1.10 layout
    has checksums on its metadata.
    """
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110"), meta_block_size=_METADATA_BLOCK) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        yield file
        places = [(_reserve(file, name, rows), rows) for name, rows in (stacks or {}).items()]
    pieces, content, end = [], image.getbuffer(), 0
    for start, rows in sorted((one for one in places if one[0]), key=lambda one: one[0]):
        pieces.append(memoryview(bytes(content[end:start]).ljust(start - end, b"\0")))
        pieces += [np.ravel(row).view(np.uint8).data for row in rows]
        end = start + len(rows) * rows[0].nbytes
    with publishing(path, overwrite=overwrite) as partial:
        _write(partial, [*pieces, content[end:]])


def _reserve(file: h5py.File, name: str, rows: Sequence[np.ndarray]) -> int:
    """Create an array without writing to it, and return where it starts, or 0 if it is empty."""
    shape, dtype = np.shape(rows[0]), rows[0].dtype
    if any(row.shape != shape or row.dtype != dtype for row in rows):
        raise ValueError(f"The rows of {name} differ in shape or type.")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    array = file.create_dataset(
        name, (len(rows), *shape), dtype, dcpl=properties, fill_time="never"
    )
    return int(array.id.get_offset()) if array.size else 0


def _write(path: Path, pieces: Sequence[memoryview]) -> None:
    if hasattr(os, "O_DIRECT") and sum(map(len, pieces)) >= _DIRECT_WRITE:
        try:
            return _write_directly(path, pieces)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Not on this file system.
                raise
    with path.open("wb") as file:
        file.writelines(pieces)


def _write_directly(path: Path, pieces: Sequence[memoryview]) -> None:
    """Go past the system's cache of files. Filling that can take longer than a sample's solves."""
    whole = np.empty(_DIRECT_WRITE + _SECTOR, dtype=np.uint8)
    buffer, filled = whole[-whole.ctypes.data % _SECTOR :][:_DIRECT_WRITE].data, 0

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_DIRECT, 0o666)

    with open(path, "wb", buffering=0, opener=opener) as file:

        def send(rest: memoryview) -> None:
            while rest:
                rest = rest[file.write(rest) :]

        for piece in pieces:
            while count := min(len(piece), _DIRECT_WRITE - filled):
                buffer[filled : filled + count], piece = piece[:count], piece[count:]
                if (filled := (filled + count) % _DIRECT_WRITE) == 0:
                    send(buffer)
        send(buffer[: filled + -filled % _SECTOR])
        file.truncate(sum(map(len, pieces)))


def write_texts(file: h5py.File, **texts: str) -> None:
    """Write attributes of a fixed length.

    Strings of variable length lie in a heap without a checksum, where a flipped bit can send
    libhdf5 into an endless loop.
    """
    file.attrs.update({name: np.bytes_(text.encode()) for name, text in texts.items()})


def read_text(file: h5py.File, name: str) -> str:
    """Read an attribute that holds text."""
    return np.asarray(file.attrs[name], dtype=np.bytes_).item().decode()


class DamagedFileError(DatasetError):
    """A file of a dataset cannot be read, or does not match its checksums."""


def open_unlocked(path: Path) -> h5py.File:
    """Open a file to read, without a lock unless this process already has it open with one."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "file locking" not in str(error):
            raise
        return h5py.File(path, "r")


@contextlib.contextmanager
def reading(path: Path, remedy: str) -> Iterator[h5py.File]:
    """Open a file of a dataset. A failure to read it is damage, unless the system is at fault."""
    try:
        with open_unlocked(path) as file:
            if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
                raise DatasetError(
                    f"{path} has format version {version}, and this dinokit reads up to "
                    f"{FORMAT_VERSION}. Upgrade dinokit."
                )
            yield file
    except DinokitError:
        raise
    except MemoryError as error:
        raise DatasetError(f"Cannot read {path}: out of memory. Give the job more.") from error
    except Exception as error:  # h5py turns HDF5's errors into most of the built-in types.
        if fault := system_fault(path, error):
            raise DatasetError(fault) from error
        raise DamagedFileError(f"{path} is damaged: {error}. {remedy}") from error


def checked(array: h5py.Dataset) -> h5py.Dataset:
    """Return a stored array, unless its shape claims more than its file holds."""
    if array.nbytes > array.file.id.get_filesize():
        raise ValueError(f"{array.name} claims the shape {array.shape}, more than the file holds")
    return array


def read_whole(array: h5py.Dataset) -> np.ndarray:
    """Read a stored array after checking its size."""
    return np.asarray(checked(array)[()])


def arrays_in(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Return every stored array by its path, without following links."""
    names: list[str] = []
    file.visit(names.append)
    return {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
