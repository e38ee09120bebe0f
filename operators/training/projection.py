"""A dataset's samples in the coordinates of two bases."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from dinokit.data import Basis, Dataset
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.training.losses import Samples

_BYTES_IN_MEMORY = 2**29


def stored_frame(data: Dataset, vectors: np.ndarray, *, dual: bool) -> np.ndarray:
    """Return output vectors (dQ, k), or functionals if `dual`, in the rows of stored Jacobians."""
    frame = data.header.output_basis
    return vectors if frame is None else (frame.decoder if dual else frame.encoder).T @ vectors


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

    Large Jacobians lie in a nameless file in the folder `scratch`, and so need not fit in memory.
    """
    z, y = (np.empty((len(data), basis.rank), np.float32) for basis in (inputs, outputs))
    reduced = _allocate((len(data), outputs.rank, inputs.rank), scratch) if jacobians else None
    left = stored_frame(data, outputs.encoder, dual=True).T.astype(np.float32)
    stored = data.header.input_basis
    right = inputs.decoder if stored is None else stored.encoder.T @ inputs.decoder
    right, start = right.astype(np.float32), 0
    for batch in data.batches():
        rows = slice(start, start := start + len(batch))
        z[rows], y[rows] = inputs.encode(batch.parameters[:]), outputs.encode(batch.outputs[:])
        if reduced is not None:
            block = batch.stored_jacobians[:].astype(np.float32, copy=False)
            narrow = block.reshape(-1, len(right)) @ right
            reduced[rows] = left @ narrow.reshape(*block.shape[:2], -1)
        progress("Reducing", start, len(data))
    return Samples._make(
        None if array is None else torch.from_numpy(array) for array in (z, y, reduced, None, None)
    )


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
