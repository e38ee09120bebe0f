"""Hands the loss of Hugging Face's `Trainer` to the optimizer. Imports nothing of theirs."""

from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from .base import LossOptimizer


class TrainerMixin:
    """Put in front of `transformers.Trainer`, or of any subclass of it.

    With any other optimizer than dinokit's it does nothing.

    >>> from transformers import Trainer
    >>> class MyTrainer(TrainerMixin, Trainer): ...
    """

    def training_step(self: Any, *arguments: Any, **options: Any) -> Any:
        step = partial(super().training_step, *arguments, **options)  # type: ignore[misc]
        if (optimizer := _ours(self.optimizer)) is None:
            return step()
        # On the instance, so that it also covers a `compute_loss` that a subclass defines.
        compute, had_own = self.compute_loss, "compute_loss" in vars(self)
        self.compute_loss = lambda *a, **o: optimizer.track(partial(compute, *a, **o))
        try:
            return step()
        finally:
            if had_own:
                self.compute_loss = compute
            else:
                del self.compute_loss

    def create_scheduler(self: Any, num_training_steps: int, optimizer: Any = None) -> Any:
        """Leave out the Trainer's own schedule if the optimizer has one."""
        ours = _ours(optimizer or self.optimizer)
        if self.lr_scheduler is None and ours is not None and ours.schedules_itself:
            self.lr_scheduler = LambdaLR(ours, lambda step: 1.0)
        return super().create_scheduler(num_training_steps, optimizer)  # type: ignore[misc]


def _ours(optimizer: Any) -> LossOptimizer | None:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, LossOptimizer) else None
