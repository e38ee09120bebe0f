"""Flat views of parameters, so that one kernel serves every shape and many small tensors at once.

A large parameter is a block of its own and is updated in place. Small ones are packed: gathered,
updated together and written back. A block's state is one flat tensor for each kind, of which
`optimizer.state` holds views in the shapes of the parameters.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .kernel import Arrays, working_dtype
from .memory import flat_zeros
from .ranks import is_sharded, local_part, shard_count, whole_from_part

State = dict[str, Any]

# Sizes in weights: from which a parameter stands alone, and up to which a pack grows.
_CPU_SIZES = (1 << 15, 1 << 16)
_ACCELERATOR_SIZES = (1 << 21, 1 << 24)


class Block:
    """Parameters of one group that share their type, device, sharding and step counts."""

    def __init__(
        self, group: int, params: list[Tensor], states: list[State], kinds: Sequence[str]
    ) -> None:
        first = params[0]
        self.group, self.params, self.states = group, params, states
        self.device, self.dtype = first.device, working_dtype(first.dtype)
        self._sharded, self._complex = is_sharded(first), first.is_complex()
        self.shards = shard_count(first) if self._sharded else 1
        parts = self._real_parts(params)
        self.size = sum(part.numel() for part in parts)
        self._order = _memory_order(parts[0]) if len(parts) == 1 else None
        self._in_order = parts[0].is_contiguous()
        self.key = tuple(map(id, params))
        self._description = _describe(first)
        self.flat = {kind: self._adopt(kind, parts) for kind in kinds}
        """Each kind of state, in the order of `Arrays`."""
        self._holders = [state for _ in kinds for state in states]
        self._kinds = [kind for kind in kinds for _ in states]
        self._views = list(map(dict.get, self._holders, self._kinds, strict=False))

    def is_current(self, state: Mapping[Tensor, State]) -> bool:
        """Return whether nobody has moved the parameters or replaced their state."""
        return (
            _describe(self.params[0]) == self._description
            and all(map(is_, map(state.get, self.params), self.states, strict=False))
            and all(
                map(
                    is_,
                    map(dict.get, self._holders, self._kinds, strict=False),
                    self._views,
                    strict=False,
                )
            )
        )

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
            torch._foreach_copy_(parts, self._unflatten(arrays.weights, parts))

    def _real_parts(self, tensors: list[Any]) -> list[Tensor]:
        if self._sharded:
            tensors = [local_part(t, p) for t, p in zip(tensors, self.params, strict=True)]
        if self._complex:
            tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        return tensors

    def _flatten(self, tensors: list[Any]) -> Tensor:
        parts = self._real_parts(tensors)
        if self._order is None:
            return _flatten_dense_tensors(parts).detach()
        part = parts[0] if self._in_order else parts[0].permute(self._order)
        return part.contiguous().view(-1).detach()

    def _unflatten(self, flat: Tensor, parts: list[Tensor]) -> list[Tensor]:
        if self._order is not None:
            return [flat.as_strided(parts[0].shape, parts[0].stride())]
        views = _unflatten_dense_tensors(flat, parts)
        if all(map(Tensor.numel, parts)):
            return views
        return [view.view(part.shape) for view, part in zip(views, parts, strict=True)]

    def _adopt(self, kind: str, parts: list[Tensor]) -> Tensor:
        """Move this kind of state into one flat tensor, from zero where there is none yet."""
        flat = flat_zeros(self.size, self.dtype, self.device)
        views = self._unflatten(flat, parts)
        for param, state, view in zip(self.params, self.states, views, strict=True):
            if self._complex:
                view = torch.view_as_complex(view)
            if self._sharded:
                view = whole_from_part(view, param)
            if kind in state:
                view.copy_(state[kind])
            state[kind] = view
        return flat


class Kinship:
    """Blocks that have the same coefficients."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks, self.first = blocks, blocks[0]
        self.size = sum(block.size for block in blocks)


def by_kinship(blocks: list[Block]) -> list[Kinship]:
    alike: dict[Hashable, list[Block]] = defaultdict(list)
    for block in blocks:
        counts = block.states[0]["step"], block.states[0]["samples"]
        alike[block.group, block.params[0].dtype, block.device, block.shards, counts].append(block)
    return [Kinship(members) for members in alike.values()]


def make_blocks(
    group: int,
    params: list[Tensor],
    state: Mapping[Tensor, State],
    kinds: Sequence[str],
    earlier: dict[tuple[int, ...], Block],
) -> Iterator[Block]:
    """Split a group's parameters into blocks, in a way that their order and counts determine.

    A block is taken out of `earlier`, by its `key`, if it still serves.
    """
    for members in _partition(params, state):
        block = earlier.pop(tuple(map(id, members)), None)
        serves = block is not None and (block.group, list(block.flat)) == (group, list(kinds))
        if block is None or not (serves and block.is_current(state)):
            block = Block(group, members, [state[param] for param in members], kinds)
        yield block


def _partition(params: list[Tensor], state: Mapping[Tensor, State]) -> Iterator[list[Tensor]]:
    alike: dict[tuple[Any, ...], list[list[Tensor]]] = defaultdict(lambda: [[]])
    filled: dict[tuple[Any, ...], int] = defaultdict(int)
    for param in params:
        alone, limit = _CPU_SIZES if param.device.type == "cpu" else _ACCELERATOR_SIZES
        if param.numel() >= alone:
            yield [param]
            continue
        counts = state[param]["step"], state[param]["samples"]
        key = (param.dtype, param.device, is_sharded(param) and shard_count(param), counts)
        if filled[key] + param.numel() > limit:
            alike[key].append([])
            filled[key] = 0
        alike[key][-1].append(param)
        filled[key] += param.numel()
    for packs in alike.values():
        yield from packs


def _describe(param: Tensor) -> tuple[Any, ...]:
    return param.dtype, param.device, param.shape, param.stride()


def _memory_order(tensor: Tensor) -> list[int] | None:
    """Return the permutation that makes this tensor contiguous, if there is one."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None
