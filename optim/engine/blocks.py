"""Flat views of parameters, so that one kernel serves every shape and many small tensors at once.

A large parameter is a block of its own and is updated in place. Small ones are packed: gathered,
updated together and written back. A block's state is one flat tensor for each kind, of which
`optimizer.state` holds views in the shapes of the parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ranks import is_sharded, local_part, shard_count, whole_from_part
from . import torch_private
from .bundles import Bundle, State, packed
from .kernel import Arrays
from .memory import flat_zeros

# Sizes in weights: from which a parameter stands alone, and up to which a pack grows.
_CPU_SIZES = (1 << 15, 1 << 16)
_ACCELERATOR_SIZES = (1 << 21, 1 << 24)


class Block(Bundle):
    """Parameters of one group that share their type, device, sharding and step counts."""

    def __init__(
        self, group: int, params: list[Tensor], states: list[State], kinds: Sequence[str]
    ) -> None:
        super().__init__(group, params, states, kinds)
        self._sharded, self._complex = is_sharded(params[0]), params[0].is_complex()
        self.shards = shard_count(params[0]) if self._sharded else 1
        parts = self._real_parts(params)
        self.size = sum(part.numel() for part in parts)
        self._order = _memory_order(parts[0]) if len(parts) == 1 else None
        self._in_order = parts[0].is_contiguous()
        self.flat = {kind: self._adopt(kind, parts) for kind in kinds}
        """Each kind of state, in the order of `Arrays`."""
        self._remember_views(kinds)

    def gather(self, diagonals: Mapping[Tensor, Tensor] | None) -> Arrays:
        return Arrays(
            self._flatten(self.params),
            self._flatten([p.grad for p in self.params]),
            None if diagonals is None else self._flatten([diagonals[p] for p in self.params]),
            **self.flat,
        )

    def scatter(self, arrays: Arrays) -> None:
        """Write gathered weights back to the parameters."""
        if self._order is None:
            parts = self._real_parts(self.params)
            torch_private.copy_each(parts, self._unflatten(arrays.weights, parts))

    def _real_parts(self, tensors: list[Any]) -> list[Tensor]:
        if self._sharded:
            tensors = [local_part(t, p) for t, p in zip(tensors, self.params, strict=True)]
        if self._complex:
            tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        return tensors

    def _flatten(self, tensors: list[Any]) -> Tensor:
        parts = self._real_parts(tensors)
        if self._order is None:
            return torch_private.join(parts).detach()
        part = parts[0] if self._in_order else parts[0].permute(self._order)
        return part.detach().resolve_neg().contiguous().view(-1)

    def _unflatten(self, flat: Tensor, parts: list[Tensor]) -> list[Tensor]:
        if self._order is not None:
            return [flat.as_strided(parts[0].shape, parts[0].stride())]
        views = torch_private.split(flat, parts)
        if all(map(Tensor.numel, parts)):
            return views
        return [view.view(part.shape) for view, part in zip(views, parts, strict=True)]

    def _adopt(self, kind: str, parts: list[Tensor]) -> Tensor:
        """Move this kind of state into one flat tensor, from its start if there is none yet."""
        flat = flat_zeros(self.size, self.dtype, self.device)
        views = self._unflatten(flat, parts)
        for param, state, view in zip(self.params, self.states, views, strict=True):
            if self._complex:
                view = torch.view_as_complex(view)
            if self._sharded:
                view = whole_from_part(view, param)
            if kind in state or kind == "origin":
                view.copy_(state.get(kind, param.detach()))
            state[kind] = view
        return flat


def block_members(params: list[Tensor], state: Mapping[Tensor, State]) -> Iterator[list[Tensor]]:
    """Split a group's parameters into blocks, in a way that their order and counts determine."""

    def room(param: Tensor) -> int:
        alone, limit = _CPU_SIZES if param.device.type == "cpu" else _ACCELERATOR_SIZES
        return 0 if param.numel() >= alone else limit

    return packed(params, state, lambda p: is_sharded(p) and shard_count(p), room)


def _memory_order(tensor: Tensor) -> list[int] | None:
    """Return the permutation that makes this tensor contiguous, if there is one."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None
