"""KLE, POD and active-subspace bases, fitted in a few passes over a dataset's shards.

Memory is that of a batch and a few blocks of `rank` vectors, whatever the number of samples.
Pass the training samples only: `data.subset(rows)`. A basis comes back with fewer than `rank`
directions where the data has no more.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import scipy

from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.store.dataset import Dataset
from dinokit.data.support.errors import InputError

Operator = Callable[[np.ndarray], np.ndarray]
_LARGEST_GRAM = 2048
_Array = Literal["parameters", "outputs"]


def active_subspace(data: Dataset, rank: int, *, seed: int = 0, passes: int = 3) -> Basis:
    """Return the input directions on which the outputs depend most.

    They solve E[J^T J] v = eigenvalue C^-1 v, with J measured in the outputs' norm. Under the
    prior, their coordinates are independent standard normals.
    """
    description = data.description
    stored, basis = data.stored_jacobians, data.header.input_basis
    (count, rows, columns), size = stored.shape, data.parameters.shape[1]
    rank = min(rank, count * rows, columns)

    has_mass = data.header.output_basis is None and description.output_mass is not None

    def by_samples(block: np.ndarray) -> np.ndarray:
        block, total = block.astype(stored.dtype), np.zeros(block.shape)
        for batch in stored.blocks():
            jacobians = batch.reshape(-1, columns)
            images = (jacobians @ block).reshape(len(batch), rows, -1)
            if has_mass:
                images = np.stack([description.apply_output_mass(image) for image in images])
            total += jacobians.T @ images.reshape(len(jacobians), -1).astype(block.dtype)
        return total

    _require_samples(data, 1)
    apply_sum: Operator = by_samples
    # Forming the sum takes one pass, and for few columns also fewer operations than applying it.
    if not has_mass and columns <= min(4 * passes * rank, _LARGEST_GRAM):
        gram = np.zeros((columns, columns))
        for batch in stored.blocks():
            gram += (jacobians := batch.reshape(-1, columns)).T @ jacobians
        apply_sum = gram.dot

    def apply_gram(block: np.ndarray) -> np.ndarray:
        """Work in the stored coordinates, in which the cost of a sample is free of the mesh."""
        total = apply_sum(block if basis is None else basis.encoder.T @ block)
        return (total if basis is None else basis.encoder @ total) / count

    values, encoder, decoder = _dominant(
        apply_gram, description.apply_covariance, size, rank, seed, passes
    )
    mean = _mean(data, "parameters") if description.prior_mean is None else description.prior_mean
    return Basis(encoder, decoder, mean, values)


def kle(data: Dataset | Description, rank: int, *, seed: int = 0, passes: int = 4) -> Basis:
    """Return the directions in which the parameter varies most, in the L2 norm.

    With a prior they come from its covariance, and their coordinates are independent standard
    normals. Without one they are the principal components of the stored parameters.
    """
    description = data if isinstance(data, Description) else data.description
    mass, mean = description.parameter_mass, description.prior_mean
    if mean is None:
        if isinstance(data, Description):
            raise InputError("A KLE needs a Gaussian prior or samples, and here are neither.")
        return _principal_components(data, "parameters", _identity, rank, seed, passes)
    apply_mass = _identity if mass is None else mass.dot
    values, encoder, decoder = _dominant(
        apply_mass, description.apply_covariance, len(mean), rank, seed, passes
    )
    return Basis(encoder, decoder, mean, values)


def pod(data: Dataset, rank: int, *, seed: int = 0, passes: int = 4) -> Basis:
    """Return the directions in which the outputs vary most, orthonormal in the outputs' norm."""
    apply_mass = data.description.apply_output_mass
    return _principal_components(data, "outputs", apply_mass, rank, seed, passes)


def _principal_components(
    data: Dataset, name: _Array, apply_mass: Operator, rank: int, seed: int, passes: int
) -> Basis:
    _require_samples(data, 2)
    mean = _mean(data, name)

    def apply_covariance(block: np.ndarray) -> np.ndarray:
        centred = (rows - mean for rows in getattr(data, name).blocks())
        return np.asarray(sum(rows.T @ (rows @ block) for rows in centred)) / (len(data) - 1)

    rank = min(rank, len(data) - 1)
    values, decoder, encoder = _dominant(
        apply_covariance, apply_mass, len(mean), rank, seed, passes
    )
    return Basis(encoder, decoder, mean, values)


def _dominant(
    apply: Operator, apply_weight: Operator, size: int, rank: int, seed: int, passes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the largest eigenvalues of H W, its eigenvectors X with X^T W X = I, and W X.

    This is randomized subspace iteration, which applies H once per pass and never inverts W.
    """
    if rank < 1 or passes < 2:
        raise InputError(f"A basis needs rank >= 1 and passes >= 2, not {rank} and {passes}.")
    width = min(size, rank + max(10, rank // 4))
    image = apply(apply_weight(np.random.default_rng(seed).standard_normal((size, width))))
    for _ in range(passes - 1):
        vectors = scipy.linalg.qr(image, mode="economic", overwrite_a=True, check_finite=False)[0]
        weighted = apply_weight(vectors)
        # The second round removes what the first leaves of W's condition number times rounding.
        for _ in range(2):
            root = scipy.linalg.cholesky(vectors.T @ weighted)
            inverse = scipy.linalg.solve_triangular(root, np.eye(width))
            vectors, weighted = vectors @ inverse, weighted @ inverse
        image = apply(weighted)
    values, rotation = scipy.linalg.eigh(weighted.T @ image)
    values, rotation = values[::-1][:rank].clip(min=0.0), rotation[:, ::-1][:, :rank]
    return values, vectors @ rotation, weighted @ rotation


def _mean(data: Dataset, name: _Array) -> np.ndarray:
    return np.asarray(sum(rows.sum(0) for rows in getattr(data, name).blocks())) / len(data)


def _identity(block: np.ndarray) -> np.ndarray:
    return block


def _require_samples(data: Dataset, least: int) -> None:
    if len(data) < least:
        raise InputError(f"This basis needs at least {least} solved samples, not {len(data)}.")
