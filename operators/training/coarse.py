"""Training on cheap samples of a coarse model, corrected by what the fine samples show.

The difference between the fine and the coarse model is small, and so easy to learn from the few
parameters at which both were solved. A small network learns it first. The operator then trains on
the fine samples and on all coarse ones plus that difference.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dinokit.data import Dataset
from dinokit.data.store.dataset import FIRST_COARSE_ONLY
from dinokit.data.support.progress import Progress
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.operator import Operator
from dinokit.operators.training.building import choose_network, in_bases_of, scale, with_weights
from dinokit.operators.training.loop import Loop
from dinokit.operators.training.losses import Samples
from dinokit.operators.training.processes import Processes
from dinokit.operators.training.settings import TrainingSettings

logger = logging.getLogger(__name__)
_LONGER, _AT_ONCE = 4, 32


class CoarseSamples(NamedTuple):
    """The coarse samples that a run uses."""

    fine: Dataset
    twins: Dataset
    """The coarse solutions at the parameters of `fine`, in the same order."""
    others: Dataset


def coarse_samples(fine: Dataset, most: int | None) -> CoarseSamples | None:
    """Return what goes with some fine samples. The twins of held-out samples stay out."""
    if most == 0 or (coarse := fine.coarse) is None:
        return None
    others = coarse.subset(coarse.indices >= FIRST_COARSE_ONLY).subset(slice(most))
    twins = coarse.subset(np.isin(coarse.indices, fine.indices))
    if len(twins) < 2 or len(others) == 0:
        logger.warning(
            "Warning: The coarse samples in %s are not used, since too few are solved. Finish "
            "`dinokit generate`.",
            coarse.path,
        )
        return None
    return CoarseSamples(fine.subset(np.isin(fine.indices, twins.indices)), twins, others)


def learn_difference(
    operator: Operator,
    coarse: CoarseSamples,
    s: TrainingSettings,
    processes: Processes,
    scratch: Path | None,
    progress: Progress,
) -> Operator:
    """Return an operator in the same bases, whose `reduced` is the fine minus the coarse model."""
    jacobians = s.jacobian_loss != "none"
    fine, twins = (
        in_bases_of(operator, data, jacobians=jacobians, scratch=scratch) for data in coarse[:2]
    )
    fine.outputs.sub_(twins.outputs)
    if fine.jacobians is not None and twins.jacobians is not None:
        fine.jacobians.sub_(twins.jacobians)
    kept = s.model_dump(include={"seed", "precision", "cuda_graphs"})
    kind = s.architecture if operator.input_basis.is_sparse else None
    own = TrainingSettings(recipe="fast", architecture=kind, validation_samples=0, **kept)
    own = own.resolved(len(coarse.twins), has_jacobians=jacobians)
    usual = TrainingSettings(architecture=kind).resolved(len(coarse.others), has_jacobians=True)
    # It takes at most as many steps as the run, if that is a short one.
    share = min(1.0, _LONGER * (s.epochs or 1) / (usual.epochs or 1))
    own = own.replace(epochs=max(1, round((own.epochs or 1) * share * (1 if kind else _LONGER))))
    spaces = Spaces(operator.description, operator.input_basis, operator.output_basis)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(s.seed)
        difference = Operator(choose_network(own, None), spaces, operator.built_for)
    scale(difference, fine)
    samples = with_weights(difference.reduced, fine, own)
    Loop(difference.to(processes.device), samples, None, own, processes).run(
        log=lambda row: None,
        progress=lambda _, *counts: progress("Learning the coarse model's error", *counts),
    )
    return difference


@torch.no_grad()
def add_difference(samples: Samples, difference: Operator, first: int) -> None:
    """Correct the samples from the position `first` on, in place."""
    reduced, device = difference.reduced, difference.input_mean.device
    for start in range(first, len(samples.inputs), _AT_ONCE):
        z, y, rows, *_, directions = samples.map(lambda all: all[start : start + _AT_ONCE])  # noqa: B023
        if rows is None:
            y += reduced(z.to(device)).cpu()
        else:
            directions = torch.eye(y.shape[1])[None] if directions is None else directions
            value, change = reduced(z.to(device), directions.to(device))
            y += value.cpu()
            rows += change.cpu()
