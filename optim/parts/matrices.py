"""What the directions that treat a weight matrix as a whole have in common."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..arguments import Group, check_choice
from ..engine.bundles import Bundle, State, packed
from ..engine.kernel import Coefficients, KernelOptions
from ..engine.passes import Update
from ..engine.stacks import Stack, Tile, matrix_shape
from ..ranks import refuse_sharded
from .directions import Adam

# The weights in one stack, which bounds the temporaries of a product.
_CPU_STACK, _ACCELERATOR_STACK = 1 << 20, 1 << 24


@dataclass(frozen=True)
class MatrixDirection(Adam):
    """Matrices and convolutions get a subclass's direction, and all other weights Adam's."""

    products: torch.dtype = field(default=torch.float32, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("products", self.products, (torch.float32, torch.bfloat16))

    def check(self, params: list[Tensor]) -> None:
        refuse_sharded(params, f"The direction {type(self).__name__}", "it needs whole matrices")

    def tile(self, group: Group, param: Tensor) -> Tile | None:
        """Return the shape of the parts of a matrix, or None for a weight that gets Adam's."""
        shape = matrix_shape(param)
        return None if shape is None else Tile(*shape)

    def members(
        self, group: Group, params: list[Tensor], state: Mapping[Tensor, State]
    ) -> Iterator[list[Tensor]]:
        tiles = {param: self.tile(group, param) for param in params}
        yield from super().members(group, [p for p in params if tiles[p] is None], state)
        matrices = [param for param in params if tiles[param] is not None]
        yield from packed(
            matrices, state, tiles.get, lambda p: _CPU_STACK if p.is_cpu else _ACCELERATOR_STACK
        )

    def bundle(
        self,
        index: int,
        group: Group,
        params: list[Tensor],
        states: list[State],
        kinds: Sequence[str],
    ) -> Bundle:
        if (tile := self.tile(group, params[0])) is None:
            return super().bundle(index, group, params, states, kinds)
        stack = Stack(index, params, states, kinds, tile)
        for kind, start in self._first_state(group, stack).items():
            stack.hold(kind, start)
        return stack

    def update(
        self,
        options: KernelOptions,
        c: Coefficients,
        group: Group,
        bundles: list[Any],
        diagonals: Mapping[Tensor, Tensor] | None,
        compiled: bool,
    ) -> Update:
        if isinstance(bundles[0], Stack):
            return self._stack_update(options, c, group, bundles, compiled)
        return super().update(options, c, group, bundles, diagonals, compiled)

    def precision(self, stack: Stack) -> torch.dtype:
        """Return the type of the matrix products. Weights in float64 keep theirs."""
        return self.products if stack.dtype == torch.float32 else stack.dtype

    def _first_state(self, group: Group, stack: Stack) -> dict[str, Tensor]:
        """Return each kind of state of one tile, as it starts."""
        return dict.fromkeys(stack.kinds, torch.zeros(stack.tile, device=stack.device))

    def _stack_update(
        self,
        options: KernelOptions,
        c: Coefficients,
        group: Group,
        stacks: list[Stack],
        compiled: bool,
    ) -> Update:
        raise NotImplementedError
