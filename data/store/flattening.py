"""Dataclasses of dense and sparse arrays as flat mappings, which any file format can hold."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import scipy


class _StoredMatrix(NamedTuple):
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: np.ndarray

    def tocsr(self) -> Self:
        return self


def flatten(prefix: str, record: Any) -> dict[str, np.ndarray]:
    """Name each array `prefix/field`, and each part of a CSR matrix `prefix/field/part`."""
    arrays = {}
    for member in dataclasses.fields(record):
        name, value = f"{prefix}/{member.name}", getattr(record, member.name)
        if hasattr(value, "tocsr"):
            csr = value.tocsr()
            arrays[f"{name}/data"] = csr.data
            for part in _StoredMatrix._fields[1:]:
                arrays[f"{name}/{part}"] = np.asarray(getattr(csr, part), dtype=np.int64)
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def unflatten[T](
    prefix: str, kind: type[T], arrays: Mapping[str, np.ndarray], *, matrices: bool = True
) -> T:
    """Undo `flatten`. Without `matrices`, each stays in parts, which saves loading scipy.sparse."""
    values: dict[str, Any] = {}
    for member in dataclasses.fields(kind):  # type: ignore[arg-type]
        if (name := f"{prefix}/{member.name}") in arrays:
            values[member.name] = arrays[name]
        elif f"{name}/data" in arrays:
            stored = _StoredMatrix(*(arrays[f"{name}/{part}"] for part in _StoredMatrix._fields))
            values[member.name] = stored
            if matrices:
                values[member.name] = scipy.sparse.csr_array(stored[:3], tuple(stored.shape))
                values[member.name].check_format(full_check=True)
    return kind(**values)


def digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Return the SHA-256 of a text and some named arrays."""
    total = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name}{array.dtype.str}{array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()
