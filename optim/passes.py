"""The two passes of a step over its blocks, run eagerly in pieces or compiled."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernel
from .blocks import Block
from .compilation import CompiledKernel, can_compile
from .kernel import Arrays, Coefficients, Direction, Form
from .scalars import as_tensor

# Eager temporaries stay in a core's cache, or at least small beside an accelerator's memory.
_PIECE_PER_THREAD = 1 << 16
_ACCELERATOR_PIECE = 1 << 24
# Up to this many weights, an eager step keeps its directions rather than compute them twice.
_REMEMBERED_WEIGHTS = 1 << 21
# Compiled sums go row by row, because a loop of fixed length is much the tightest.
_ROW = 1 << 10
_SMALLEST_COMPILED = 4 * _ROW


class Job(NamedTuple):
    """A block with its gathered arrays. Like blocks share one dictionary of coefficients."""

    block: Block
    arrays: Arrays
    coefficients: Coefficients


class Passes:
    def __init__(self, form: Form, jobs: Sequence[Job], *, compiled: bool) -> None:
        self._form, self._jobs, self._compiled = form, jobs, compiled
        self._remember = sum(job.block.size for job in jobs) <= _REMEMBERED_WEIGHTS
        self._remembered: dict[Block, list[tuple[Arrays, Direction]]] = {}
        self._prepared: dict[int, tuple[CompiledKernel, tuple[str, ...], Tensor]] = {}

    def measure(self) -> Iterator[tuple[Block, list[Tensor]]]:
        """Yield the sums of `kernel.summands` over the pieces of each block."""
        form = self._form
        for job in self._jobs:
            block, arrays, c = job
            if (sums := self._try_compiled(_compiled_sums, job)) is not None:
                yield block, sums
                continue
            for piece in _pieces(arrays):
                along = _direction_to_measure(form, c, piece)
                if self._remember and along is not None:
                    self._remembered.setdefault(block, []).append((piece, along))
                yield block, [terms.sum() for terms in kernel.summands(form, c, piece, along)]

    def move(self) -> None:
        """Write the update. Backwards, since what was measured last is still in the cache."""
        form = self._form
        self._prepared.clear()
        for job in reversed(self._jobs):
            block, arrays, c = job
            if block in self._remembered:
                for piece, along in self._remembered.pop(block):
                    kernel.move(form, c, piece, along)
            elif self._try_compiled(_compiled_move, job) is None:
                for piece in _pieces(arrays):
                    kernel.move(form, c, piece, kernel.direction(form, c, piece))
            block.scatter(arrays)

    def _try_compiled(self, function: Callable[..., Any], job: Job) -> list[Tensor] | None:
        block, arrays, c = job
        if not (self._compiled and block.size >= _SMALLEST_COMPILED and can_compile(block.device)):
            return None
        if id(c) not in self._prepared:
            names = tuple(c)
            values = torch.stack([as_tensor(v, block.dtype, block.device) for v in c.values()])
            variant = self._form, names, tuple(a if a is None else a.dtype for a in arrays)
            self._prepared[id(c)] = (
                CompiledKernel.of(function, variant, block.device),
                names,
                values,
            )
        compiled, names, values = self._prepared[id(c)]
        return compiled(self._form, names, values, arrays)


def _direction_to_measure(form: Form, c: Coefficients, arrays: Arrays) -> Direction | None:
    return None if form.step_size == "constant" else kernel.direction(form, c, arrays)


def _compiled_sums(
    form: Form, names: tuple[str, ...], values: Tensor, arrays: Arrays
) -> list[Tensor]:
    c = {name: values[index] for index, name in enumerate(names)}
    # One row too few, so that the rest is never empty and one compilation serves all sizes.
    rows = arrays.weights.shape[0] // _ROW - 1
    head = arrays.map(lambda array: array[: rows * _ROW].view(rows, _ROW))
    rest = arrays.map(lambda array: array[rows * _ROW :])
    terms = [kernel.summands(form, c, a, _direction_to_measure(form, c, a)) for a in (head, rest)]
    return [many.sum(1).sum() + few.sum() for many, few in zip(*terms, strict=True)]


def _compiled_move(
    form: Form, names: tuple[str, ...], values: Tensor, arrays: Arrays
) -> list[Tensor]:
    c = {name: values[index] for index, name in enumerate(names)}
    kernel.move(form, c, arrays, kernel.direction(form, c, arrays))
    return []


def _pieces(arrays: Arrays) -> list[Arrays]:
    on_cpu = arrays.weights.is_cpu
    length = _PIECE_PER_THREAD * torch.get_num_threads() if on_cpu else _ACCELERATOR_PIECE
    if arrays.weights.numel() <= length:
        return [arrays]
    count = -(-arrays.weights.numel() // length)
    split = [[None] * count if array is None else array.split(length) for array in arrays]
    return [Arrays(*piece) for piece in zip(*split, strict=True)]
