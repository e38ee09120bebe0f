"""Nested values as JSON text beside named arrays, which any file format can hold without code."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from dinokit.data.basis import Basis
from dinokit.data.cosine import CosinePrior
from dinokit.data.description import Description
from dinokit.data.gaussian import DensePrior, IndependentPrior, SparsePrior
from dinokit.data.joint import JointPrior
from dinokit.data.mesh import Mesh
from dinokit.data.space import Part, Space
from dinokit.data.transforms import BoundedPrior, LevelSetPrior, LogNormalPrior

PRIORS = (
    BoundedPrior,
    CosinePrior,
    DensePrior,
    IndependentPrior,
    JointPrior,
    LevelSetPrior,
    LogNormalPrior,
    SparsePrior,
)
"""The priors that files hold. Each lists in `stored` the attributes that are also its arguments. A
subclass that only builds one of them names that class as `stored_as`."""
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Basis, Description, Mesh, Part, Space, *PRIORS)
}


class NotStorableError(TypeError):
    """A value is an object that files cannot hold."""


class _Matrix(NamedTuple):
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: np.ndarray

    def tocsr(self) -> Self:
        return self


def pack(tree: Mapping[str, Any]) -> tuple[str, dict[str, np.ndarray]]:
    """Take apart containers, JSON values, arrays, tensors, sparse matrices and known records."""
    arrays: dict[str, np.ndarray] = {}
    name_of: dict[int, tuple[str, np.ndarray]] = {}  # Parts share their mesh.

    def entry(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            if name_of.setdefault(id(value), (name, value))[0] == name:
                arrays[name] = np.array(value, order="C")
            return {"array": name_of[id(value)][0]}
        if hasattr(value, "numpy"):
            arrays[name] = np.array(value.numpy(force=True), order="C")
            return {"tensor": name}
        if hasattr(value, "tocsr"):
            csr = value.tocsr()
            # Views, so that a matrix keeps all its arrays where it shares some with another.
            parts = {part: np.asarray(getattr(csr, part)).view() for part in _Matrix._fields}
            return {"matrix": [entry(array, f"{name}/{part}") for part, array in parts.items()]}
        if isinstance(value, dict):
            return {"dict": [[key, entry(item, f"{name}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            labels = (item.name if isinstance(item, Part) else n for n, item in enumerate(value))
            items = [entry(item, f"{name}/{n}") for n, item in zip(labels, value, strict=True)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, str | int | float | None):
            return value
        kind: Any = vars(type(value)).get("stored_as", type(value))
        if kind not in _KINDS.values():
            raise NotStorableError(f"A {kind.__name__} cannot be stored.")
        keys = getattr(kind, "stored", None) or [field.name for field in dataclasses.fields(kind)]
        known = {key: item for key in keys if (item := getattr(value, key)) is not None}
        fields = {key: entry(item, f"{name}/{key}") for key, item in known.items()}
        return {"record": kind.__name__, "fields": fields}

    return json.dumps({key: entry(value, key) for key, value in tree.items()}), arrays


def unpack(
    text: str,
    arrays: Mapping[str, np.ndarray],
    *,
    as_tensor: Callable[[np.ndarray], Any] = np.asarray,
    matrices: bool = True,
) -> dict[str, Any]:
    """Undo `pack`. Without `matrices`, each stays in parts, which saves loading scipy.sparse."""

    def value(entry: Any) -> Any:
        match entry:
            case {"array": name}:
                return arrays[name]
            case {"tensor": name}:
                return as_tensor(arrays[name])
            case {"matrix": parts}:
                return matrix(*map(value, parts), build=matrices)
            case {"dict": pairs}:
                return {key: value(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(value, items))
            case {"record": kind, "fields": fields}:
                return _KINDS[kind](**{key: value(item) for key, item in fields.items()})
            case list():
                return list(map(value, entry))
        return entry

    return {key: value(entry) for key, entry in json.loads(text).items()}


def matrix(*parts: np.ndarray, build: bool) -> Any:
    """Return the sparse matrix with these CSR arrays and shape, checked. See `unpack`."""
    stored = _Matrix(*parts)
    if not build:
        return stored
    whole = scipy.sparse.csr_array(stored[:3], tuple(stored.shape))
    whole.check_format(full_check=True)
    return whole


def as_stored(description: Description) -> Description:
    """Return the copy that a file would give back, without a prior that files cannot hold."""
    try:
        return unpack(*pack({"description": description}))["description"]
    except NotStorableError:
        return unpack(*pack({"description": description.replace(prior=None)}))["description"]


def digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Return the SHA-256 of a text and some named arrays."""
    total = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name}{array.dtype.str}{array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()
