"""The HDF5 conventions that all files of a dataset share."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from dinokit.data.support.errors import DatasetError, DinokitError
from dinokit.data.support.files import system_fault, write_atomically

FORMAT_VERSION = 2


@contextlib.contextmanager
def creating(path: Path, *, overwrite: bool = True) -> Iterator[h5py.File]:
    """Build a file in memory and publish it whole.

    HDF5 never touches the disk, so it needs no locks and cannot be left hanging by a full disk.
    The 1.10 layout has checksums on its metadata.
    """
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110")) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        yield file
    write_atomically(path, image.getbuffer(), overwrite=overwrite)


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
