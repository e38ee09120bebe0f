"""The arrays of an `.npz` file, of any size. `numpy.load` would read each one whole."""

import math
import struct
import zipfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

_LARGEST_UNPACKED = 2**28
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def npz_entries(path: Path, stack: ExitStack) -> dict[str, Any]:
    """Return each array unread, or else why it cannot be read."""
    archive = stack.enter_context(zipfile.ZipFile(path))
    entries: dict[str, Any] = {}
    for entry in archive.infolist():
        if (name := entry.filename.removesuffix(".npy")) != entry.filename:
            stream = stack.enter_context(archive.open(entry))
            if (version := np.lib.format.read_magic(stream)) in _HEADER_READERS:
                entries[name] = _Member(path, entry, stream, *_HEADER_READERS[version](stream))
            else:
                entries[name] = f"has the unknown NPY version {version}. Save plain numbers"
    return entries


class _Member:
    """Mapped if `numpy.savez` wrote it. If compressed and large, unpacked as its rows are read."""

    def __init__(
        self,
        path: Path,
        entry: zipfile.ZipInfo,
        stream: IO[bytes],
        shape: tuple[int, ...],
        fortran: bool,
        dtype: np.dtype,
    ) -> None:
        self.shape, self.dtype, self._fortran = shape, dtype, fortran
        self._path, self._entry, self._stream, self._start = path, entry, stream, stream.tell()
        self._bytes = dtype.itemsize * math.prod(shape)
        if not dtype.hasobject:
            self._require_size(entry.file_size)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self._whole is not None:
            return self._whole[rows]
        if isinstance(rows, tuple):
            raise ValueError("a large compressed array must have its samples along its first axis")
        first, stop, _ = rows.indices(self.shape[0])
        row_bytes = self._bytes // self.shape[0]
        self._stream.seek(self._start + first * row_bytes)
        content = self._stream.read((stop - first) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    @cached_property
    def _whole(self) -> np.ndarray | None:
        stored = self._entry.compress_type == zipfile.ZIP_STORED and self._bytes > 0
        in_memory = not stored and (self._fortran or self._bytes <= _LARGEST_UNPACKED)
        whole = None
        if in_memory:
            self._stream.seek(0)
            whole = np.lib.format.read_array(self._stream, allow_pickle=False)
        size = self._stream.tell()
        while piece := self._stream.read(2**22):  # Reading to the end checks the archive's CRC.
            size += len(piece)
        self._require_size(size)
        return self._map() if stored else whole

    def _map(self) -> np.ndarray:
        with self._path.open("rb") as file:
            file.seek(self._entry.header_offset + 26)  # The lengths of the name and the extras.
            start = self._entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        order: Any = "F" if self._fortran else "C"
        return np.memmap(self._path, self.dtype, "r", start + self._start, self.shape, order)

    def _require_size(self, size: int) -> None:
        if min(self.shape, default=0) < 0 or self._start + self._bytes > size:
            raise ValueError(
                f"{self._entry.filename} claims the shape {self.shape}, more than it holds"
            )
