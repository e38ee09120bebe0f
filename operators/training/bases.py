"""Choosing the two bases of an operator, and their ranks."""

import logging
from dataclasses import replace

import numpy as np

from dinokit.data import Basis, Dataset, active_subspace, kle, pod
from dinokit.data.reduction import variance_left
from dinokit.operators.training.settings import TrainingSettings

logger = logging.getLogger(__name__)

_OUTPUTS_WITHOUT_POD = 128
_LARGEST_OUTPUT_RANK = 1024
_ORDINARY = 1e-4, 1e4


def fit_bases(data: Dataset, some: Dataset, s: TrainingSettings) -> tuple[Basis, Basis]:
    """Return the input and the output basis. Jacobians are read only from `some` of the samples."""
    rank = s.input_rank or s.largest_rank or 1
    if s.input_basis == "active":
        inputs = active_subspace(some, rank, seed=s.seed)
    else:
        inputs = kle(data, rank, seed=s.seed)
    inputs = inputs if s.input_rank else inputs.truncated(_rank_for(inputs.eigenvalues, 0.0, s))
    first = data.subset(slice(32))
    return _ordinary(inputs, first.parameters[:]), _ordinary(_outputs(data, s), first.outputs[:])


def _outputs(data: Dataset, s: TrainingSettings) -> Basis:
    space, stored = data.description.outputs, data.header.output_basis
    if s.output_rank:
        return _extended(data, stored, s.output_rank, s)
    if stored is None and space.size <= _OUTPUTS_WITHOUT_POD and not space.has_fields:
        mean = data.outputs.mean_row() if s.standardize else np.zeros(space.size)
        return Basis(np.diag(1 / space.scales), np.diag(space.scales), mean, np.ones(space.size))
    most = min(_LARGEST_OUTPUT_RANK, space.size, len(data) - 1)
    rank = 0 if stored is None else stored.rank
    basis = _extended(data, stored, rank or _OUTPUTS_WITHOUT_POD, s)
    while (
        needed := _rank_for(basis.eigenvalues, left := variance_left(data, basis), s)
    ) > basis.rank:
        if (
            basis.rank >= most
            or (larger := _extended(data, basis, min(most, 2 * basis.rank), s)).rank == basis.rank
        ):
            if basis.rank == _LARGEST_OUTPUT_RANK:
                logger.warning(
                    "Warning: %d output directions leave a relative error of %.2g, above the "
                    "cutoff %g. Set a larger `output_rank` to go lower.",
                    *(basis.rank, np.sqrt(left / (left + basis.eigenvalues.sum())), s.cutoff),
                )
            break
        basis = larger
    return basis.truncated(max(rank, needed))


def _extended(data: Dataset, basis: Basis | None, rank: int, s: TrainingSettings) -> Basis:
    """Return `rank` directions: those of the basis, and then those of what it leaves."""
    if basis is None:
        return pod(data, rank, seed=s.seed)
    if rank <= basis.rank or basis.rank == len(basis.mean):
        return basis.truncated(rank)
    more = pod(data, rank - basis.rank, beyond=basis, seed=s.seed)
    # Directions that hold only rounding need not be orthogonal to the earlier ones.
    is_new = np.abs(basis.encoder.T @ more.decoder).max(axis=0) < 1e-6
    more = more.truncated(int(np.argmin(np.append(is_new, False))))
    names = "encoder", "decoder", "eigenvalues"
    return replace(basis, **{n: np.hstack([getattr(basis, n), getattr(more, n)]) for n in names})


def _rank_for(eigenvalues: np.ndarray, left: float, s: TrainingSettings) -> int:
    """Return the fewest directions that meet the cutoff, or one more than there are."""
    tails = np.append(np.cumsum(eigenvalues[::-1])[::-1], 0.0) + left
    return max(1, int(np.sum(tails > (s.cutoff or 0.0) ** 2 * tails[0])))


def _ordinary(basis: Basis, rows: np.ndarray) -> Basis:
    """Take extreme units out of coordinates and eigenvalues, so that squares fit float32."""
    size, largest = np.abs(basis.encode(rows)).max() or 1.0, basis.eigenvalues.max() or 1.0
    if not _ORDINARY[0] ** 4 < largest < _ORDINARY[1] ** 4:
        basis = replace(basis, eigenvalues=basis.eigenvalues / largest)
    return basis if _ORDINARY[0] < size < _ORDINARY[1] else basis.in_unit(size)
