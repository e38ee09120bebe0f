"""Choosing between a network on two bases and one on all nodes, by what the bases leave."""

from typing import NamedTuple

import numpy as np

from dinokit.data import Dataset, active_subspace, kle
from dinokit.data.basis import logarithms, slopes
from dinokit.data.scales import with_scales
from dinokit.data.store.rows import row_metric
from dinokit.operators.networks.choice import NETWORKS
from dinokit.operators.networks.sites import is_spread_out
from dinokit.operators.training.settings import TrainingSettings

_FOR_BASES = ("input_basis", "input_rank", "output_rank", "cutoff", "largest_rank")
_FITTED, _MEASURED, _FEWEST = 200, 16, 24
_TOLERATED_CUTOFFS = 5.0
_TOLERATED_SHARE = 0.25  # Of the parameter itself, where no Jacobian tells its effect.


class Choice(NamedTuple):
    """An architecture, or None for the recipe's, and why."""

    architecture: str | None = None
    reason: str = ""


def choose_architecture(data: Dataset, given: TrainingSettings) -> Choice:
    """Take a full-resolution network if the largest input basis leaves too much of the outputs.

    That error would stay however many samples were added. `data` holds training samples only.
    """
    about, s = data.description, given.resolved(len(data), has_jacobians=data.has_jacobians)
    rank, prior = s.largest_rank or 1, about.prior
    is_open = given.architecture is None and all(getattr(given, key) is None for key in _FOR_BASES)
    is_gaussian = prior is not None and not prior.bounded.any()
    if (
        not is_open
        or s.input_rank
        or len(data) < _FEWEST
        or data.header.input_basis is not None
        or sum(part.size for part in about.parameters if is_spread_out(part)) <= 2 * rank
        or (not about.outputs.has_fields and (is_gaussian or not data.has_jacobians))
        or (is_gaussian and about.spread.size <= rank)
    ):
        return Choice()
    data = with_scales(data)
    held = min(_MEASURED, len(data) // 4)
    measured, fitted = data.subset(slice(held)), data.subset(slice(held, held + _FITTED))
    if data.has_jacobians:
        left, tolerated = (
            _left_of_outputs(fitted, measured, rank),
            _TOLERATED_CUTOFFS * (s.cutoff or 0),
        )
        reason = f"{rank} input directions leave an error of {left:.2g} in the outputs"
    else:
        left, tolerated = _left_of_parameters(fitted, measured, rank), _TOLERATED_SHARE
        reason = f"{rank} input directions leave {left:.0%} of the parameter's variation"
    for name, network in NETWORKS.items():
        if left > tolerated and network.replaces_bases(about):
            return Choice(name, reason)
    return Choice(None, reason)


def _left_of_outputs(fitted: Dataset, measured: Dataset, rank: int) -> float:
    """Return the relative change of the outputs, to first order, in the worst part."""
    basis, space = active_subspace(fitted, rank, passes=2), measured.description.outputs
    metrics = [row_metric(measured.header, space, part) for part in space]
    errors = []
    for batch in measured.batches():
        m, q = batch.parameters[:], batch.outputs[:]
        rest = logarithms(m, basis.logarithmic) - basis.mean - basis.encode(m) @ basis.decoder.T
        lost = np.einsum("brm,bm->rb", batch.jacobian_rows[:], rest * slopes(m, basis.logarithmic))
        squares = [(lost * (metric @ lost)).sum(axis=0) for metric in metrics]
        errors.append([squares, [part.norms(q[:, part.entries]) ** 2 for part in space]])
    squares, sizes = np.concatenate(errors, axis=-1).sum(axis=-1)
    return float(np.sqrt(squares / np.where(sizes > 0, sizes, np.inf)).max())


def _left_of_parameters(fitted: Dataset, measured: Dataset, rank: int) -> float:
    basis, space = kle(fitted, rank, passes=2), measured.description.parameters
    whole = logarithms(m := measured.parameters[:], basis.logarithmic) - basis.mean
    rest = whole - basis.encode(m) @ basis.decoder.T
    lost, size = (np.vdot(rows.T, space.inner_product @ rows.T) for rows in (rest, whole))
    return float(np.sqrt(lost / size)) if size else 0.0
