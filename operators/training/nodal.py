"""The bases and scalings of a full-resolution operator, which keep every nodal value."""

import numpy as np
import scipy
import torch

from dinokit.data import Basis, Dataset, Space
from dinokit.data.transfer import lumped
from dinokit.operators.networks.sites import channels_of, is_spread_out
from dinokit.operators.operator import Operator
from dinokit.operators.training.losses import Samples, random_directions


def nodal_bases(data: Dataset) -> tuple[Basis, Basis]:
    """Return diagonal bases, whose coordinates have about the norm of the fields, and size 1."""
    about, m = data.description, data.parameters
    if about.prior is None:
        mean = _by_channel(about.parameters, m.mean_row())
        squares = sum(np.square(rows - mean).sum(axis=0) for rows in m.blocks()) / len(m)
    else:
        mean, squares = about.spread.mean, about.spread.deviations**2
    deviations = np.sqrt(_by_channel(about.parameters, np.asarray(squares)))
    factors = _root_shares(about.parameters) / np.where(deviations > 0, deviations, 1.0)
    inputs = _diagonal(factors, mean, about.logarithmic)

    mean = data.outputs.mean_row()
    factors = np.sqrt(about.outputs.join({p.name: lumped(p) for p in about.outputs}))
    factors /= about.outputs.scales
    squares = sum(np.square((rows - mean) * factors).sum() for rows in data.outputs.blocks())
    return inputs, _diagonal(factors / (np.sqrt(squares / len(m)) or 1.0), mean, None)


def scale_nodes(operator: Operator, samples: Samples) -> None:
    """Give the network values of size 1 at each node. An output that never varies stays fixed."""
    reduced, shares = operator.reduced, _root_shares(operator.description.parameters)
    reduced.input_scale.copy_(torch.tensor(1 / shares))
    reduced.offset.copy_(samples.outputs.mean(dim=0))
    reduced.output_scale.copy_((samples.outputs - reduced.offset).square().mean(dim=0).sqrt())


def few_rows(samples: Samples) -> Samples:
    """Keep two random combinations of each Jacobian's rows, since each costs a backward pass."""
    if (rows := samples.jacobians) is None:
        return samples
    mix = random_directions(len(rows), 2, rows.shape[1], generator=torch.Generator().manual_seed(0))
    directions = mix if samples.directions is None else mix @ samples.directions
    return samples._replace(jacobians=mix @ rows, directions=directions)


def _diagonal(factors: np.ndarray, mean: np.ndarray, logarithmic: np.ndarray | None) -> Basis:
    encoder, decoder = (scipy.sparse.diags_array(d, format="csr") for d in (factors, 1 / factors))
    return Basis(encoder, decoder, mean, np.zeros(len(mean)), logarithmic)


def _root_shares(space: Space) -> np.ndarray:
    """Return the root of each node's share of its field's domain, and 1 for a mere number."""
    weights = {part.name: lumped(part) for part in space if is_spread_out(part)}
    shares = {name: own / own.sum() for name, own in weights.items()}
    return np.sqrt(space.join({name: shares.get(name, 1.0) for name in space.names}))


def _by_channel(space: Space, values: np.ndarray) -> np.ndarray:
    """Replace the values of each channel of a field by their mean."""
    values = values.copy()
    for part in filter(is_spread_out, space):
        entries = channels_of(part)
        values[entries] = values[entries].mean(axis=1, keepdims=True)
    return values
