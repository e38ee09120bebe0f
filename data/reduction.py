"""Reduced bases, fitted in a few passes over a dataset's shards.

Memory is that of a batch and a few blocks of `rank` vectors, whatever the number of samples.
Pass the training samples only: `data.subset(rows)`. A basis comes back with fewer than `rank`
directions where the data has no more. No basis depends on the units of a part.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from dinokit.data.basis import Basis, slopes
from dinokit.data.description import Description
from dinokit.data.prior import GaussianPrior
from dinokit.data.scales import with_prior_scales, with_scales
from dinokit.data.store.dataset import Dataset
from dinokit.data.store.lazy import LazyArray
from dinokit.data.store.rows import scaled_row_metric
from dinokit.data.support.errors import InputError

Product = Callable[[np.ndarray], np.ndarray]
_LARGEST_GRAM = 2048
_SNAPSHOTS_PER_DIRECTION, _SNAPSHOT_NUMBERS = 4, 2**24


def active_subspace(data: Dataset, rank: int, *, seed: int = 0, passes: int = 3) -> Basis:
    """Return the `rank` input directions on which the outputs depend most.

    They solve E[J^T J] v = eigenvalue C^-1 v, with J measured in the outputs' norm and C the
    prior's covariance. Under a Gaussian or log-normal prior, their coordinates are independent
    standard normals. `seed` starts the randomized solver, which makes `passes` over the data.

        >>> from dinokit.data import import_dataset
        >>> m = np.random.default_rng(0).standard_normal((20, 3))
        >>> arrays = {"parameters": m, "outputs": m[:, 1:2], "jacobians": [[[0, 1, 0]]] * 20}
        >>> abs(active_subspace(import_dataset(arrays, "second"), 1).decoder.T).round(6)
        array([[0., 1., 0.]])
    """
    _require_samples(data, 1)
    data = with_scales(data)
    about, basis = data.description, data.header.input_basis
    count, rows, columns = data.stored_jacobians.shape
    rank = min(rank, count * rows, columns)
    balanced = _BalancedJacobians(data)

    def by_samples(block: np.ndarray) -> np.ndarray:
        total = np.zeros(block.shape)
        for batch in balanced:
            jacobians = batch.reshape(-1, columns)
            images = (jacobians @ block.astype(batch.dtype)).reshape(len(batch), rows, -1)
            total += jacobians.T @ balanced.weigh(images).reshape(len(jacobians), -1)
        return total

    apply_sum: Product = by_samples
    # Forming the sum takes one pass, and for few columns also fewer operations than applying it.
    if columns <= min(4 * passes * rank, _LARGEST_GRAM):
        gram = np.zeros((columns, columns))
        for batch in balanced:
            gram += batch.reshape(-1, columns).T @ balanced.weigh(batch).reshape(-1, columns)
        apply_sum = gram.dot

    def apply_gram(block: np.ndarray) -> np.ndarray:
        """Work in the stored coordinates, in which the cost of a sample is free of the mesh."""
        factors = balanced.column_factors[:, None]
        total = apply_sum((block if basis is None else basis.encoder.T @ block) / factors) / factors
        return (total if basis is None else basis.encoder @ total) * balanced.unit**2 / count

    values, encoder, decoder = _in_white_noise(apply_gram, about.spread, rank, seed, passes)
    mean = data.parameters.mean_row() if about.prior is None else about.spread.mean
    return Basis(encoder, decoder, mean, values, about.logarithmic)


def kle(data: Dataset | Description, rank: int, *, seed: int = 0, passes: int = 4) -> Basis:
    """Return the `rank` directions in which the parameter varies most, in the L2 norm.

    This is its Karhunen-Loeve expansion (KLE). With a prior the directions come from its
    covariance, and their coordinates are as those of `active_subspace`. Without one they are the
    principal components of the stored parameters. `seed` and `passes` are as there too.

        >>> from dinokit.data import IndependentPrior
        >>> kle(Description(prior=IndependentPrior(std=[1, 3, 2])), 2).eigenvalues.round(6)
        array([9., 4.])
    """
    about = with_prior_scales(data if isinstance(data, Description) else data.description)
    if about.prior is None or about.parameters is None:
        if isinstance(data, Description):
            raise InputError(
                "A KLE needs one of dinokit's priors or samples, and here are neither."
            )
        _require_samples(data, 2)
        metric = scipy.sparse.diags_array(with_scales(data).description.parameters.scales ** -2)
        return _principal_components(data.parameters, metric, None, rank, seed, passes)
    apply_mass = about.parameters.inner_product.dot
    values, encoder, decoder = _in_white_noise(apply_mass, about.spread, rank, seed, passes)
    return Basis(encoder, decoder, about.spread.mean, values, about.logarithmic)


def pod(
    data: Dataset, rank: int, *, beyond: Basis | None = None, seed: int = 0, passes: int = 4
) -> Basis:
    """Return the `rank` directions in which the outputs vary most, orthonormal in their norm.

    This is their proper orthogonal decomposition (POD). With `beyond`, it is that of what this
    basis leaves of them. `seed` and `passes` are those of `active_subspace`.

        >>> from dinokit.data import import_dataset
        >>> arrays = {"parameters": [[1], [2], [3]], "outputs": [[3, 4], [6, 8], [9, 12]]}
        >>> abs(pod(import_dataset(arrays, "straight"), 1).decoder.T).round(6)
        array([[0.6, 0.8]])
    """
    _require_samples(data, 2)
    metric = with_scales(data).description.outputs.inner_product
    return _principal_components(data.outputs, metric, beyond, rank, seed, passes)


def variance_left(data: Dataset, basis: Basis) -> float:
    """Return the mean squared norm of what a basis leaves of the outputs."""
    metric = with_scales(data).description.outputs.inner_product
    rests = (rows - basis.decode(basis.encode(rows)) for rows in data.outputs.blocks())
    return float(sum(np.vdot(rest.T, metric @ rest.T) for rest in rests)) / max(1, len(data) - 1)


class _BalancedJacobians:
    """Stored Jacobians with rows and columns scaled to a size near 1, at which float32 is safe."""

    def __init__(self, data: Dataset) -> None:
        self._data, about = data, data.description
        metric = scaled_row_metric(data.header, about.outputs)
        self._row_factors = _positive(np.sqrt(metric.diagonal()))[:, None]
        inverse = scipy.sparse.diags_array(1 / self._row_factors[:, 0])
        self._metric = inverse @ scipy.sparse.csr_array(metric) @ inverse
        self._is_diagonal = (
            abs(self._metric - scipy.sparse.eye_array(inverse.shape[0])).max() < 1e-6
        )
        self._logarithmic = None if data.header.input_basis else about.logarithmic
        first = data.stored_jacobians[0]
        self.column_factors = np.ones(first.shape[1])
        if data.header.input_basis is None:
            self.column_factors = _positive(about.spread.deviations)
        columns = self._columns(data.parameters[:1])
        self.unit = float(np.abs(first * self._row_factors * columns).max()) or 1.0

    def __iter__(self) -> Iterator[np.ndarray]:
        for some in self._data.batches():
            batch = some.stored_jacobians[:]
            m = None if self._logarithmic is None else some.parameters[:]
            batch *= self._columns(m).astype(batch.dtype)
            batch *= (self._row_factors / self.unit).astype(batch.dtype)
            yield batch

    def weigh(self, stack: np.ndarray) -> np.ndarray:
        """Apply the inner product of the scaled rows to each matrix."""
        if self._is_diagonal:
            return stack
        return np.stack([self._metric @ matrix for matrix in stack], dtype=stack.dtype)

    def _columns(self, m: Any) -> np.ndarray:
        if self._logarithmic is None:
            return self.column_factors
        return self.column_factors * slopes(m, self._logarithmic)[:, None]


def _principal_components(
    samples: LazyArray, metric: Any, beyond: Basis | None, rank: int, seed: int, passes: int
) -> Basis:
    mean = samples.mean_row() if beyond is None else beyond.mean

    def rest(rows: np.ndarray) -> np.ndarray:
        return rows - (mean if beyond is None else beyond.decode(beyond.encode(rows)))

    def apply_covariance(block: np.ndarray) -> np.ndarray:
        rests = map(rest, samples.blocks())
        return np.asarray(sum(rows.T @ (rows @ block) for rows in rests)) / (len(samples) - 1)

    rank, sizes = min(rank, len(samples) - 1), np.sqrt(metric.diagonal())
    found = None
    if len(samples) <= min(_SNAPSHOTS_PER_DIRECTION * rank, _SNAPSHOT_NUMBERS // len(mean)):
        found = _by_snapshots(rest(samples[:]), metric, rank)
    values, decoder, encoder = found or _dominant(
        apply_covariance, metric.dot, sizes, rank, seed, passes
    )
    return Basis(encoder, decoder, mean, values)


def _by_snapshots(
    rows: np.ndarray, metric: Any, rank: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return what `_dominant` does from the Gram matrix of a few centred samples.

    Return None if one of the directions would be lost in its rounding.
    """
    squares, turn = scipy.linalg.eigh(rows @ (metric @ rows.T), driver="evd")
    squares, turn = squares[::-1][:rank], turn[:, ::-1][:, :rank]
    if not squares[-1] > 1e-13 * squares[0] > 0:
        return None
    vectors = rows.T @ (turn / np.sqrt(squares))
    root = scipy.linalg.cholesky(vectors.T @ (metric @ vectors))  # Near the identity.
    vectors = vectors @ np.linalg.inv(root)
    return squares / (len(rows) - 1), vectors, metric @ vectors


def _in_white_noise(
    apply: Product, spread: GaussianPrior, rank: int, seed: int, passes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sizes = _positive(spread.deviations)
    passes = min(passes, 2) if rank >= spread.size else passes  # One pass finds the whole span.
    return _dominant(apply, spread.apply_covariance, sizes, min(rank, spread.size), seed, passes)


def _dominant(
    apply: Product, apply_weight: Product, sizes: np.ndarray, rank: int, seed: int, passes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the largest eigenvalues of H W, its eigenvectors X with X^T W X = I, and W X.

    This is randomized subspace iteration, which applies H once per pass and never inverts W, so
    that W may have any rank. `sizes` are the roots of its diagonal, which take the units out.
    """
    if rank < 1 or passes < 2:
        raise InputError(f"A basis needs rank >= 1 and passes >= 2, not {rank} and {passes}.")
    width, sizes = min(len(sizes), rank + max(10, rank // 4)), sizes[:, None]
    start = np.random.default_rng(seed).standard_normal((len(sizes), width))
    image = apply(apply_weight(start / sizes))
    for _ in range(passes - 1):
        vectors = scipy.linalg.qr(image * sizes, mode="economic", check_finite=False)[0] / sizes
        weighted = apply_weight(vectors)
        # The second round removes what the first leaves of W's condition number times rounding.
        for _ in range(2):
            squares, turn = scipy.linalg.eigh(vectors.T @ weighted, driver="evd")
            if not (kept := squares > 1e-13 * squares[-1]).any():
                raise InputError("The prior lets nothing vary, so there is nothing to learn.")
            turn = turn[:, kept] / np.sqrt(squares[kept])
            vectors, weighted = vectors @ turn, weighted @ turn
        image = apply(weighted)
    values, rotation = scipy.linalg.eigh(weighted.T @ image, driver="evd")
    values, rotation = values[::-1][:rank].clip(min=0.0), rotation[:, ::-1][:, :rank]
    return values, vectors @ rotation, weighted @ rotation


def _positive(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes > 0, sizes, 1.0)


def _require_samples(data: Dataset, least: int) -> None:
    if len(data) < least:
        raise InputError(f"This basis needs at least {least} solved samples, not {len(data)}.")
