"""Opening users' array files without loading them whole and without unpickling anything."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dinokit.data.readers.hdf5_inputs import Stacked, hdf5_entries, require_written, with_stacks
from dinokit.data.readers.matlab import Reversed, as_matlab_shows, mat_entries
from dinokit.data.readers.npz import npz_entries
from dinokit.data.readers.tables import Table
from dinokit.data.store.hdf5 import open_unlocked
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError
from dinokit.data.support.files import reading

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".mat")
_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".joblib")
_USUAL_READ, _LARGEST_READ = 2**22, 2**29  # In bytes.


class Arrays:
    """The arrays of one file by name, which is empty where the format has no names.

    An entry is anything with `shape`, `dtype` and slices, or the reason why it cannot be read.
    """

    def __init__(self, path: Path, entries: Mapping[str, Any]) -> None:
        self.path = path
        self._entries = {name: entry for name, entry in entries.items() if not _is_none(entry)}
        self.shapes = {
            name: tuple(entry.shape)
            for name, entry in self._entries.items()
            if not isinstance(entry, str) and entry.dtype.kind in "fiu"
        }
        """The shape of each numeric array."""

    def lone_name(self) -> list[str]:
        """Return the name of the only array that is not coordinates, or nothing."""
        names = [name for name in self.shapes if not name.endswith("coordinates")]
        entries = (self._entries[name] for name in names)
        # Links give one HDF5 array several names.
        distinct = {entry if isinstance(entry, h5py.Dataset) else id(entry) for entry in entries}
        return names[:1] if len(distinct) == 1 else []

    def find(self, *names: str) -> LazyArray | None:
        """Return the first of these arrays, in any letter case, as float64 rows.

        If the file has one of the names only for something that is not numbers, that is an error.
        """
        return None if (key := self._key(names)) is None else self._open(key)

    def pick(self, *names: str, remedy: str = "", axis: int = 0) -> LazyArray:
        """Return what `find` does, which must exist, with its rows along `axis`."""
        return self._open(self.name_of(*names, remedy=remedy), axis)

    def name_of(self, *names: str, remedy: str = "") -> str:
        """Return how the file spells the first of these names that it has."""
        if (key := self._key(names)) is None:
            listed = ", ".join(list(self.shapes)[:20]) + ", ..." * (len(self.shapes) > 20)
            raise InputError(
                f"{self.path} has no numeric array named {names[0]!r}. "
                f"It has: {listed or 'none'}. {remedy}".rstrip()
            )
        if key not in self.shapes:
            self._open(key)
        return key

    def _key(self, names: Sequence[str]) -> str | None:
        for known in (self.shapes, self._entries):
            folded = {key.lower(): key for key in known} | {key: key for key in known}
            for name in names:
                if (key := folded.get(name, folded.get(name.lower()))) is not None:
                    return key
        return None

    def _open(self, name: str, axis: int = 0) -> LazyArray:
        entry = self._entries[name]
        if not isinstance(entry, str) and entry.dtype.kind not in "fiub":
            entry = f"has the type {entry.dtype}. Save it as an array of real numbers"
        if isinstance(entry, str):
            raise InputError(
                f"{self.path} has no numeric array named {name!r}: that entry {entry}."
            )
        with reading(self.path):
            label = f"{name} in {self.path}"
            if isinstance(entry, Reversed):
                require_written(entry.stored, label, axis=len(entry.shape) - 1 - axis)
            for stored in entry.members if isinstance(entry, Stacked) else [entry]:
                if isinstance(stored, h5py.Dataset):
                    require_written(stored, label)
        return _by_blocks(entry, self.path, axis)


def is_table(path: Path) -> bool:
    """Whether a file is meant as text, and not as named arrays."""
    if not path.is_file() or path.suffix.lower() in (".npy", ".npz", *_HDF5_SUFFIXES, *_PICKLES):
        return False
    with reading(path):
        return not h5py.is_hdf5(path)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    """Open a `.npy`, `.npz`, HDF5, MATLAB or text file. No array is read until it is asked for."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    with contextlib.ExitStack() as stack:
        with reading(path):
            arrays = Arrays(path, _entries(path, stack))
        yield arrays


def given_arrays(arrays: Mapping[str, Any]) -> Arrays:
    """Take a caller's arrays, tensors or nested lists like those of a file called "arrays"."""

    def as_entry(value: Any) -> Any:
        if isinstance(getattr(value, "dtype", None), np.dtype):
            return value
        try:
            return np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            return f"cannot become a numpy array ({error})"

    with reading(path := Path("arrays")):
        return Arrays(path, {name: as_entry(value) for name, value in arrays.items()})


def _entries(path: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    if is_table(path):
        return {"": Table.read(path).numbers()}
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {"": np.lib.format.open_memmap(path, "r")}
    if suffix == ".npz":
        return npz_entries(path, stack)
    if suffix == ".mat" and not h5py.is_hdf5(path):
        return mat_entries(path)
    if suffix in _PICKLES:
        raise InputError(
            f"{path} is a pickle, as torch.save writes, and opening one can run any code. If you "
            "trust it, load it yourself and save its arrays, as in numpy.savez('samples.npz', "
            f"**torch.load({path.name!r}, weights_only=True))."
        )
    entries = hdf5_entries(stack.enter_context(open_unlocked(path)))
    return with_stacks(as_matlab_shows(entries, path))


def _is_none(entry: Any) -> bool:
    """Whether this is a lone object, which is how numpy saves None."""
    return not isinstance(entry, str) and entry.dtype.hasobject and entry.shape == ()


def _by_blocks(entry: Any, path: Path, axis: int) -> LazyArray:
    """Read many rows at once and keep the last block, so that no chunk is unpacked for each row."""
    whole = tuple(entry.shape) or (1,)
    shape = (whole[axis], *whole[:axis], *whole[axis + 1 :])
    row_bytes = max(1, 8 * math.prod(shape[1:]))
    chunk = entry.chunks[axis] if isinstance(entry, h5py.Dataset | Reversed) and entry.chunks else 1
    # Across the order in which it is stored, each read passes over all of an array.
    usual = _USUAL_READ * (32 if bool(axis) != isinstance(entry, Reversed) else 1)
    step = chunk * max(1, usual // (chunk * row_bytes))
    step = max(1, min(step, _LARGEST_READ // row_bytes))

    @functools.lru_cache(maxsize=1)
    def block(number: int) -> np.ndarray:
        rows = slice(number * step, (number + 1) * step)
        key = (*[slice(None)] * axis, rows) if axis else rows
        values = entry[key] if entry.shape else [entry[()]]
        return np.moveaxis(np.ma.filled(np.asanyarray(values, np.float64), np.nan), axis, 0)

    def read(rows: np.ndarray) -> np.ndarray:
        with reading(path):
            out, (numbers, places) = np.empty((len(rows), *shape[1:])), np.divmod(rows, step)
            for number in np.unique(numbers).tolist():
                out[numbers == number] = block(number)[places[numbers == number]]
        return out

    return LazyArray(shape, np.dtype(np.float64), read)
