"""The HDF5 conventions that all files of a dataset share."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from dinokit.data.errors import DatasetError, DinokitError
from dinokit.data.files import write_atomically

FORMAT_VERSION = 1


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


class DamagedFileError(DatasetError):
    """A file of a dataset cannot be read, or does not match its checksums."""


@contextlib.contextmanager
def reading(path: Path, remedy: str) -> Iterator[h5py.File]:
    """Open a file without locking it, and report any failure to read it as damage."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
                raise DatasetError(
                    f"{path} has format version {version}, and this dinokit reads up to "
                    f"{FORMAT_VERSION}. Upgrade dinokit."
                )
            yield file
    except DinokitError:
        raise
    except PermissionError as error:
        raise DatasetError(f"Cannot read {path}: permission denied.") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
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
