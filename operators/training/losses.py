"""The loss on values and Jacobians."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Samples(NamedTuple):
    """Training pairs with their Jacobians, and the weight of each sample's squared errors.

    >>> Samples(torch.eye(3), torch.ones(3, 1)).take(torch.tensor([2])).inputs
    tensor([[0., 0., 1.]])
    """

    inputs: Tensor
    """(samples, inputs)."""
    outputs: Tensor
    """(samples, outputs)."""
    jacobians: Tensor | None = None
    """(samples, outputs, inputs)."""
    output_weights: Tensor | None = None
    """(samples,). None is 1."""
    jacobian_weights: Tensor | None = None
    directions: Tensor | None = None
    """(samples, rows, outputs). If given, `jacobians` holds only `directions @ J`."""

    def take(self, rows: Tensor) -> Samples:
        """Return the samples at some positions."""
        return self.map(lambda tensor: tensor.index_select(0, rows))

    def to(self, device: torch.device | str) -> Samples:
        """Return the samples on another device."""
        return self.map(lambda tensor: tensor.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> Samples:
        """Apply a function to each tensor."""
        return Samples._make(None if tensor is None else change(tensor) for tensor in self)


def random_directions(
    samples: int, count: int, outputs: int, *, generator: torch.Generator | None = None
) -> Tensor:
    """Return random signs V (samples, count, outputs), scaled so that E[V^T V] is the identity.

    They come from `generator`, and lie on its device.

        >>> random_directions(1, 4, 2).abs().unique()
        tensor([0.5000])
    """
    device = None if generator is None else generator.device
    bits = torch.randint(2, (samples, count, outputs), generator=generator, device=device)
    return (2 * bits - 1) / count**0.5


def derivative_informed_loss(
    model: Callable[..., Any], batch: Samples, directions: Tensor | None = None
) -> Tensor:
    """Return the mean over the batch of a |y - y_w|^2 + b |V (J - J_w)|^2, for its weights a and b.

    `model` is an `Operator` or its `reduced` part, bare, compiled or inside DDP. Without
    `directions`, V is the identity. `random_directions` give an unbiased estimate of that. Where
    the batch has `directions` of its own, V combines those. A full-resolution `reduced` also
    smooths the rows, if it is bare or compiled.

        >>> def double(m, directions):
        ...     return 2 * m, 2 * directions
        >>> batch = Samples(torch.ones(1, 1), torch.ones(1, 1), jacobians=torch.zeros(1, 1, 1))
        >>> derivative_informed_loss(double, batch)
        tensor(5.)
    """
    if batch.jacobians is None:
        return _mean_square(model(batch.inputs) - batch.outputs, batch.output_weights)
    rows = batch.jacobians
    if directions is not None:
        with torch.autocast(rows.device.type, enabled=False):
            rows = (directions := directions.to(rows)) @ rows
            directions = directions if batch.directions is None else directions @ batch.directions
    elif (directions := batch.directions) is None:
        directions = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)[None]
    value, predicted = model(batch.inputs, directions)
    value_loss = _mean_square(value - batch.outputs, batch.output_weights)
    errors = getattr(model, "weigh_rows", lambda same: same)(predicted - rows)
    return value_loss + _mean_square(errors, batch.jacobian_weights)


def _mean_square(errors: Tensor, weights: Tensor | None) -> Tensor:
    squares = (errors * errors).flatten(1).sum(dim=1)
    return (squares if weights is None else squares * weights).mean()
