"""The arrays of a MATLAB file, with the shapes that MATLAB shows."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy

_NUMERIC = ("double", "single", "logical", "int", "uint")
_NOT_NUMBERS = "is of MATLAB's class {}. Save it as a full array of real numbers"


class Reversed:
    """An array of version 7.3, which HDF5 holds with its axes in reverse."""

    def __init__(self, stored: h5py.Dataset) -> None:
        self.stored, self.dtype, self.shape = stored, stored.dtype, stored.shape[::-1]
        self.chunks = stored.chunks and stored.chunks[::-1]

    def __getitem__(self, key: Any) -> np.ndarray:
        own = key if isinstance(key, tuple) else (key,)
        return self.stored[(*[slice(None)] * (len(self.shape) - len(own)), *own[::-1])].T


def as_matlab_shows(entries: dict[str, Any], path: Path) -> dict[str, Any]:
    """Turn round the arrays that MATLAB wrote among those of an HDF5 file."""
    with path.open("rb") as file:
        is_matlab = file.read(6) == b"MATLAB"
    shown = {}
    for name, entry in entries.items():
        if isinstance(entry, h5py.Dataset) and (is_matlab or "MATLAB_class" in entry.attrs):
            if name.startswith("#") or "MATLAB_empty" in entry.attrs:
                continue
            if "MATLAB_sparse" in entry.parent.attrs:
                name, kind = name.rpartition("/")[0], "sparse"
            else:
                kind = np.bytes_(entry.attrs.get("MATLAB_class", "double")).decode()
            entry = Reversed(entry) if kind.startswith(_NUMERIC) else _NOT_NUMBERS.format(kind)
        shown[name] = entry
    return shown


def mat_entries(path: Path) -> dict[str, Any]:
    """Return the variables of a file before version 7.3, and the fields of its structures."""
    entries: dict[str, Any] = {}
    for name, shape, kind in scipy.io.whosmat(path):
        if kind == "struct":
            entries |= _fields(name, _load(path, name))
        elif kind.startswith(_NUMERIC):
            entries[name] = _Variable(path, name, shape)
        else:
            entries[name] = _NOT_NUMBERS.format(kind)
    return entries


class _Variable:
    """Loaded whole, which is all that the format allows, when it is first read."""

    dtype = np.dtype(np.float64)

    def __init__(self, path: Path, name: str, shape: tuple[int, ...]) -> None:
        self._path, self._name, self.shape = path, name, shape

    @cached_property
    def _whole(self) -> np.ndarray:
        if np.iscomplexobj(whole := _load(self._path, self._name)):
            raise ValueError(f"{self._name} is complex. Save its two parts as arrays of their own")
        return whole

    def __getitem__(self, key: Any) -> np.ndarray:
        return self._whole[key]


def _load(path: Path, name: str) -> Any:
    return scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, np.ndarray):
        yield name, _NOT_NUMBERS.format("sparse")
    elif value.dtype.names and value.size == 1:
        for key in value.dtype.names:
            yield from _fields(f"{name}/{key}", value.flat[0][key])
    else:
        yield name, value
