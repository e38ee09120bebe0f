"""`dataset.h5`: the part of a dataset that all its samples share."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import sparse

from dinokit.data import hdf5
from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.errors import DatasetError

HEADER_NAME = "dataset.h5"
_CSR_PARTS = ("data", "indices", "indptr", "shape")


@dataclass(frozen=True)
class Example:
    """One parameter with its whole state, for pictures."""

    parameter: np.ndarray
    state: np.ndarray


@dataclass(frozen=True)
class Header:
    """Where a dataset comes from, its spaces, and the bases in which it stores Jacobians.

    A stored Jacobian is `output_basis.encoder.T @ J @ input_basis.decoder`, less the factor of
    a basis that is None.
    """

    settings: Mapping[str, Any]
    """The problem, the seed and every resolved setting, as JSON values."""
    description: Description = field(default_factory=Description)
    input_basis: Basis | None = None
    output_basis: Basis | None = None
    example: Example | None = None

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the content. It finds damage, and ties each shard to its header."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        for name, array in sorted(self._arrays().items()):
            digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for group in _GROUPS:
            if (part := getattr(self, group)) is None:
                continue
            for member in dataclasses.fields(part):
                name, value = f"{group}/{member.name}", getattr(part, member.name)
                if sparse.issparse(value):
                    csr = sparse.csr_array(value)
                    arrays[f"{name}/data"] = csr.data
                    for key in _CSR_PARTS[1:]:
                        arrays[f"{name}/{key}"] = np.asarray(getattr(csr, key), dtype=np.int64)
                elif value is not None:
                    arrays[name] = np.asarray(value)
        return arrays


_GROUPS = {
    "description": Description,
    "input_basis": Basis,
    "output_basis": Basis,
    "example": Example,
}


def write_header(folder: Path, header: Header) -> None:
    """Create the folder and its header, unless another job has done so first."""
    folder.mkdir(parents=True, exist_ok=True)
    with hdf5.creating(folder / HEADER_NAME, overwrite=False) as file:
        file.attrs["settings"] = json.dumps(header.settings, sort_keys=True)
        file.attrs["fingerprint"] = header.fingerprint
        for name, array in header._arrays().items():
            file[name] = array


def read_header(folder: Path) -> Header:
    """Read and verify the header of the dataset in `folder`."""
    if not (folder / HEADER_NAME).is_file():
        cause = f"it has no {HEADER_NAME}" if folder.is_dir() else "there is no such folder"
        raise DatasetError(
            f"{folder} is not a dataset: {cause}. Give the --out folder of `dinokit generate` "
            "or `dinokit import`."
        )
    remedy = "Restore it from a copy, or make the dataset again in a new folder."
    with hdf5.reading(folder / HEADER_NAME, remedy) as file:
        parts = {
            group: kind(**{name: _read_member(item) for name, item in file[group].items()})
            for group, kind in _GROUPS.items()
            if group in file
        }
        header = Header(json.loads(file.attrs["settings"]), **parts)
        if header.fingerprint != file.attrs["fingerprint"]:
            raise ValueError("its checksum does not match")
    return header


def _read_member(item: h5py.Group | h5py.Dataset) -> Any:
    if isinstance(item, h5py.Dataset):
        return hdf5.read_whole(item)
    data, indices, indptr, shape = (hdf5.read_whole(item[key]) for key in _CSR_PARTS)
    return sparse.csr_array((data, indices, indptr), shape=tuple(shape))
