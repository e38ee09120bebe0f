"""Lets a CUDA graph hold a whole step of a composed optimizer.

A graph repeats operations on the device, and skips all that the host did between them. So the
rates, the step's number and the probes' signs reach it through tensors, which are filled before
each replay, and the host's counting is done again after it.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator

import torch

from .composed import Composed


def step_kind(optimizer: Composed) -> Hashable:
    """Return a value that is equal for steps with the same operations, or None before the first.

    The same weights must have gradients in every step, and only `lr` may change in the groups.
    """
    return optimizer._plan() if optimizer._layout.bundles else None


def state_owner(optimizer: Composed) -> object:
    """Return an object that is replaced when the state is, which makes all recordings void."""
    return optimizer._layout


class Recording:
    """One kind of step. Make it, capture the step inside `capturing`, replay inside `replaying`.

    Making it waits for the device, and is collective.
    """

    def __init__(self, optimizer: Composed, device: torch.device) -> None:
        optimizer.synchronize()
        self._optimizer = optimizer
        self._start = self._counts()
        self.clock = torch.zeros(
            len(optimizer.param_groups) + 2, dtype=torch.float64, device=device
        )
        """Each group's rate, and the steps and the samples for D since the capture."""
        self.draws = optimizer._draws()
        self.conclude: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Enter before the capture begins. Whatever runs inside changes no weight and no state."""
        self._optimizer._recording = self
        try:
            with self._optimizer._guard.holding_still():
                yield
        finally:
            self._optimizer._recording = None

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        optimizer = self._optimizer
        optimizer._guard.raise_for_skipped_step(together=optimizer._ranks.size > 1)
        since = [now - then for now, then in zip(self._counts(), self._start, strict=True)]
        clock = torch.tensor([*optimizer._clock()[:-2], *since], dtype=torch.float64)
        self.clock.copy_(clock.pin_memory() if self.clock.is_cuda else clock, non_blocking=True)
        for fixed, fresh in zip(self.draws, optimizer._draws(), strict=True):
            fixed.copy_(fresh)
        yield
        self.conclude()

    def _counts(self) -> tuple[int, int]:
        steps = (optimizer := self._optimizer)._progress["steps_taken"]
        return steps, optimizer.hessian_updates if optimizer.takes_curvature else steps
