"""The loss on values and Jacobians."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_EXACT = 1e-12  # Keeps the root's slope finite at a perfect fit.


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
    """(samples,), or (samples, inputs) to weigh each column of a Jacobian."""
    directions: Tensor | None = None
    """(samples, rows, outputs). If given, `jacobians` holds only `directions @ J`."""

    def take(self, rows: Tensor) -> Samples:
        """Return the samples at some positions."""

        def pick(tensor: Tensor) -> Tensor:
            if tensor.stride(0) == 0:  # All samples share it, and a copy can cost half a step.
                return tensor[0].expand(len(rows), *tensor.shape[1:])
            return tensor.index_select(0, rows)

        return self.map(pick)

    def to(self, device: torch.device | str) -> Samples:
        """Return the samples on another device."""
        return self.map(lambda tensor: tensor.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> Samples:
        """Apply a function to each tensor."""
        return Samples._make(None if tensor is None else change(tensor) for tensor in self)


def random_directions(
    samples: int, count: int, outputs: int, *, generator: torch.Generator | None = None
) -> Tensor:
    """Return random directions V (samples, count, outputs), for which E[V^T V] is the identity.

    The outputs are dealt out to the directions, back and forth, each with a random sign. So the
    first outputs, which matter most in a sorted basis, never blur each other. The signs come from
    `generator`, and lie on its device.

        >>> random_directions(1, 2, 5).abs()
        tensor([[[1., 0., 0., 1., 1.],
                 [0., 1., 1., 0., 0.]]])
    """
    device = None if generator is None else generator.device
    bits = torch.randint(2, (samples, 1, outputs), generator=generator, device=device)
    turns = torch.arange(outputs, device=device) % (2 * count)
    owners = torch.minimum(turns, 2 * count - 1 - turns)
    return torch.where(owners == torch.arange(count, device=device)[:, None], 2.0 * bits - 1, 0.0)


def derivative_informed_loss(
    model: Callable[..., Any],
    batch: Samples,
    directions: Tensor | None = None,
    *,
    root: bool = False,
) -> Tensor:
    """Return the mean over the batch of a |y - y_w|^2 + b |V (J - J_w)|^2, for its weights a and b.

    `model` is an `Operator` or its `reduced` part, bare, compiled or inside DDP. Without
    `directions`, V is the identity. `random_directions` give an unbiased estimate of that. Where
    the batch has `directions` of its own, V combines those. A full-resolution `reduced` also
    smooths the rows, if it is bare or compiled. With `root`, it is the mean of each sample's square
    root, which a few hard samples cannot dominate.

        >>> def double(m, directions):
        ...     return 2 * m, 2 * directions
        >>> batch = Samples(torch.ones(1, 1), torch.ones(1, 1), jacobians=torch.zeros(1, 1, 1))
        >>> derivative_informed_loss(double, batch)
        tensor(5.)
    """
    losses = _losses(model, batch, directions)
    return ((losses + _EXACT).sqrt() if root else losses).mean()


def _losses(model: Callable[..., Any], batch: Samples, directions: Tensor | None) -> Tensor:
    if batch.jacobians is None:
        return _squares(model(batch.inputs) - batch.outputs, batch.output_weights)
    rows = batch.jacobians
    if directions is not None:
        with torch.autocast(rows.device.type, enabled=False):
            rows = (directions := directions.to(rows)) @ rows
            if (own := batch.directions) is not None:
                directions = directions @ (own[0] if own.stride(0) == 0 else own)
    elif (directions := batch.directions) is None:
        directions = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)[None]
    value, predicted = model(batch.inputs, directions)
    value_loss = _squares(value - batch.outputs, batch.output_weights)
    errors = getattr(model, "weigh_rows", lambda same: same)(predicted - rows)
    return value_loss + _squares(errors, batch.jacobian_weights)


def _squares(errors: Tensor, weights: Tensor | None) -> Tensor:
    squares = errors * errors
    if weights is not None and weights.ndim == 2:
        return (squares.sum(dim=1) * weights).sum(dim=1)
    squares = squares.flatten(1).sum(dim=1)
    return squares if weights is None else squares * weights
