"""From training samples to an untrained operator, and to the tensors that it trains on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinokit.data import Basis, Dataset, InputError
from dinokit.data.scales import with_scales
from dinokit.data.support.functions import load_function, names_function
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.networks.choice import Architecture, NetworkFactory
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.operator import Operator, ReducedOperator
from dinokit.operators.training.bases import fit_bases
from dinokit.operators.training.losses import Samples
from dinokit.operators.training.nodal import nodal_bases, scale_nodes
from dinokit.operators.training.projection import project
from dinokit.operators.training.settings import TrainingSettings

_INPUT_EXPONENT, _OUTPUT_EXPONENT = 0.25, 0.2
_COLUMN_EXPONENT, _WEAKEST_COLUMN = 0.3, 1e-6


def build_operator(
    data: Dataset,
    settings: TrainingSettings | None = None,
    *,
    network: NetworkFactory | nn.Module | None = None,
) -> Operator:
    """Fit bases and scalings to `data`, which must hold training samples only.

    The result is untrained. Its network is your `network`, or else the one that `settings` name.

        >>> from dinokit.data import import_dataset
        >>> m = torch.randn(20, 3).numpy()
        >>> data = import_dataset({"parameters": m, "outputs": m[:, :2]}, "to-build")
        >>> build_operator(data, network=nn.Linear).reduced.network
        Linear(in_features=3, out_features=2, bias=True)
    """
    s = (settings or TrainingSettings()).resolved(len(data), has_jacobians=data.has_jacobians)
    choice = choose_network(s, network)
    data = with_scales(data)
    some = data.subset(slice(s.basis_samples))
    is_full = network is None and s.network_kind.is_full_resolution
    inputs, outputs = nodal_bases(data) if is_full else fit_bases(data, some, s)
    if s.standardize and not is_full:
        inputs = _towards(inputs, data.parameters[:1])
    uses_jacobians = s.jacobian_loss != "none" or s.input_basis == "active"
    samples = project(some, inputs, outputs, jacobians=uses_jacobians and not is_full)
    if s.standardize and not is_full:
        outputs, samples = _by_variation(outputs, samples)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(s.seed)
        operator = Operator(choice, Spaces(data.description, inputs, outputs))
        _require_fit(operator.reduced, samples.inputs[:2])
    if is_full or s.standardize:
        scale(operator, samples)
    return operator


def scale(operator: Operator, samples: Samples) -> None:
    """Set the fixed terms and factors around an operator's network from reduced samples."""
    (scale_nodes if operator.input_basis.is_sparse else _standardize)(operator, samples)


def choose_network(
    s: TrainingSettings, network: NetworkFactory | nn.Module | None
) -> Architecture | NetworkFactory | nn.Module:
    """Return `network` if there is one, and else what resolved settings name."""
    if network is not None:
        return network
    if s.architecture and names_function(s.architecture):
        return load_function(s.architecture)[0]
    sizes = s.model_dump(include={"width", "depth", "modes"})
    return Architecture(**{"kind": s.architecture, **sizes})


def reduce_samples(
    operator: Operator,
    data: Dataset,
    settings: TrainingSettings | None = None,
    *,
    scratch: Path | None = None,
    progress: Progress = no_progress,
) -> Samples:
    """Return the samples for `operator.reduced`, with the weights of the recipe's loss.

    Give the `settings` that built the operator. Large Jacobians go to a file in the folder
    `scratch`, and `progress` is told the samples done.

        >>> from dinokit.data import import_dataset
        >>> m = torch.randn(20, 3).numpy()
        >>> data = import_dataset({"parameters": m, "outputs": m[:, :2]}, "to-reduce")
        >>> reduce_samples(build_operator(data), data).outputs.shape
        torch.Size([20, 2])
    """
    s = (settings or TrainingSettings()).resolved(len(data), has_jacobians=data.has_jacobians)
    jacobians = s.jacobian_loss != "none"
    samples = in_bases_of(operator, data, jacobians=jacobians, scratch=scratch, progress=progress)
    return with_weights(operator.reduced, samples, s)


def with_weights(reduced: ReducedOperator, samples: Samples, s: TrainingSettings) -> Samples:
    """Return the samples with the weights of the loss that resolved settings name."""
    y = samples.outputs
    size = (y - y.mean(dim=0) if s.standardize else y).square().sum(dim=1).mean()
    samples = samples._replace(output_weights=(1 / _positive(size)).repeat(len(y)))
    if samples.jacobians is None:
        return samples
    device = reduced.offset.device
    blocks = (reduced.weigh_rows(block.to(device)) for block in samples.jacobians.split(16))
    if s.standardize and reduced.linear is not None:
        columns = torch.cat([block.square().sum(dim=1) for block in blocks]).cpu()
        # Weak columns hold as much news about the map as strong ones, so they are partly raised.
        sizes = columns.mean(dim=0)
        factors = (sizes / _positive(sizes.max()) + _WEAKEST_COLUMN) ** -_COLUMN_EXPONENT
        squares = (columns @ factors)[:, None]
    else:
        factors = torch.ones(())
        squares = torch.cat([block.square().sum(dim=(1, 2)) for block in blocks]).cpu()
    mean = _positive(squares.mean())
    divisors = squares.clamp(min=1e-3 * mean) if s.standardize else mean.repeat(len(y))
    return samples._replace(jacobian_weights=(s.jacobian_weight or 1.0) * factors / divisors)


def in_bases_of(operator: Operator, data: Dataset, **options: Any) -> Samples:
    """`project` onto an operator's bases, in the scales that they were fitted with."""
    about = data.description.replace(outputs=operator.description.outputs)
    return project(
        replace(data, description=about), operator.input_basis, operator.output_basis, **options
    )


def _towards(basis: Basis, sample: np.ndarray) -> Basis:
    """Give each direction the sign of a sample's coordinate, so that rounding cannot flip it."""
    signs = np.where(basis.encode(sample) < 0, -1.0, 1.0)
    return replace(basis, encoder=basis.encoder * signs, decoder=basis.decoder * signs)


def _by_variation(basis: Basis, samples: Samples) -> tuple[Basis, Samples]:
    """Turn the output basis to the eigenvectors of E[J J^T], or else of the outputs' covariance."""
    _, y, jacobians, *_, directions = samples
    departures = (y - y.mean(dim=0))[:, :, None]
    factors = departures if jacobians is None or directions is not None else jacobians
    gram = sum(part.double().matmul(part.double().mT).sum(dim=0) for part in factors.split(64))
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(gram / len(y)))
    vectors = torch.where(y[0].double() @ vectors < 0, -vectors, vectors)  # As in `_towards`.
    turn = vectors.float()
    turned = samples._replace(outputs=y @ turn)
    if directions is not None:
        turned = turned._replace(directions=directions @ turn)
    elif jacobians is not None:
        turned = turned._replace(jacobians=turn.T @ jacobians)
    encoder, decoder = basis.encoder @ vectors.numpy(), basis.decoder @ vectors.numpy()
    eigenvalues = values.clamp(min=0).numpy()
    return replace(basis, encoder=encoder, decoder=decoder, eigenvalues=eigenvalues), turned


def _standardize(operator: Operator, samples: Samples) -> None:
    """Give the network inputs and targets of unit size, with more room for those that matter."""
    reduced, (z, y, jacobians, *_, directions) = operator.reduced, samples
    assert reduced.linear is not None
    spread, importance = torch.ones(z.shape[1]), operator.get_buffer("input_eigenvalues")
    if operator.description.prior is None:
        spread = z.square().mean(dim=0).sqrt()
        spread = spread.clamp(min=1e-3 * _positive(spread.max()))
    if jacobians is not None:
        reduced.linear.copy_(mean_jacobian(jacobians, directions))
        importance = (torch.linalg.vector_norm(jacobians, dim=(0, 1)) * spread).square()
    residual = y - z @ reduced.linear.T
    reduced.offset.copy_(residual.mean(dim=0))
    size = _positive((residual - reduced.offset).square().mean().sqrt())
    if getattr(reduced.network, "is_spatial", False):
        reduced.input_scale.copy_(1 / spread.square().mean().sqrt())
        reduced.output_scale.copy_(size)
    else:
        variation = operator.get_buffer("output_eigenvalues")
        reduced.input_scale.copy_(_profile(importance, _INPUT_EXPONENT) / spread)
        reduced.output_scale.copy_(_profile(variation, _OUTPUT_EXPONENT) * size)


def mean_jacobian(rows: Tensor, directions: Tensor | None) -> Tensor:
    """Return the one matrix that comes closest to all samples' rows."""
    if directions is None:
        return rows.mean(dim=0)
    left, right = directions.flatten(0, 1), rows.flatten(0, 1)
    gram = (left.T @ left).double()
    # The ridge keeps what few rows leave open at zero.
    ridge = _positive(gram.trace()) / len(left) * torch.eye(len(gram))
    return torch.linalg.solve(gram + ridge, (left.T @ right).double())


def _profile(eigenvalues: Tensor, exponent: float) -> Tensor:
    powers = (eigenvalues / _positive(eigenvalues.max())).clamp(min=1e-10) ** exponent
    return powers / powers.square().mean().sqrt()


def _positive(size: Tensor) -> Tensor:
    """Return a size, or 1 for constant data, which has none."""
    return torch.where(size > 0, size, 1.0)


def _require_fit(reduced: ReducedOperator, z: Tensor) -> None:
    outputs, inputs = len(reduced.output_scale), len(reduced.input_scale)
    try:
        with torch.no_grad():
            fits = reduced.network.to("cpu", torch.float32).eval()(z).shape == (len(z), outputs)
        cause = "its output has another shape"
    except RuntimeError as error:
        fits, cause = False, str(error)
    reduced.network.train()
    if not fits:
        raise InputError(
            f"The network must map (batch, {inputs}) to (batch, {outputs}), but {cause}. Set "
            "`input_rank` and `output_rank`, or give a function of these two sizes that builds it."
        )
