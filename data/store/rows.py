"""How the rows of a stored Jacobian stand for outputs: one each, in a basis, or at random."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpy.typing import DTypeLike

from dinokit.data.gaussian import sparse_root
from dinokit.data.space import Part, Space
from dinokit.data.store.header import Header


def row_metric(header: Header, outputs: Space, part: Part) -> Any:
    """Return the matrix F for which rows^T F rows is J^T J in the norm of one part of the outputs.

    With random rows that holds on average.
    """
    if header.random_rows:
        owners = np.repeat(outputs.names, random_row_counts(header.random_rows, outputs))
        return scipy.sparse.diags_array((owners == part.name).astype(np.float64), format="csr")
    if header.output_basis is None:
        return outputs.inner_product_of(part)
    vectors = header.output_basis.decoder[part.entries]
    return vectors.T @ (part.inner_product @ vectors)


def scaled_row_metric(header: Header, outputs: Space) -> Any:
    """Return the same for the norm of the whole space, in which the parts are scaled."""
    return sum(row_metric(header, outputs, part) / (part.scale or 1.0) ** 2 for part in outputs)


def random_row_counts(most: int, outputs: Space) -> list[int]:
    """Return how many random rows each part has."""
    return [min(most, part.size) for part in outputs]


def direction_sampler(
    most: int, outputs: Space, dtype: DTypeLike
) -> Callable[[np.random.Generator], np.ndarray]:
    """Return what draws V (rows, dQ), whose rows for a part have its inner product as E[V^T V].

    Each row mixes all outputs of one part with random signs, which varies less than picking some.
    """
    counts = random_row_counts(most, outputs)
    roots = [
        sparse_root(part.inner_product / (count if count < part.size else 1)).astype(dtype)
        for part, count in zip(outputs, counts, strict=True)
    ]

    def mixes(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
        if count == size:
            return np.eye(size, dtype=dtype)
        octets = np.frombuffer(rng.bytes(size * count // 8 + 1), dtype=np.uint8)
        signs = 2 * np.unpackbits(octets, count=size * count).view(np.int8) - 1
        return signs.reshape(size, count).astype(dtype)

    def draw(rng: np.random.Generator) -> np.ndarray:
        columns = np.zeros((outputs.size, sum(counts)), dtype)
        blocks = np.split(columns, np.cumsum(counts)[:-1], axis=1)
        for part, root, block in zip(outputs, roots, blocks, strict=True):
            block[part.entries] = root @ mixes(rng, part.size, block.shape[1])
        return columns.T

    return draw
