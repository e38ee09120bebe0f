"""Allocates state where a step can stream through it fastest."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21


def flat_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a zero vector, in huge pages if it is large and Linux offers them."""
    length = size * dtype.itemsize
    if device.type != "cpu" or length < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=dtype, device=device)
    # The spare page leaves room to align, and takes no memory since it is never touched.
    memory = mmap.mmap(-1, length + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, length - length % _HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=size, offset=start).zero_()
