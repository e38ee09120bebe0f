"""Dense Hessians by automatic differentiation."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..engine.kernel import working_dtype
from ..engine.scalars import Scalar
from .graph import GradientGraph

_ROWS_AT_ONCE = 32
# The average, the new estimate, a shifted copy, and an eigendecomposition with its workspace.
_MATRICES = 6


def real_size(tensor: Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def flatten(tensors: Sequence[Tensor], dtype: torch.dtype, leading: int = 0) -> Tensor:
    """Join tensors into one real vector, keeping their first `leading` dimensions."""
    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    rows = [t.reshape(*t.shape[:leading], t.shape[leading:].numel()) for t in real]
    return torch.cat([row.to(rows[0].device, dtype) for row in rows], dim=-1)


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo `flatten`."""
    tensors = []
    for part, model in zip(vector.split([real_size(t) for t in like], -1), like, strict=True):
        if model.is_complex():
            part = torch.complex(part[..., 0::2], part[..., 1::2])
        tensors.append(part.reshape((*vector.shape[:-1], *model.shape)).to(model))
    return tensors


def widest_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return max((working_dtype(t.dtype) for t in tensors), key=lambda dtype: dtype.itemsize)


def dense_hessian(graph: GradientGraph, params: Sequence[Tensor]) -> Tensor:
    """Return the Hessian in the flattened parameters, and free the graph."""
    size, dtype, device = sum(map(real_size, params)), widest_dtype(params), params[0].device
    hessian = torch.empty(size, size, dtype=dtype, device=device)

    def times(vectors: Tensor, *, last: bool = False) -> Tensor:
        leading = vectors.shape[:-1]
        found = graph.hessian_product(
            params, unflatten(vectors, params), last=last, batch=leading[0] if leading else None
        )
        pairs = zip(found, params, strict=True)
        rows = [p.new_zeros((*leading, *p.shape)) if row is None else row for row, p in pairs]
        return flatten(rows, dtype, len(leading))

    def unit_vectors(start: int, stop: int) -> Tensor:
        rows = torch.arange(start, stop, device=device)
        return torch.nn.functional.one_hot(rows, size).to(dtype)

    batched = True
    for start in range(0, size - 1, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, size - 1)
        if batched:
            try:
                hessian[start:stop] = times(unit_vectors(start, stop))
                continue
            except RuntimeError:
                # Some operation cannot be vectorised. Any other fault is raised again below.
                batched = False
        hessian[start:stop] = torch.stack([times(row) for row in unit_vectors(start, stop)])
    hessian[-1] = times(unit_vectors(size - 1, size)[0], last=True)
    return hessian


class DenseEstimate:
    """A running sum of Hessians over micro-batches."""

    def __init__(self) -> None:
        self.batches = 0
        self.matrix: Tensor | Scalar = 0.0

    def add(self, graph: GradientGraph, params: Sequence[Tensor]) -> Tensor:
        """Add this loss's Hessian, and return 0, or NaN if the sum is not finite."""
        self.matrix = dense_hessian(graph, params).add_(self.matrix)
        return 0 * self.matrix.sum()

    def divide(self, divisor: Scalar) -> None:
        self.matrix /= divisor


def refuse_oversized(size: int, dtype: torch.dtype, device: torch.device) -> None:
    needed, available = _MATRICES * size**2 * dtype.itemsize, _memory(device)
    if needed > available:
        raise ValueError(
            f"A dense Newton method with {size} unknowns needs {needed / 2**30:,.1f} GiB for its "
            f"Hessians, and {device} has {available / 2**30:,.1f} GiB. Use dinokit.optim.DAN, "
            "which keeps only the diagonal."
        )


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return 1 << 36
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)
