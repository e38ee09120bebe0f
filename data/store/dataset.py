"""Reading a dataset: a header and the shards beside it, seen as arrays in index order."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from dinokit.data.basis import slopes
from dinokit.data.description import SizedDescription
from dinokit.data.store.header import HEADER_NAME, Header, read_header
from dinokit.data.store.lazy import BLOCK_BYTES, LazyArray, row_slices
from dinokit.data.store.records import digest
from dinokit.data.store.shards import Shard, open_shard, shard_paths
from dinokit.data.support.errors import DatasetError

COARSE_NAME = "coarse"
FIRST_COARSE_ONLY = 2**62
"""Coarse samples from this index on have no fine twin."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The solved samples of a dataset, ordered by sample index and read on demand.

    It holds no open file, so it can go to the workers of a torch `DataLoader`, for which
    `data[row]` gives one sample.

        >>> from dinokit.data import import_dataset
        >>> data = import_dataset({"parameters": np.eye(3), "outputs": np.ones((3, 2))}, "three")
        >>> data.parameters[1], len(data.subset([0, 2]))
        (array([0., 1., 0.]), 2)
    """

    path: Path
    header: Header
    description: SizedDescription
    """The named parts of the parameters and outputs, and the prior."""
    shards: Sequence[Shard]
    indices: np.ndarray
    """The sample index of each row."""
    failures: Mapping[int, str]
    """Why each failed sample failed, by index."""
    _shard_of: np.ndarray
    _row_in_shard: np.ndarray
    _with_failures: Sequence[Shard] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        derivatives = ["directions", "jacobian_rows"] if self.header.random_rows else ["jacobians"]
        names = ["parameters", "outputs"] + derivatives * self.has_jacobians
        return {name: getattr(self, name)[row] for name in names}

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} samples in {self.path}>"

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each parameter, (dM, dimension), where it is known."""
        return self.description.parameter_coordinates

    @property
    def parameters(self) -> LazyArray:
        """(samples, dM), float64."""
        return self._stored("parameters")

    @property
    def outputs(self) -> LazyArray:
        """(samples, dQ), float64."""
        return self._stored("outputs")

    @property
    def has_jacobians(self) -> bool:
        """Whether Jacobians were stored in any form."""
        return "jacobians" in self._layout

    @property
    def stored_jacobians(self) -> LazyArray:
        """The Jacobians in the header's bases."""
        if self._layout and not self.has_jacobians:
            raise DatasetError(f"{self.path} has no Jacobians. Generate it again with them.")
        return self._stored("jacobians")

    @property
    def jacobian_rows(self) -> LazyArray:
        """(samples, rows, dM): a row per output, per output basis vector or per direction."""
        stored, basis = self.stored_jacobians, self.header.input_basis
        if basis is None:
            return stored
        encoder = basis.encoder.T.astype(stored.dtype)
        shape = (*stored.shape[:2], encoder.shape[1])

        def read(rows: np.ndarray) -> np.ndarray:
            whole = stored[rows] @ encoder
            if basis.logarithmic is not None:
                whole /= slopes(self.parameters[rows], basis.logarithmic)[:, None]
            return whole

        return LazyArray(shape, stored.dtype, read)

    @property
    def directions(self) -> LazyArray | None:
        """(samples, rows, dQ): with random rows, the V for which `jacobian_rows` are V J."""
        return self._stored("directions") if "directions" in self._layout else None

    @property
    def jacobians(self) -> LazyArray:
        """(samples, dQ, dM), in whichever bases they are stored."""
        if self.header.random_rows:
            raise DatasetError(
                f"{self.path} keeps only a few random combinations of each Jacobian's rows. Read "
                "`jacobian_rows` and `directions`, or generate it again without `random_rows`."
            )
        reduced, basis = self.jacobian_rows, self.header.output_basis
        if basis is None:
            return reduced
        decoder = basis.decoder.astype(reduced.dtype)
        shape = (len(self), len(decoder), reduced.shape[-1])
        return LazyArray(shape, reduced.dtype, lambda rows: decoder @ reduced[rows])

    @property
    def jacobian_norms(self) -> LazyArray | None:
        """The full-space norm |J C^(1/2)| of each Jacobian that is stored in a basis.

        Where the outputs have several parts, each has a column.
        """
        return self._stored("jacobian_norms") if "jacobian_norms" in self._layout else None

    @property
    def checksum(self) -> str:
        """A digest of these rows and their header, taken from the stored checksums."""
        places = list(zip(self._shard_of, self._row_in_shard, strict=True))
        sums = {
            name: np.array([self.shards[shard].checksums[name][row] for shard, row in places])
            for name in self._layout
        }
        return digest(self.header.fingerprint, sums)[:16]

    @property
    def coarse(self) -> Dataset | None:
        """The samples of `generate --coarse`, with parameters and outputs on the fine mesh.

        Those whose index a fine sample has too were solved at the same parameter.
        """
        if not ((folder := self.path / COARSE_NAME) / HEADER_NAME).is_file():
            return None
        coarse = open_dataset(folder)
        if coarse.header.settings.get("fine fingerprint") != self.header.fingerprint:
            raise DatasetError(f"{folder} belongs to another dataset. Move it out of this folder.")
        return coarse

    def on_grid(self, shape: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the parameters and the outputs as float32 images (samples, channels, *shape).

        The grid is that of the first field whose nodes form one, or has this `shape` and covers the
        domain. Its first axis is x. Each component of each part at each time is a channel, and a
        number without a place is a constant one.

            >>> from dinokit.data import import_dataset
            >>> x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
            >>> places = {"parameter_coordinates": x, "output_coordinates": x}
            >>> arrays = {"parameters": np.eye(4), "outputs": np.eye(4)} | places
            >>> import_dataset(arrays, "corners").on_grid()[0].shape
            (4, 1, 2, 2)
        """
        from dinokit.data.store.images import on_grid

        return on_grid(self, shape)

    def followed_by(self, other: Dataset) -> Dataset:
        """Return these rows and then those of a dataset that stores the same arrays."""
        return replace(
            self,
            shards=[*self.shards, *other.shards],
            indices=np.concatenate([self.indices, other.indices]),
            _shard_of=np.concatenate([self._shard_of, len(self.shards) + other._shard_of]),
            _row_in_shard=np.concatenate([self._row_in_shard, other._row_in_shard]),
        )

    def failed_parameters(self) -> Iterator[np.ndarray]:
        """Read the parameters of the failed samples, some rows at a time. Format 1 has none."""
        left = set(self.failures)
        for found in (shard.failed_parameters() for shard in self._with_failures):
            if rows := [row for index, row in found.items() if index in left]:
                yield np.array(rows)
            left -= found.keys()

    def subset(self, rows: Any) -> Dataset:
        """Return the rows that a slice, a mask or a list of positions picks, without reading."""
        return replace(
            self,
            indices=self.indices[rows],
            _shard_of=self._shard_of[rows],
            _row_in_shard=self._row_in_shard[rows],
        )

    def batches(self, size: int = BLOCK_BYTES) -> Iterator[Dataset]:
        """Cut the rows into subsets that take about `size` bytes when read with `jacobian_rows`."""
        arrays = [self.parameters, self.outputs]
        arrays += [self.jacobian_rows] if self.has_jacobians else []
        arrays += [] if self.directions is None else [self.directions]
        return map(self.subset, row_slices(len(self), sum(a.row_bytes for a in arrays), size))

    @property
    def _layout(self) -> Mapping[str, tuple[tuple[int, ...], np.dtype]]:
        return self.shards[0].layout if self.shards else {}

    def _stored(self, name: str) -> LazyArray:
        nothing = ((0, 0) if name == "jacobians" else (0,), np.dtype(float))
        shape, dtype = self._layout.get(name, nothing)
        return LazyArray((len(self), *shape), dtype, partial(self._read, name, shape, dtype))

    def _read(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, rows: np.ndarray
    ) -> np.ndarray:
        out = np.empty((len(rows), *shape), dtype)
        shard_of = self._shard_of[rows]
        order = np.argsort(shard_of, kind="stable")
        numbers, starts = np.unique(shard_of[order], return_index=True)
        for number, places in zip(numbers, np.split(order, starts)[1:], strict=True):
            self.shards[number].read(name, self._row_in_shard[rows[places]], out, places)
        return out


def open_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Open the dataset in the folder `path`. Rows are checked for damage as they are read.

    >>> from dinokit.data import import_dataset
    >>> _ = import_dataset({"parameters": np.eye(3), "outputs": np.ones((3, 2))}, "stored")
    >>> open_dataset("stored").outputs.shape
    (3, 2)
    """
    return open_shards(Path(path), read_header(Path(path)))


def open_shards(folder: Path, header: Header) -> Dataset:
    """Open the dataset whose header has been read."""
    shards = [open_shard(file, header.fingerprint) for file in shard_paths(folder.absolute())]
    return join_shards(folder, header, shards)


def join_shards(folder: Path, header: Header, shards: Sequence[Shard]) -> Dataset:
    """Order the samples of some shards by index. One that two jobs both made counts once."""
    filled = [shard for shard in shards if len(shard.indices)]
    for shard in filled:
        if shard.layout != filled[0].layout:
            raise DatasetError(
                f"{shard.path} and {filled[0].path.name} hold arrays of different shapes. "
                "Make the dataset again in a new folder."
            )
    if header.column_map is not None:
        filled = [shard.with_columns(header.column_map) for shard in filled]
    about = cast(SizedDescription, header.description)
    if filled:
        about = about.sized(*(filled[0].layout[name][0][0] for name in ("parameters", "outputs")))
        _require_fit(filled[0], header, about)
    counts = np.array([len(shard.indices) for shard in filled], dtype=np.int64)
    every = np.concatenate([counts[:0], *(shard.indices for shard in filled)])
    indices, first = np.unique(every, return_index=True)
    shard_of = np.repeat(np.arange(len(filled)), counts)[first]
    solved = set(indices.tolist())
    failures = {i: why for shard in shards for i, why in shard.failures.items() if i not in solved}
    rows = first - (np.cumsum(counts) - counts)[shard_of]
    failures = dict(sorted(failures.items()))
    troubled = [shard for shard in shards if shard.failures]
    return Dataset(folder, header, about, filled, indices, failures, shard_of, rows, troubled)


def _require_fit(shard: Shard, header: Header, about: SizedDescription) -> None:
    shapes = {name: shape for name, (shape, _) in shard.layout.items()}
    rows = header.output_basis.rank if header.output_basis else about.outputs.size
    rows = shapes.get("directions", (rows,))[0]
    columns = header.input_basis.rank if header.input_basis else about.parameters.size
    wanted = {"parameters": (about.parameters.size,), "outputs": (about.outputs.size,)}
    for name, shape in (wanted | {"jacobians": (rows, columns)}).items():
        if shapes.get(name, shape) != shape:
            raise DatasetError(
                f"The {name} in {shard.path} have the shape {shapes[name]}, and must have "
                f"{shape}. Make the dataset again in a new folder."
            )
