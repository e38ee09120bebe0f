"""The two passes of a step over blocks that share their coefficients, eager or compiled."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from . import compilation, kernel
from .blocks import Kinship
from .kernel import Arrays, Coefficients, Direction, Form
from .scalars import Scalar

# Eager temporaries stay in a core's cache, or at least small beside an accelerator's memory.
_PIECE_PER_THREAD = 1 << 16
_ACCELERATOR_PIECE = 1 << 24
# Up to this many weights, an eager step keeps its directions rather than compute them twice.
_REMEMBERED_WEIGHTS = 1 << 21


class Passes:
    """One step of blocks of one kinship. Whatever cannot be compiled runs eagerly."""

    def __init__(
        self,
        form: Form,
        kinship: Kinship,
        coefficients: Coefficients,
        diagonals: Mapping[Tensor, Tensor] | None,
        *,
        compiled: bool,
    ) -> None:
        self.kinship, self.coefficients = kinship, coefficients
        self._form = form
        self.gathered = [block.gather(diagonals) for block in kinship.blocks]
        self._compiled = compiled and compilation.can_compile(kinship.first.device)
        self._remembered: list[tuple[Arrays, Direction]] = []

    def measure(self) -> Iterator[list[Scalar]]:
        """Yield the sums of `kernel.summands` over parts of the weights."""
        form, c = self._form, self.coefficients
        if self._compiled:
            yield compilation.run(kernel.first_pass, form, c, self.gathered)
            return
        remember = self.kinship.size <= _REMEMBERED_WEIGHTS
        for piece in self._pieces():
            along = kernel.direction_to_measure(form, c, piece)
            if remember and along is not None:
                self._remembered.append((piece, along))
            yield [terms.sum() for terms in kernel.summands(form, c, piece, along)]

    def move(self) -> None:
        """Write the update."""
        form, c = self._form, self.coefficients
        if self._remembered:
            for piece, along in self._remembered:
                kernel.move(form, c, piece, along)
        elif self._compiled:
            # Backwards, since what was measured last may still be in the cache.
            compilation.run(kernel.second_pass, form, c, self.gathered[::-1])
        else:
            for piece in self._pieces():
                kernel.second_pass(form, c, piece)
        for block, arrays in zip(self.kinship.blocks, self.gathered, strict=True):
            block.scatter(arrays)

    def _pieces(self) -> Iterator[Arrays]:
        on_cpu = self.kinship.first.device.type == "cpu"
        length = _PIECE_PER_THREAD * torch.get_num_threads() if on_cpu else _ACCELERATOR_PIECE
        for arrays in self.gathered:
            count = -(-arrays.weights.numel() // length)
            if count <= 1:
                yield arrays
                continue
            split = [[None] * count if array is None else array.split(length) for array in arrays]
            yield from (Arrays(*piece) for piece in zip(*split, strict=True))
