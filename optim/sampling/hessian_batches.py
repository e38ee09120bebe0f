"""The samples of successive Hessian estimates."""

from typing import Literal, get_args

import torch
from torch import Tensor

from ..arguments import check_choice, check_count, require
from ..seeding import generator_at

Order = Literal["cyclic", "random"]


class HessianBatches:
    """`batches[k]` holds the indices, among `samples`, for Hessian estimate number k = 0, 1, ...

    Cyclic batches are consecutive blocks of one fixed order, wrapping round; that order is shuffled
    once unless `shuffle` is False. Random batches are independent draws without replacement. There
    is no state to save: index with the optimizer's `hessian_updates`.

    >>> HessianBatches(5, 3, shuffle=False)[1]
    tensor([3, 4, 0])
    """

    def __init__(
        self,
        samples: int,
        batch_size: int,
        *,
        order: Order = "cyclic",
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        check_count("samples", samples)
        check_count("batch_size", batch_size)
        require("batch_size", batch_size, batch_size <= samples, f"at most the {samples} samples")
        check_choice("order", order, get_args(Order))
        self.samples, self.batch_size, self._seed = samples, batch_size, seed
        self._cycle = None
        if order == "cyclic":
            generator = generator_at(seed, "cycle")
            self._cycle = (
                torch.randperm(samples, generator=generator) if shuffle else torch.arange(samples)
            )

    def __getitem__(self, number: int) -> Tensor:
        if self._cycle is None:
            generator = generator_at(self._seed, "hessian", number)
            return random_subset(self.samples, self.batch_size, generator)
        start = number * self.batch_size % self.samples
        return self._cycle[(start + torch.arange(self.batch_size)) % self.samples]


def random_subset(samples: int, size: int, generator: torch.Generator) -> Tensor:
    """Return `size` distinct indices in random order, without permuting a far larger range."""
    if 16 * size > samples:
        return torch.randperm(samples, generator=generator)[:size]
    chosen = torch.empty(0, dtype=torch.int64)
    while len(chosen) < size:
        more = torch.randint(samples, (size - len(chosen),), generator=generator)
        chosen = torch.cat([chosen, more]).unique()
    return chosen[torch.randperm(size, generator=generator)]
