"""How the rows of a stored Jacobian stand for outputs: one each, in a basis, or at random."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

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


def direction_sampler(most: int, outputs: Space) -> Callable[[np.random.Generator], np.ndarray]:
    """Return what draws V (rows, dQ), whose rows for a part have its inner product as E[V^T V].

    Each row mixes all outputs of one part with random signs, which varies less than picking some.
    """
    counts = random_row_counts(most, outputs)
    roots = [sparse_root(part.inner_product) for part in outputs]

    def draw(rng: np.random.Generator) -> np.ndarray:
        directions = np.zeros((sum(counts), outputs.size))
        blocks = np.split(directions, np.cumsum(counts)[:-1])
        for part, root, block in zip(outputs, roots, blocks, strict=True):
            signs = (2.0 * rng.integers(2, size=(part.size, len(block))) - 1) / np.sqrt(len(block))
            block[:, part.entries] = (root @ (np.eye(part.size) if part.size <= most else signs)).T
        return directions

    return draw
