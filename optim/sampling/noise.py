"""The noise of a batch's gradient, from its micro-batches and without per-sample gradients."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..arguments import check_count
from ..engine.kernel import working_dtype
from ..ranks import Distributed, Ranks, is_sharded
from .growth import NoiseEstimate


class GradientNoise:
    """Watches `.grad` while micro-batches accumulate in it. Works with any optimizer.

    Start from cleared gradients, weight each micro-batch's mean loss by its share of the batch, and
    call `add` after each backward pass. Then call `estimate`, before any clipping. With micro-batch
    means m_k of b_k samples each, V = sum b_k |m_k - g|^2 / sum (1 - b_k / b).

    Under DDP `estimate` is collective, and all but the last micro-batch may run under `no_sync`.

    >>> x = torch.zeros(1, requires_grad=True)
    >>> noise = GradientNoise([x])
    >>> for sample in (1.0, 3.0):
    ...     (sample * x / 2).backward()
    ...     noise.add(1)
    >>> noise.estimate()
    NoiseEstimate(variance=2.0, squared_norm=4.0)
    """

    def __init__(self, params: Iterable[Tensor], *, distributed: Distributed = True) -> None:
        self._params, self._ranks = list(dict.fromkeys(params)), Ranks(distributed)
        self._counts: list[int] = []
        self._squares: list[Tensor] = []
        self._latest: dict[Tensor, Tensor] = {}
        self._previous: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def add(self, samples: int) -> None:
        """Note that this process has just accumulated a micro-batch of so many samples."""
        check_count("samples", samples)
        now = {p: _widened(p.grad) for p in self._params if p.grad is not None}
        if not now:
            raise RuntimeError(
                "There is no gradient to measure. Call `add` after the backward pass, and under "
                "FSDP leave gradient synchronisation on."
            )
        change = [g - self._latest[p] if p in self._latest else g for p, g in now.items()]
        self._squares.append(_inner(change, change))
        self._counts.append(samples)
        self._latest, self._previous = now, self._latest if self._ranks.size > 1 else {}

    @torch.no_grad()
    def estimate(self) -> NoiseEstimate | None:
        """Return the noise of the finished batch, or None if it was a single micro-batch."""
        counts, latest, previous = self._counts, self._latest, self._previous
        squares = [float(square) for square in self._squares]
        self._counts, self._squares, self._latest, self._previous = [], [], {}, {}
        if not counts:
            raise RuntimeError("Call `add` after each micro-batch's backward pass first.")
        gradient, local = list(latest.values()), sum(counts)
        squared_norm = float(_inner(gradient, gradient))
        overlap, whole = squared_norm, float(local)
        if self._ranks.size > 1:
            first, first_squared, mean = self._ranks.average_floats(
                [squares[0], squares[0] ** 2, local]
            )
            whole = mean * self._ranks.size
            if first_squared - first**2 > 1e-12 * first**2:
                # Under no_sync the changes were this rank's own, except for the last.
                counts, squares = counts[:-1], squares[:-1]
                overlap = float(_inner(list(previous.values()), [latest[p] for p in previous]))
            else:
                counts, local = [n * self._ranks.size for n in counts], local * self._ranks.size
        spread = sum(local**2 * square / n for square, n in zip(squares, counts, strict=True))
        spread += sum(counts) * squared_norm - 2 * local * overlap
        freedom = len(counts) - sum(counts) / whole
        spread, freedom, squared_norm = self._ranks.average_floats([spread, freedom, squared_norm])
        return NoiseEstimate(max(spread, 0.0) / freedom, squared_norm) if freedom > 1e-9 else None


def _widened(gradient: Tensor) -> Tensor:
    dense = gradient.to_dense() if gradient.is_sparse else gradient
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real.to(working_dtype(real.dtype), copy=True)


def _inner(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    sums = [(a * b).sum() for a, b in zip(left, right, strict=True)]
    whole = [total.full_tensor() if is_sharded(total) else total for total in sums]  # type: ignore[attr-defined]
    return torch.stack([t.to(whole[0].device) for t in whole]).sum() if whole else torch.zeros(())
