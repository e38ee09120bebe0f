"""The two passes of a step over blocks that share their coefficients, eager or compiled."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from . import compilation, kernel
from .blocks import Block
from .kernel import Arrays, Coefficients, KernelOptions, Preconditioned
from .scalars import Scalar

# Eager temporaries stay in a core's cache, or at least small beside an accelerator's memory.
_PIECE_PER_THREAD = 1 << 16
_ACCELERATOR_PIECE = 1 << 24
# Up to this many weights, an eager step keeps its directions rather than compute them twice.
_REMEMBERED_WEIGHTS = 1 << 21


class Update(Protocol):
    """One step of some weights that share their coefficients."""

    coefficients: Coefficients

    def measure(self) -> Iterator[list[Scalar]]:
        """Yield parts of the sums that the step size needs, and change nothing."""

    def move(self) -> None:
        """Write the weights and the state."""


class Passes:
    """Both passes over some flat arrays. Whatever cannot be compiled runs eagerly."""

    def __init__(
        self,
        options: KernelOptions,
        coefficients: Coefficients,
        gathered: list[Arrays],
        compiled: bool,
    ) -> None:
        self.coefficients, self.gathered = coefficients, gathered
        self._options, self._compiled, self._device = options, compiled, gathered[0].weights.device
        self._remembered: list[tuple[Arrays, Preconditioned]] = []

    def measure(self) -> Iterator[list[Scalar]]:
        """Yield the sums of `kernel.summands` over parts of the weights."""
        options, c = self._options, self.coefficients
        if (sums := self._run_compiled(kernel.first_pass)) is not None:
            yield sums
            return
        remember = sum(arrays.weights.numel() for arrays in self.gathered) <= _REMEMBERED_WEIGHTS
        for piece in self._pieces():
            along = kernel.direction_to_measure(options, c, piece)
            if remember and along is not None:
                self._remembered.append((piece, along))
            yield [terms.sum() for terms in kernel.summands(options, c, piece, along)]

    def move(self) -> None:
        """Write the update."""
        options, c = self._options, self.coefficients
        if self._remembered:
            for piece, along in self._remembered:
                kernel.move(options, c, piece, along)
        elif self._run_compiled(kernel.second_pass) is None:
            for piece in self._pieces():
                kernel.second_pass(options, c, piece)

    def _run_compiled(self, function: kernel.Pass) -> list[Scalar] | None:
        if not (self._compiled and compilation.can_compile(self._device)):
            return None
        return compilation.run(function, self._options, self.coefficients, self.gathered)

    def _pieces(self) -> Iterator[Arrays]:
        on_cpu = self._device.type == "cpu"
        length = _PIECE_PER_THREAD * torch.get_num_threads() if on_cpu else _ACCELERATOR_PIECE
        for arrays in self.gathered:
            count = -(-arrays.weights.numel() // length)
            if count <= 1:
                yield arrays
                continue
            split = [[None] * count if array is None else array.split(length) for array in arrays]
            yield from (Arrays(*piece) for piece in zip(*split, strict=True))


class BlockUpdate(Passes):
    """A step along an elementwise direction."""

    def __init__(
        self,
        options: KernelOptions,
        coefficients: Coefficients,
        blocks: list[Block],
        diagonals: Mapping[Tensor, Tensor] | None,
        compiled: bool,
    ) -> None:
        super().__init__(options, coefficients, [b.gather(diagonals) for b in blocks], compiled)
        self._blocks = blocks

    def move(self) -> None:
        super().move()
        for block, arrays in zip(self._blocks, self.gathered, strict=True):
            block.scatter(arrays)
