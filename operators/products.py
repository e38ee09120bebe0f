"""Batches of Jacobians on a CPU, where moving memory costs as much as multiplying."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS = 256
_ROWS_AT_ONCE = 1600  # For each thread: about what its cache holds of a layer's rows.
_COLUMNS_AT_ONCE = 512
_PRIVATE_OPERATIONS = "_reorder_linear_weight", "_linear_pointwise"  # A release may drop them.


def gains_from_pieces(z: Tensor, rows: int) -> bool:
    """Whether there are many float32 rows on a CPU, and nothing records or transforms them."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())
        and _is_plain(z)
        and len(z) * rows >= _FEWEST_ROWS
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in _PRIVATE_OPERATIONS)
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and forward_ad.unpack_dual(z).tangent is None
    )


def in_pieces(
    rows_of: Callable[[Tensor], tuple[Tensor, Tensor]], z: Tensor, encoder: Tensor, outputs: int
) -> tuple[Tensor, Tensor]:
    """Return y and `rows @ encoder.T`, where `y, rows = rows_of(z)` with `outputs` rows a sample.

    A few samples and columns at a time stay in the cache. The result's memory comes from numpy,
    which asks for huge pages: touching small ones for the first time takes three times as long.
    """
    jacobians = torch.from_numpy(np.empty((len(z), outputs, len(encoder)), np.float32))
    count, values = max(1, _ROWS_AT_ONCE * torch.get_num_threads() // outputs), []
    pack = torch.ops.mkldnn._reorder_linear_weight
    blocks = [pack(block, count * outputs) for block in encoder.split(_COLUMNS_AT_ONCE)]
    for piece, result in zip(z.split(count), jacobians.split(count), strict=True):
        with _OneDnnProducts():
            y, rows = rows_of(piece)
        for block, columns in zip(blocks, result.split(_COLUMNS_AT_ONCE, dim=2), strict=True):
            columns.copy_(_linear(rows, block))
        values.append(y)
    return torch.cat(values), jacobians


class _OneDnnProducts(TorchFunctionMode):
    """Sends `rows @ matrix` to oneDNN, which on AMD processors is quicker than torch's choice."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.matmul, Tensor.__matmul__) and not torch.is_grad_enabled():
            rows, matrix = args
            if rows.ndim == 3 and matrix.ndim == 2 and _is_plain(rows) and _is_plain(matrix):
                return _linear(rows, matrix.T)
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.device.type == "cpu" and tensor.dtype == torch.float32


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
