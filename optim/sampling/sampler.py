"""A batch sampler whose batches grow."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler

from ..arguments import check_count
from ..ranks import Distributed, Ranks
from ..seeding import generator_at
from .growth import BatchGrowth, NoiseEstimate, batch_size, check_growth

logger = logging.getLogger(__name__)

_NO_NOISE: Any = object()


class GrowingBatchSampler(Sampler[list[int]]):
    """The `batch_sampler` of a `DataLoader`, with batch sizes from a growth rule.

    Each pass visits the `samples` indices once, in a new order. `samples=None` is an endless stream
    with the indices 0, 1, 2, ... Call `step` once for each batch that has been used. Workers fetch
    ahead, so a larger size reaches the loop a few batches later; `step` is also how the sampler
    tells used batches from fetched ones, and so resumes at the right one.

    Under `torch.distributed` sizes count all ranks' samples, each rank gets its share of every
    batch, and `step` is collective.

    >>> from dinokit.optim import GeometricGrowth
    >>> list(GrowingBatchSampler(7, GeometricGrowth(1), shuffle=False))
    [[0], [1, 2], [3, 4, 5, 6]]
    """

    def __init__(
        self,
        samples: int | None,
        growth: BatchGrowth,
        *,
        shuffle: bool = True,
        seed: int = 0,
        distributed: Distributed = True,
    ) -> None:
        check_growth("growth", growth)
        self._ranks = Ranks(distributed)
        if samples is not None:
            check_count("samples", samples, self._ranks.size)
        self._samples, self._growth, self._shuffle, self._seed = samples, growth, shuffle, seed
        self.batch_size = batch_size(growth, 0, 0, samples)
        """The size that the rule last asked for."""
        self._used_samples = self._used_batches = 0
        self._fetched: deque[int] = deque()
        self._is_stepped = False

    @property
    def epoch(self) -> int:
        """How many whole passes have been used."""
        return self._position()[0] // self._samples if self._samples else 0

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the rest of the current pass, from the first batch that has not been used."""
        if not self._counts_steps:
            self._used_samples, self._used_batches = self._position()
            self._fetched.clear()
        elif not self._is_stepped and sum(self._fetched) == self._samples:
            logger.warning(
                "The norm test has had no measurements in a whole pass, which now starts again. "
                "Call `sampler.step(noise.estimate())` after each batch."
            )
        start, number, total = self._used_samples, self._used_batches, self._samples
        order, end = None, None
        if total is not None:
            end = (start // total + 1) * total
            generator = generator_at(self._seed, "epoch", start // total)
            order = (
                torch.randperm(total, generator=generator) if self._shuffle else torch.arange(total)
            )
        while start != end:
            if number - self._used_batches == len(self._fetched):
                self._fetched.append(self._next_size(number, None if end is None else end - start))
            size = self._fetched[number - self._used_batches]
            mine = torch.arange(start + self._ranks.rank, start + size, self._ranks.size)
            yield (mine if order is None else order[mine % len(order)]).tolist()
            start, number = start + size, number + 1

    def step(self, noise: NoiseEstimate | None = _NO_NOISE) -> None:
        """Mark the oldest fetched batch as used; the norm test also needs that batch's noise."""
        if not self._fetched:
            raise RuntimeError("`step` was called more often than there have been batches.")
        if self._growth.needs_noise:
            if noise is _NO_NOISE:
                raise TypeError("The norm test needs `sampler.step(noise.estimate())`.")
            share, *sums = self._ranks.average_floats([1.0, *noise] if noise else [0.0] * 3)
            noise = NoiseEstimate(*(value / share for value in sums)) if share else None
            if noise is None and not self._is_stepped and self._fetched[0] != self._samples:
                logger.warning(
                    "The batch cannot grow without a noise estimate: accumulate it from two or "
                    "more micro-batches."
                )
            self.batch_size = batch_size(
                self._growth, self._used_batches + 1, self.batch_size, self._samples, noise
            )
        self._is_stepped = True
        self._used_samples += self._fetched.popleft()
        self._used_batches += 1

    def state_dict(self) -> dict[str, Any]:
        used_samples, used_batches = self._position()
        return {
            "samples": self._samples,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batch_size": self.batch_size,
            "used_samples": used_samples,
            "used_batches": used_batches,
            "fetched": list(self._fetched) if self._counts_steps else [],
            "is_stepped": self._is_stepped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["samples"] != self._samples:
            raise ValueError(
                f"The state is for {state['samples']} samples, but this sampler has "
                f"{self._samples}. Resume with the same data, or start a new sampler."
            )
        self._seed, self._shuffle = state["seed"], state["shuffle"]
        self._used_samples, self._used_batches = state["used_samples"], state["used_batches"]
        self.batch_size, self._is_stepped = state["batch_size"], state["is_stepped"]
        self._fetched = deque(state["fetched"])

    @property
    def _counts_steps(self) -> bool:
        return self._is_stepped or self._growth.needs_noise

    def _position(self) -> tuple[int, int]:
        """Return the samples and batches used; in a loop without `step`, those fetched."""
        if self._counts_steps:
            return self._used_samples, self._used_batches
        return self._used_samples + sum(self._fetched), self._used_batches + len(self._fetched)

    def _next_size(self, number: int, left: int | None) -> int:
        if not self._growth.needs_noise:
            self.batch_size = batch_size(self._growth, number, self.batch_size, self._samples)
        ranks = self._ranks.size
        size = -(-self.batch_size // ranks) * ranks
        # No rank may be left with an empty last batch.
        return left if left is not None and left - size < ranks else size
