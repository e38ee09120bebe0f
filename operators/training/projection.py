"""A dataset's samples in the coordinates of two bases."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from dinokit.data import Basis, Dataset
from dinokit.data.basis import product, slopes
from dinokit.data.store.rows import scaled_row_metric
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.training.losses import Samples

_BYTES_IN_MEMORY = 2**29


def project(
    data: Dataset,
    inputs: Basis,
    outputs: Basis,
    *,
    jacobians: bool,
    scratch: Path | None = None,
    progress: Progress = no_progress,
) -> Samples:
    """Return float32 coordinates, without weights.

    `data` has the scales that the bases were fitted with. Large Jacobians lie in a nameless
    file in the folder `scratch`, and so need not fit in memory.
    """
    z, y = (np.empty((len(data), basis.rank), np.float32) for basis in (inputs, outputs))
    reduction = _Reduction(data, inputs, outputs) if jacobians else None
    shapes = [] if reduction is None else reduction.shapes
    arrays, start = [_allocate((len(data), *shape), scratch) for shape in shapes], 0
    for batch in data.batches():
        rows, m = slice(start, start := start + len(batch)), batch.parameters[:]
        z[rows], y[rows] = inputs.encode(m), outputs.encode(batch.outputs[:])
        for array, block in zip(arrays, reduction(batch, m) if reduction else (), strict=True):
            array[rows] = block
        progress("Reducing", start, len(data))
    named = zip(("inputs", "outputs", "jacobians", "directions"), (z, y, *arrays), strict=False)
    samples = Samples(**{name: torch.from_numpy(array) for name, array in named})
    if reduction is None or reduction.directions is None:
        return samples
    shared = torch.tensor(reduction.directions, dtype=torch.float32)
    return samples._replace(directions=shared.expand(len(data), -1, -1))


class _Reduction:
    """Takes stored Jacobians to reduced ones, or to some rows of them with their directions.

    It gives only rows where the dataset keeps random ones, or has a smaller output basis.
    """

    def __init__(self, data: Dataset, inputs: Basis, outputs: Basis) -> None:
        header, space = data.header, data.description.outputs
        self._inputs, self._outputs, self._stored = inputs, outputs, header.input_basis
        self._dtype, count = data.stored_jacobians.dtype, data.stored_jacobians.shape[1]
        right = inputs.decoder if self._stored is None else self._stored.encoder.T @ inputs.decoder
        self._right, self.directions = right.astype(self._dtype), None
        """Those of all samples' rows, where the dataset has a smaller output basis."""
        frame = header.output_basis
        if header.random_rows:
            # With this factor, the rows have the norm in which the output basis is orthonormal.
            first = outputs.decoder @ np.eye(1, outputs.rank)[0]
            unit = np.sqrt(first @ (space.inner_product @ first))
            self._left = np.diag(np.sqrt(scaled_row_metric(header, space).diagonal()) / unit)
        elif frame is not None and frame.rank < outputs.rank:
            directions = frame.encoder.T @ outputs.decoder
            # The signs of the stored directions are those of rounding, and should not matter.
            largest = directions[np.arange(count), np.abs(directions).argmax(axis=1)]
            self._left = np.diag(np.where(largest < 0, -1, 1) / np.linalg.norm(directions, 2))
            self.directions = self._left @ directions
        else:
            self._left = outputs.encoder.T if frame is None else outputs.encoder.T @ frame.decoder
        self._left = self._left if isinstance(self._left, np.ndarray) else self._left.toarray()
        self.shapes = [(len(self._left), inputs.rank)]
        if header.random_rows:
            self.shapes.append((count, outputs.rank))

    def __call__(self, batch: Dataset, m: np.ndarray) -> list[np.ndarray]:
        block = batch.stored_jacobians[:]
        if self._stored is None and self._inputs.logarithmic is not None:
            block *= slopes(m, self._inputs.logarithmic)[:, None].astype(self._dtype)
        rows = self._left.astype(self._dtype) @ product(block, self._right)
        if batch.directions is None:
            return [rows]
        return [rows, self._left @ product(batch.directions[:], self._outputs.decoder)]


def _allocate(shape: tuple[int, ...], scratch: Path | None) -> np.ndarray:
    size = 4 * math.prod(shape)
    if size <= _BYTES_IN_MEMORY:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile(dir=scratch) as file:
        # Writing claims the space, so that a full disk is an error here and not a crash later.
        for _ in range(math.ceil(size / 2**24)):
            file.write(bytes(2**24))
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=shape)
