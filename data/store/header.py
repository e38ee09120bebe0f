"""`dataset.h5`: the part of a dataset that all its samples share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.store import format_1, hdf5
from dinokit.data.store.records import digest, pack, unpack
from dinokit.data.support.errors import DatasetError

HEADER_NAME = "dataset.h5"


@dataclass(frozen=True)
class Header:
    """Where a dataset comes from, its spaces, and the form in which it stores Jacobians.

    A stored Jacobian is `output_basis.encoder.T @ J @ input_basis.decoder`, less the factor of
    a basis that is None. With `random_rows`, each sample's own directions stand on the left.
    """

    settings: Mapping[str, Any]
    """The problem, the seed and every resolved setting, as JSON values."""
    description: Description = field(default_factory=Description)
    input_basis: Basis | None = None
    output_basis: Basis | None = None
    example: dict[str, np.ndarray] | None = None
    """One `parameter` with its whole `state`, for pictures."""
    random_rows: int | None = None
    """The most rows that a sample keeps for each part of the outputs."""
    needs_float64: bool = False
    """Whether the problem's units take Jacobians out of the range of float32."""
    physics: Any = None
    """The model's `fingerprint()`, if it has one."""
    column_map: Any = None
    """For coarse samples, the sparse matrix from a parameter to the coarse one. The files hold
    derivatives by that, and reading multiplies them by this."""

    @property
    def jacobian_form(self) -> str:
        """How Jacobians are stored, in a few words."""
        bases = {"input": self.input_basis, "output": self.output_basis}
        reduced = [f"{basis.rank} {side} directions" for side, basis in bases.items() if basis]
        reduced += [f"{self.random_rows} random rows"] if self.random_rows else []
        return f"in {' and '.join(reduced)}" if reduced else "whole"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the content. It finds damage, and ties each shard to its header."""
        texts, arrays = self.contents()
        return digest("".join(texts.values()), arrays)

    def contents(self) -> tuple[dict[str, str], dict[str, np.ndarray]]:
        """Return the texts and the arrays under their names in the file."""
        tree, arrays = pack({one.name: getattr(self, one.name) for one in fields(self)[1:]})
        for side in ("parameter", "output", "state"):  # For readers that have only HDF5.
            if (points := getattr(self.description, f"{side}_coordinates")) is not None:
                arrays[f"description/{side}_coordinates"] = points
        return {"settings": json.dumps(self.settings, sort_keys=True), "tree": tree}, arrays


def write_header(folder: Path, header: Header) -> None:
    """Create the folder and its header, unless another job has done so first."""
    texts, arrays = header.contents()
    with hdf5.creating(folder / HEADER_NAME, overwrite=False) as file:
        hdf5.write_texts(file, **texts, fingerprint=digest("".join(texts.values()), arrays))
        file.update(arrays)


def read_header(folder: Path, *, matrices: bool = True) -> Header:
    """Read and verify the header of the dataset in `folder`. For `matrices`, see `unpack`."""
    if not (folder / HEADER_NAME).is_file():
        cause = f"it has no {HEADER_NAME}" if folder.is_dir() else "there is no such folder"
        raise DatasetError(
            f"{folder} is not a dataset: {cause}. Give the --out folder of `dinokit generate` "
            "or `dinokit import`."
        )
    remedy = "Restore it from a copy, or make the dataset again in a new folder."
    with hdf5.reading(folder / HEADER_NAME, remedy) as file:
        arrays = {name: hdf5.read_whole(array) for name, array in hdf5.arrays_in(file).items()}
        settings, fingerprint = (hdf5.read_text(file, key) for key in ("settings", "fingerprint"))
        tree = (
            "" if (is_first := file.attrs["format_version"] == 1) else hdf5.read_text(file, "tree")
        )
        if digest(settings + tree, arrays) != fingerprint:
            raise ValueError("its checksum does not match")
        if is_first:
            header = Header(
                json.loads(settings), **format_1.header_fields(arrays, matrices=matrices)
            )
        else:
            header = Header(json.loads(settings), **unpack(tree, arrays, matrices=matrices))
    vars(header)["fingerprint"] = fingerprint
    return header
