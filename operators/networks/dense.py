"""Fully connected networks, whose Jacobians are explicit products of their layers."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from dinokit.operators.networks.network import Network

_ROOM = 64.0


class MLP(Network):
    """`depth` GELU layers of one width, with LeCun-normal weights."""

    can_widen = True

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int) -> None:
        super().__init__()
        sizes = pairwise([inputs, *[width] * depth])
        self.hidden = nn.ModuleList(_layer(*pair, gain=1.0) for pair in sizes)
        self.last = _layer(width, outputs, gain=1.0)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)[0]

    def value_and_rows(self, x: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """See `rows.value_and_rows`."""
        y, trace = self._run(x)
        rows = directions @ self.last.weight
        for weight, a in reversed(trace):
            wide = a.to(x.dtype)
            bell = torch.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
            slope = torch.special.ndtr(wide) + wide * bell
            rows = (rows * slope.to(a.dtype)[:, None]) @ weight
        return y, rows

    def _run(self, x: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        trace = []
        for layer in self.hidden:
            a = layer(x)
            x = nn.functional.gelu(a)
            trace.append((layer.weight, a))
        return self.last(x), trace  # type: ignore[return-value]


class ResidualNetwork(Network):
    """`depth` gated blocks h <- h + W (silu(U u) * V u) between two linear layers.

    The product lets one block form quadratic terms, which lead a smooth map's departure from its
    linearization. u = h / sqrt(1 + mean(h^2) / 64) is h while that is small, and keeps the blocks
    from squaring each other's large values. The last layer starts at zero.
    """

    can_widen = True

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int) -> None:
        super().__init__()
        self.first = _layer(inputs, width, gain=0.5)
        self.up = nn.ModuleList(_layer(width, 2 * width, gain=0.5) for _ in range(depth))
        self.down = nn.ModuleList(_layer(width, width, gain=0.15) for _ in range(depth))
        self.last = _layer(width, outputs, gain=0.0)
        self._room = _ROOM * width

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)[0]

    def value_and_rows(self, x: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """See `rows.value_and_rows`."""
        y, trace = self._run(x)
        rows = directions @ self.last.weight
        for up, down, u, shrink, a, gate, value in reversed(trace):
            slope = torch.lerp(gate, torch.ones_like(gate[:1]), torch.sigmoid(a))
            slopes = torch.stack([slope * value, gate], dim=1) * shrink[:, None].to(a.dtype)
            step = ((rows @ down)[:, :, None] * slopes[:, None]).flatten(2) @ up
            u = u[:, None].to(step.dtype)
            radial = (step * u).sum(dim=-1, keepdim=True)
            rows = torch.addcmul(rows + step, radial, u, value=-1 / self._room)
        return y, rows @ self.first.weight

    def _run(self, x: Tensor) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        h, trace = self.first(x).to(x.dtype), []  # The sum stays in full precision under autocast.
        for up, down in zip(self.up, self.down, strict=True):
            shrink = torch.rsqrt(1 + (h * h).sum(dim=-1, keepdim=True) / self._room)
            a, value = up(u := h * shrink).chunk(2, dim=-1)
            gate = nn.functional.silu(a)
            h = h + down(gate * value)
            trace.append((up.weight, down.weight, u, shrink, a, gate, value))
        return self.last(h), trace  # type: ignore[return-value]


def _layer(inputs: int, outputs: int, *, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer
