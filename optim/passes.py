"""The two passes of a step over one block, run eagerly in pieces or compiled."""

import torch
from torch import Tensor

from . import kernel
from .compilation import SMALLEST_COMPILED, call_compiled, can_compile
from .kernel import Arrays, Coefficients, Direction, Form
from .scalars import as_tensor

# Eager temporaries stay in a core's cache, or at least small beside an accelerator's memory.
_PIECE_PER_THREAD = 1 << 16
_ACCELERATOR_PIECE = 1 << 24
# One core reads memory faster from several places at once than from one.
_LANES = 4


class Passes:
    """One block's share of one step. `remember` keeps the directions between the passes."""

    def __init__(self, form: Form, arrays: Arrays, *, compiled: bool, remember: bool) -> None:
        self.form, self.arrays = form, arrays
        self._device = arrays.weights.device
        self._compiled = compiled and arrays.weights.numel() >= SMALLEST_COMPILED
        self._remember = remember
        self._remembered: list[tuple[Arrays, Direction]] = []

    def measure(self, c: Coefficients) -> list[list[Tensor]]:
        """Return the sums of `kernel.summands`, for each of some pieces that make up the block."""
        sums, rest = [], self.arrays
        if self._compiled and can_compile(self._device):
            lanes = _LANES if self._device.type == "cpu" else 1
            size = rest.weights.numel()
            even = size - size % lanes
            head = rest if even == size else _slice(rest, 0, even)
            rows = Arrays(*(a if a is None else a.view(lanes, -1).detach() for a in head))  # type: ignore[arg-type]
            done, result = self._call(_measure_lanes, c, rows, lanes)
            if done:
                if even == size:
                    return [result]
                sums, rest = [result], _slice(rest, even, size)
        for piece in _pieces(rest):
            along = _direction_to_measure(self.form, c, piece)
            sums.append([terms.sum() for terms in kernel.summands(self.form, c, piece, along)])
            if self._remember and along is not None and rest is self.arrays:
                self._remembered.append((piece, along))
        return sums

    def move(self, c: Coefficients) -> None:
        if self._remembered:
            for piece, along in self._remembered:
                kernel.move(self.form, c, piece, along)
        elif not (
            self._compiled and can_compile(self._device) and self._call(_move, c, self.arrays)[0]
        ):
            for piece in _pieces(self.arrays):
                _move(self.form, c, piece)

    def _call(self, function, c: Coefficients, arrays: Arrays, *rest):
        dtype = kernel.working_dtype(arrays.weights.dtype)
        tensors = {name: as_tensor(value, dtype, self._device) for name, value in c.items()}
        variant = self.form, tuple(c), tuple(a if a is None else a.dtype for a in arrays)
        return call_compiled(function, variant, self._device, self.form, tensors, arrays, *rest)


def _direction_to_measure(form: Form, c: Coefficients, arrays: Arrays) -> Direction | None:
    return None if form.step_size == "constant" else kernel.direction(form, c, arrays)


def _measure_lanes(form: Form, c: Coefficients, rows: Arrays, lanes: int) -> list[Tensor]:
    terms = []
    for lane in range(lanes):
        row = Arrays(*[a if a is None else a[lane] for a in rows])  # type: ignore[arg-type]
        terms.append(kernel.summands(form, c, row, _direction_to_measure(form, c, row)))
    return [sum(kind[1:], kind[0]).sum() for kind in zip(*terms, strict=True)]


def _move(form: Form, c: Coefficients, arrays: Arrays) -> None:
    kernel.move(form, c, arrays, kernel.direction(form, c, arrays))


def _slice(arrays: Arrays, start: int, stop: int) -> Arrays:
    return Arrays(*(a if a is None else a[start:stop] for a in arrays))  # type: ignore[arg-type]


def _pieces(arrays: Arrays) -> list[Arrays]:
    size = arrays.weights.numel()
    on_cpu = arrays.weights.is_cpu
    length = _PIECE_PER_THREAD * torch.get_num_threads() if on_cpu else _ACCELERATOR_PIECE
    if size <= length:
        return [arrays]
    return [_slice(arrays, start, start + length) for start in range(0, size, length)]
