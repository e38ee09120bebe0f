"""`dataset.h5`: the part of a dataset that all its samples share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.store import hdf5
from dinokit.data.store.flattening import digest, flatten, unflatten
from dinokit.data.support.errors import DatasetError

HEADER_NAME = "dataset.h5"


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
        return digest(json.dumps(self.settings, sort_keys=True), self.arrays())

    def arrays(self) -> dict[str, np.ndarray]:
        """Return every array under its name in the file."""
        parts = (flatten(group, part) for group in _GROUPS if (part := getattr(self, group)))
        return {name: array for part in parts for name, array in part.items()}


_GROUPS: dict[str, type] = {
    "description": Description,
    "input_basis": Basis,
    "output_basis": Basis,
    "example": Example,
}


def write_header(folder: Path, header: Header) -> None:
    """Create the folder and its header, unless another job has done so first."""
    with hdf5.creating(folder / HEADER_NAME, overwrite=False) as file:
        file.attrs["settings"] = json.dumps(header.settings, sort_keys=True)
        file.attrs["fingerprint"] = header.fingerprint
        for name, array in header.arrays().items():
            file[name] = array


def read_header(folder: Path, *, matrices: bool = True) -> Header:
    """Read and verify the header of the dataset in `folder`. For `matrices`, see `unflatten`."""
    if not (folder / HEADER_NAME).is_file():
        cause = f"it has no {HEADER_NAME}" if folder.is_dir() else "there is no such folder"
        raise DatasetError(
            f"{folder} is not a dataset: {cause}. Give the --out folder of `dinokit generate` "
            "or `dinokit import`."
        )
    remedy = "Restore it from a copy, or make the dataset again in a new folder."
    with hdf5.reading(folder / HEADER_NAME, remedy) as file:
        arrays = {name: hdf5.read_whole(array) for name, array in hdf5.arrays_in(file).items()}
        parts: dict[str, Any] = {
            group: unflatten(group, kind, arrays, matrices=matrices)
            for group, kind in _GROUPS.items()
            if group in file
        }
        header = Header(json.loads(file.attrs["settings"]), **parts)
        if header.fingerprint != file.attrs["fingerprint"]:
            raise ValueError("its checksum does not match")
    return header
