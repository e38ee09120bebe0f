"""`shard-*.h5`: immutable files of samples, with a checksum on every row."""

import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from dinokit.data.store import hdf5
from dinokit.data.support.errors import DatasetError

Sample = Mapping[str, np.ndarray]
"""`parameters` and `outputs`, and where stored `jacobians`, `jacobian_norms` and `directions`."""

_AXES = {"parameters": [2], "outputs": [2], "jacobians": [3], "directions": [3]}
_AXES["jacobian_norms"] = [1, 2]
_FAILED = "indices", "parameters", "checksums"
_REMEDY = (
    "Run the same `dinokit generate` again to remake its samples, import them again into a new "
    "folder, or delete the file."
)


@dataclass(frozen=True)
class Shard:
    """The table of contents of one shard. It keeps no file open."""

    path: Path
    indices: np.ndarray
    failures: Mapping[int, str]
    checksums: Mapping[str, np.ndarray]
    layout: Mapping[str, tuple[tuple[int, ...], np.dtype]]
    """The shape and type of one row of each array."""
    column_map: Any = None
    """See `Header`."""

    def with_columns(self, matrix: Any) -> Shard:
        """Return the shard whose Jacobians are read times a matrix."""
        (count, columns), dtype = self.layout["jacobians"]
        if columns != matrix.shape[0]:
            raise DatasetError(f"The Jacobians in {self.path} do not fit its header. {_REMEDY}")
        layout = {**self.layout, "jacobians": ((count, int(matrix.shape[1])), dtype)}
        return replace(self, layout=layout, column_map=matrix)

    def read(self, name: str, rows: np.ndarray, out: np.ndarray, places: np.ndarray) -> None:
        """Copy `rows` of an array to `out[places]`, and check them."""
        if name != "jacobians" or self.column_map is None:
            return self._copy(name, rows, out, places)
        stored = np.empty((len(rows), out.shape[1], self.column_map.shape[0]), out.dtype)
        self._copy(name, rows, stored, np.arange(len(rows)))
        matrix = self.column_map.T.astype(out.dtype)
        for place, jacobian in zip(places, stored, strict=True):
            out[place] = (matrix @ jacobian.T).T

    def _copy(self, name: str, rows: np.ndarray, out: np.ndarray, places: np.ndarray) -> None:
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(places) != 1)) + 1
        with hdf5.reading(self.path, _REMEDY) as file:
            array = file[name]
            for start, stop in zip([0, *breaks], [*breaks, len(rows)], strict=True):
                source = np.s_[rows[start] : rows[stop - 1] + 1]
                array.read_direct(out, source, np.s_[places[start] : places[stop - 1] + 1])
            for row, place in zip(rows, places, strict=True):
                if checksum(out[place]) != self.checksums[name][row]:
                    raise ValueError(
                        f"the {name} of sample {self.indices[row]} fail their checksum"
                    )

    def failed_parameters(self) -> dict[int, np.ndarray]:
        """Read the parameters of the failed samples by index, as far as they were kept."""
        with hdf5.reading(self.path, _REMEDY) as file:
            if "failed" not in file:
                return {}
            indices, rows, sums = (hdf5.read_whole(file["failed"][name]) for name in _FAILED)
            if list(map(checksum, rows)) != sums.tolist():
                raise ValueError("the parameters of its failed samples fail their checksum")
            return dict(zip(indices.tolist(), rows, strict=True))

    def verify(self) -> None:
        """Read everything, and raise `DamagedFileError` if anything is wrong."""
        self.failed_parameters()
        rows = np.arange(len(self.indices))
        for name, (shape, dtype) in self.layout.items():
            self.read(name, rows, np.empty((len(rows), *shape), dtype), rows)


def checksum(row: np.ndarray) -> int:
    """Return the CRC-32 of one row of an array."""
    return zlib_ng.crc32(np.ascontiguousarray(row).data)  # zlib's own is six times slower.


def shard_paths(folder: Path) -> list[Path]:
    """List the finished shards of a dataset."""
    return sorted(folder.glob("shard-*.h5"))


def open_shard(path: Path, fingerprint: str) -> Shard:
    """Read the table of contents of a shard that belongs to the header with this fingerprint."""
    with hdf5.reading(path, _REMEDY) as file:
        if hdf5.read_text(file, "fingerprint") != fingerprint:
            raise DatasetError(f"{path} belongs to another dataset. Move it out of this folder.")
        indices = np.asarray(file.attrs["indices"])
        checksums = {name: hdf5.read_whole(file["checksums"][name]) for name in file["checksums"]}
        arrays = {name: hdf5.checked(file[name]) for name in checksums}
        _require_layout(indices, arrays, checksums)
        layout = {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}
        failures = {int(index): why for index, why in json.loads(file.attrs["failures"]).items()}
    return Shard(path, indices, failures, checksums, layout)


def _require_layout(
    indices: np.ndarray, arrays: Mapping[str, Any], checksums: Mapping[str, np.ndarray]
) -> None:
    if indices.ndim != 1 or indices.dtype.kind != "i" or (indices < 0).any():
        raise ValueError("its indices are not sample numbers")
    if len(indices) and (missing := {"parameters", "outputs"} - arrays.keys()):
        raise ValueError(f"it has no {min(missing)}")
    for name, array in arrays.items():
        if array.dtype.kind != "f" or array.ndim not in _AXES.get(name, ()):
            raise ValueError(f"its {name} are {array.dtype} of the shape {array.shape}")
        if len(array) != len(indices) or checksums[name].shape != indices.shape:
            raise ValueError("its arrays differ in length")


class ShardWriter:
    """Collects samples, and writes a shard whenever enough bytes or seconds have gathered.

    Leaving its `with` block, for any reason, writes what is left.
    """

    def __init__(
        self, folder: Path, fingerprint: str, *, seconds: float = 30.0, size: int = 2**25
    ) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self._seconds, self._size = seconds, size
        self._samples: dict[int, Sample] = {}
        self._failures: dict[int, str] = {}
        self._failed: dict[int, np.ndarray] = {}
        self._since = time.monotonic()

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def add(self, index: int, sample: Sample) -> None:
        """Add a solved sample, whose arrays must not change afterwards."""
        self._samples[index] = sample
        size = len(self._samples) * sum(array.nbytes for array in sample.values())
        if size >= self._size or time.monotonic() - self._since >= self._seconds:
            self.flush()

    def add_failure(self, index: int, reason: str, parameter: np.ndarray | None = None) -> None:
        """Record that a sample could not be solved. From its parameter an operator learns where."""
        self._failures[index] = reason
        if parameter is not None and np.isfinite(parameter).all():
            self._failed[index] = parameter
        if time.monotonic() - self._since >= self._seconds:
            self.flush()

    def flush(self) -> None:
        """Write the collected samples, if there are any."""
        samples, failures = dict(sorted(self._samples.items())), self._failures
        self._samples, self._failures, self._since = {}, {}, time.monotonic()
        failed, self._failed = self._failed, {}
        if not samples and not failures:
            return
        name = f"shard-{min([*samples, *failures]):09d}-{secrets.token_hex(4)}.h5"
        keys = next(iter(samples.values()), ())
        stacks = {key: [np.asarray(sample[key]) for sample in samples.values()] for key in keys}
        with hdf5.creating(self._folder / name, stacks=stacks) as file:
            hdf5.write_texts(file, fingerprint=self._fingerprint, failures=json.dumps(failures))
            file.attrs["indices"] = np.array(list(samples), dtype=np.int64)
            if failed:
                points = np.array(list(failed.values()), dtype=np.float64)
                parts = list(failed), points, list(map(checksum, points))
                file.create_group("failed").update(zip(_FAILED, parts, strict=True))
            checksums = file.create_group("checksums")
            for key, rows in stacks.items():
                checksums[key] = np.array([checksum(row) for row in rows], dtype=np.uint32)
