"""Passes on the CPU: one C call over all tensors, built in a fraction of a second.

`torch.compile` needs many seconds for the same loops, and its calls cost too much for a step to
come near fused AdamW's time.
"""

import array
import ctypes
import functools
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from ..blocks import Block, Kinship, Places
from ..kernel import Arrays, Coefficients, Form, Pass
from .building import build
from .loop import CHUNK
from .translation import C_TYPES, Dtypes, c_source

# In updates of one weight: the cost of compiling, and what an eager step costs at any size.
_COMPILATION_COST = 1 << 26
_STEP_COST = 1 << 14
_PLAIN = {Tensor, torch.nn.Parameter}
_grad, _kind, _shape = attrgetter("grad"), attrgetter("dtype", "is_cpu"), attrgetter("shape")


def worth_compiling(weights: int, steps_taken: int) -> bool:
    """Return whether the eager steps so far have cost about as much as the compiler will.

    No clock is read, so a resumed run switches at the same step, and rounds in the same way.
    """
    return (weights + _STEP_COST) * steps_taken >= _COMPILATION_COST


class Table:
    """The length and the addresses of each run of weights, valid during one step.

    A parameter is updated where it lies if its gradient and state are laid out like it. Other
    blocks are gathered first.
    """

    def __init__(self, kinship: Kinship, diagonals: Mapping[Tensor, Tensor] | None) -> None:
        first = kinship.first
        param: Any = first.params[0]
        self._dtypes: Dtypes = (
            param.dtype.to_real(),
            param.grad.dtype.to_real(),
            None if diagonals is None else first.dtype,
            *(first.dtype if kind in first.flat else None for kind in Arrays._fields[3:]),
        )
        self._diagonals, self._weights = diagonals, kinship.size
        self._columns: list[list[int]] = [[] for dtype in self._dtypes if dtype is not None]
        self._lengths: list[int] = []
        self._in_place: list[Tensor] = []
        self._gathered: list[tuple[Block, Arrays]] = []

    @classmethod
    def of(cls, kinship: Kinship, diagonals: Mapping[Tensor, Tensor] | None) -> Self | None:
        """Return the table, or None if the blocks hold something other than plain memory."""
        table = cls(kinship, diagonals)
        complete = {*table._dtypes} <= {*C_TYPES, None} and (
            table._add_in_place(kinship.places)
            or all(table._add_in_place(b.places) or table._add_gathered(b) for b in kinship.blocks)
        )
        return table if complete else None

    def run(self, function: Pass, form: Form, c: Coefficients) -> list[float] | None:
        """Return the pass's sums, or None, having written nothing, if it cannot be compiled."""
        loop, count = _loop(function, form, tuple(c), self._dtypes)
        if loop is None:
            return None
        rows, entries = len(self._lengths), array.array("Q", self._lengths)
        for column in self._columns:
            entries.fromlist(column)
        values = array.array("d", c.values())
        sums = array.array("d", bytes(8 * count * (self._weights // CHUNK + rows + 1)))
        threads = min(torch.get_num_threads(), self._weights // CHUNK + 1)
        loop(rows, self._weights, threads, *(a.buffer_info()[0] for a in (entries, values, sums)))
        return sums[:count].tolist()

    def finish(self) -> None:
        """Hand the written weights back to torch."""
        torch.autograd.graph.increment_version(self._in_place)
        for block, arrays in self._gathered:
            torch.autograd.graph.increment_version(arrays.weights)
            block.scatter(arrays)

    def _add_in_place(self, places: Places | None) -> bool:
        if places is None:
            return False
        params, shapes, strides, states = places
        given = [params, list(map(_grad, params))]
        if self._diagonals is not None:
            given.append([self._diagonals[param] for param in params])
        if not self._add(given, states, shapes, strides):
            return False
        self._in_place += params
        return True

    def _add_gathered(self, block: Block) -> bool:
        arrays = block.gather(self._diagonals)
        self._gathered.append((block, arrays))
        given = [[tensor] for tensor in arrays[:3] if tensor is not None]
        states = [[flat] for flat in block.flat.values()]
        return not block.size or self._add(given, states, [torch.Size([block.size])], [(1,)])

    def _add(
        self,
        given: list[list[Tensor]],
        states: list[list[Tensor]],
        shapes: list[torch.Size],
        strides: list[tuple[int, ...]],
    ) -> bool:
        """Add a row for each shape, if the tensors that the user can change are as expected.

        The loops are maps, because over many small tensors they are much of a step's time.
        """
        for tensors, dtype in zip(given, self._dtypes, strict=False):
            if not (
                set(map(type, tensors)) <= _PLAIN
                and set(map(_kind, tensors)) == {(dtype, True)}
                and list(map(_shape, tensors)) == shapes
                and list(map(Tensor.stride, tensors)) == strides
            ):
                return False
        columns = [list(map(Tensor.data_ptr, tensors)) for tensors in given + states]
        if not all(map(all, columns)):
            return False
        self._lengths += map(torch.Size.numel, shapes)
        for column, addresses in zip(self._columns, columns, strict=True):
            column += addresses
        return True


@functools.cache
def _loop(function: Pass, form: Form, names: tuple[str, ...], dtypes: Dtypes) -> tuple[Any, int]:
    """Return the C function, or None, and the number of its sums."""
    source, count = c_source(function, form, names, dtypes)
    library = build(source)
    if library is None:
        return None, count
    library.run.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 3
    library.run.restype = None
    return library.run, count
