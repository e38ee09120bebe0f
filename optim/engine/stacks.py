"""Weights as matrices, cut into tiles and stacked, so that one batched product serves many."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import torch_private
from .bundles import Bundle, State
from .kernel import Arrays, Coefficients, KernelOptions, pull
from .passes import Passes


def matrix_shape(param: Tensor) -> tuple[int, int] | None:
    """Return the sides of a weight as a real matrix, or None if it is only a vector.

    The first axis gives the rows and all others the columns, as for a convolution.
    """
    if param.ndim < 2:
        return None
    rows, columns = param.shape[0], math.prod(param.shape[1:])
    return (rows, columns * (1 + param.is_complex())) if min(rows, columns) > 1 else None


class Tile(NamedTuple):
    """The shape of the equal parts into which a matrix is cut."""

    rows: int
    columns: int

    def cut(self, tensor: Tensor) -> Tensor:
        """Return a weight or its gradient as (tiles, rows, columns)."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        grid = tensor.reshape(len(tensor) // self.rows, self.rows, -1, self.columns)
        return grid.transpose(1, 2).reshape(-1, *self)

    def join(self, tiles: Tensor, like: Tensor) -> Tensor:
        """Undo `cut`."""
        grid = tiles.view(len(like) // self.rows, -1, *self).transpose(1, 2)
        if like.is_complex():
            return torch.view_as_complex(grid.reshape(*like.shape, 2))
        return grid.reshape(like.shape)


class Stack(Bundle):
    """Matrices of one group whose tiles have one shape. Their state is kept in tiles."""

    def __init__(
        self,
        group: int,
        params: list[Tensor],
        states: list[State],
        kinds: Sequence[str],
        tile: Tile,
    ) -> None:
        super().__init__(group, params, states, kinds)
        self.tile = tile
        self._counts = [p.numel() * (1 + p.is_complex()) // math.prod(tile) for p in params]
        self.size = sum(self._counts) * math.prod(tile)
        self.held: dict[str, Tensor] = {}
        """Each kind of state, for all tiles."""

    def hold(self, kind: str, start: Tensor) -> None:
        """Gather one kind of state. A tile that has none yet gets `start`."""
        self.held[kind] = start.to(self.dtype).repeat(sum(self._counts), 1, 1)
        views = self.held[kind].split(self._counts)
        for param, state, view in zip(self.params, self.states, views, strict=True):
            if kind in state:
                view.copy_(state[kind])
            elif kind == "origin":
                view.copy_(self.tile.cut(param.detach()))
            state[kind] = view
        self._remember_views(list(self.held))

    def flat(self, kind: str) -> Tensor | None:
        return self.held[kind].view(-1) if kind in self.held else None

    def gradients(self) -> Tensor:
        return self._gather([param.grad for param in self.params])

    def weights(self) -> Tensor:
        return self._gather(self.params)

    def pull(self, gradients: Tensor) -> Tensor:
        """Return <g, x0 - x>."""
        return pull(gradients, self.held["origin"], self.weights()).sum()

    def move(self, directions: Tensor, c: Coefficients, compiled: bool) -> None:
        """Apply the step size, the heavy ball and the decay to finished directions."""
        weights = self.weights()
        arrays = Arrays(
            weights.view(-1), directions.reshape(-1), displacement=self.flat("displacement")
        )
        names: tuple[str, ...] = "momentum", "size", "decay", "healthy"
        needed = {name: c[name] for name in names if name in c}
        Passes(KernelOptions(), needed, [arrays], compiled).move()
        parts = zip(weights.split(self._counts), self.params, strict=True)
        torch_private.copy_each(self.params, [self.tile.join(part, p) for part, p in parts])

    def _gather(self, tensors: Sequence[Tensor | None]) -> Tensor:
        return torch.cat([self.tile.cut(tensor) for tensor in tensors if tensor is not None])
