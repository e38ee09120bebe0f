"""Where `minimize` gets its gradient and Hessian batches: a finite sum, or a stream."""

import torch
from torch import Tensor

from ..arguments import check_count, require
from ..sampling.hessian_batches import HessianBatches, Order, random_subset
from ..seeding import generator_at
from .objectives import Objective, Stream


class Source:
    """Batches of one problem, each determined by the seed and its step."""

    def __init__(
        self,
        problem: Objective | Stream,
        x0: Tensor | None,
        hessian_samples: int | None,
        order: Order,
        seed: int,
    ) -> None:
        self._problem, self._seed = problem, seed
        self._shape: torch.Size | None = None
        self.samples = problem.samples if isinstance(problem, Objective) else None
        example = problem if isinstance(problem, Objective) else self._draw(2, "example", 0)
        self.x0 = example.starting_point(x0)
        self._shape, unknowns = self.x0.shape, self.x0.numel()
        require("x0", self.x0.shape, unknowns > 0, "not empty")
        if hessian_samples is None:
            # Enough for a Hessian of full rank, and more where that is cheap beside a gradient.
            hessian_samples = max(4 * unknowns, 256, 4 * (self.samples or 0) // unknowns)
        check_count("hessian_samples", hessian_samples)
        self.hessian_samples = min(hessian_samples, self.samples or hessian_samples)
        if self.samples is not None:
            self._batches = HessianBatches(
                self.samples, self.hessian_samples, order=order, seed=seed
            )

    def gradient_batch(self, step: int, size: int) -> Objective:
        if isinstance(self._problem, Stream):
            return self._draw(size, "gradient", step)
        if size == self.samples:
            return self._rows(slice(None))
        generator = generator_at(self._seed, "gradient", step)
        return self._rows(random_subset(self._problem.samples, size, generator))

    def hessian_batch(self, step: int) -> Objective:
        if isinstance(self._problem, Stream):
            return self._draw(self.hessian_samples, "hessian", step)
        every_row = self.hessian_samples == self.samples
        return self._rows(slice(None) if every_row else self._batches[step])

    def _rows(self, rows: Tensor | slice) -> Objective:
        assert isinstance(self._problem, Objective)
        batch = self._problem.subset(rows)
        batch.shape = self._shape
        return batch

    def _draw(self, count: int, purpose: str, step: int) -> Objective:
        assert isinstance(self._problem, Stream)
        batch = self._problem.draw(count, generator_at(self._seed, purpose, step))
        if not isinstance(batch, Objective) or batch.samples != count:
            raise ValueError(
                f"`draw({count}, generator)` must return a FiniteSum or a GeneralizedLinearModel "
                f"of {count} samples."
            )
        batch.shape = self._shape
        return batch
