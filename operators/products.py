"""Batches of Jacobians on a CPU, where moving memory costs as much as multiplying."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

_ROWS_AT_ONCE = 640  # For each thread: about what its cache holds of a layer's rows.
_ARRAY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def is_plain(z: Tensor) -> bool:
    """Whether z is an ordinary CPU tensor, on which nothing records or transforms operations."""
    return (
        z.device.type == "cpu"
        and z.dtype in _ARRAY_TYPES
        and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())
        and type(z) is Tensor
        and not torch._C._are_functorch_transforms_active()
        and forward_ad.unpack_dual(z).tangent is None
    )


def in_pieces(
    rows_of: Callable[[Tensor], tuple[Tensor, Tensor]], z: Tensor, encoder: Tensor, outputs: int
) -> tuple[Tensor, Tensor]:
    """Return y and `rows @ encoder.T`, where `y, rows = rows_of(z)` with `outputs` rows a sample.

    A few samples at a time keep the layers' rows in the cache. The result is written in place, to
    memory from numpy, which asks for huge pages: touching small ones would take longer than the
    product.
    """
    shape = (len(z), outputs, len(encoder))
    jacobians = torch.from_numpy(np.empty(shape, _ARRAY_TYPES[z.dtype]))
    count, values = max(1, _ROWS_AT_ONCE * torch.get_num_threads() // outputs), []
    for piece, result in zip(z.split(count), jacobians.split(count), strict=True):
        y, rows = rows_of(piece)
        torch.mm(rows.flatten(0, 1), encoder.T, out=result.flatten(0, 1))
        values.append(y)
    return torch.cat(values), jacobians
