"""Hutchinson's estimate of a Hessian's diagonal: the mean of z (H z) over random signs z."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.kernel import working_dtype
from ..engine.scalars import Scalar
from ..ranks import Ranks
from ..seeding import generator_at
from .graph import GradientGraph


def random_bytes(params: Sequence[Tensor], *position: int) -> Tensor:
    """Return a random bit, eight to a number, for each real weight.

    They depend on `position` alone, so that all micro-batches and ranks of a step share them.
    """
    count, device = sum(map(_real_size, params)) // 8 + 1, params[0].device
    generator = generator_at(*position, device=device)
    return torch.randint(256, (count,), generator=generator, device=device)


def random_signs(params: Sequence[Tensor], draws: Tensor) -> list[Tensor]:
    """Turn `random_bytes` into signs shaped like `params`; complex ones get one for each part."""
    sizes, device = list(map(_real_size, params)), draws.device
    # Drawing is the slow part, so each random byte looks up eight signs.
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device)
    table = (2 * (bits & 1) - 1).float()
    flat = table.index_select(0, draws).view(-1)[: sum(sizes)]
    signs = []
    for param, part in zip(params, flat.split(sizes), strict=True):
        if param.is_complex():
            part = torch.complex(*part.view(2, -1))
        signs.append(part.view(param.shape).to(param.device, param.dtype))
    return signs


class DiagonalEstimate:
    """A running sum of estimates, over probes and micro-batches, in at least single precision."""

    def __init__(self) -> None:
        self.batches = 0
        self._sums: dict[Tensor, Tensor] = {}

    def add(
        self, graph: GradientGraph, params: Sequence[Tensor], draws: Sequence[Tensor]
    ) -> Tensor:
        """Add the mean over one probe for each draw. Return 0, or NaN if it is not finite."""
        probes = len(draws)
        for probe, draw in enumerate(draws):
            signs = random_signs(params, draw)
            products = graph.hessian_product(params, signs, last=probe == probes - 1)
            for param, sign, product in zip(params, signs, products, strict=True):
                if product is not None:
                    sample = _real(sign).to(working_dtype(param.dtype)).mul_(_real(product))
                    if probes > 1:
                        sample /= probes
                    if param in self._sums:
                        sample += self._sums[param]
                    self._sums[param] = sample
        device = params[0].device
        totals = [total.sum().to(device) for total in self._sums.values()]
        return 0 * torch.stack(totals).sum() if totals else torch.zeros((), device=device)

    def divide(self, divisor: Scalar) -> None:
        for total in self._sums.values():
            total /= divisor.to(total.device) if isinstance(divisor, Tensor) else divisor

    def mean_over_ranks(self, params: Sequence[Tensor], ranks: Ranks) -> dict[Tensor, Tensor]:
        """Return each parameter's estimate, which is 0 where the loss did not use it."""
        sums = [
            self._sums[p]
            if p in self._sums
            else torch.zeros_like(_real(p), dtype=working_dtype(p.dtype))
            for p in params
        ]
        if ranks.size > 1:
            joined = ranks.average_(torch.cat([s.reshape(-1).to(sums[0].device) for s in sums]))
            parts = joined.split([total.numel() for total in sums])
            sums = [part.view(s.shape).to(s) for part, s in zip(parts, sums, strict=True)]
        return {
            param: torch.complex(*total.unbind(-1)) if param.is_complex() else total
            for param, total in zip(params, sums, strict=True)
        }


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _real_size(param: Tensor) -> int:
    return param.numel() * (1 + param.is_complex())
