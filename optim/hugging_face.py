"""Hands the loss of Hugging Face's `Trainer` to the optimizer. Imports nothing of theirs."""

from functools import partial
from typing import Any

from .base import LossOptimizer


class TrainerMixin:
    """Put in front of `transformers.Trainer`, or of any subclass of it:

        class MyTrainer(TrainerMixin, Trainer): ...

    With any other optimizer it does nothing.
    """

    def training_step(self: Any, *arguments: Any, **options: Any) -> Any:
        step = partial(super().training_step, *arguments, **options)  # type: ignore[misc]
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, LossOptimizer):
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
