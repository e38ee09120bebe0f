"""Keeps the loss of a step together with the gradient that it belongs to."""

import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ranks import whole
from .torch_private import version


class GradientMark(NamedTuple):
    """One parameter's gradient at one moment, by which to tell later what became of them all."""

    param: Tensor
    gradient: weakref.ref[Tensor]
    version: int

    @classmethod
    def of(cls, params: Iterable[Tensor]) -> GradientMark | None:
        for param in params:
            if param.grad is not None and param.requires_grad:
                return cls(param, weakref.ref(param.grad), version(param.grad))
        return None

    @property
    def replaced(self) -> bool:
        return self.param.grad is None or self.param.grad is not self.gradient()

    @property
    def untouched(self) -> bool:
        gradient = self.param.grad
        return gradient is not None and not self.replaced and version(gradient) == self.version


def any_gradient(params: Iterable[Tensor]) -> bool:
    """Return whether some gradient is not zero. This waits for the device."""
    return any(p.grad is not None and bool(p.grad.any()) for p in params)


class Ledger:
    """The sum of the losses, and of the curvature, behind the gradients now in `.grad`.

    Gradients can be cleared without the optimizer's knowledge, by `model.zero_grad()`, and added
    to by a plain `loss.backward()`. The ledger notices both.
    """

    def __init__(self) -> None:
        self.loss: Tensor | None = None
        self.curvature: Any = None
        self.incomplete = False
        """Whether a backward pass that the ledger did not see has added to the gradients."""
        self.spent: GradientMark | None = None
        """The gradients as the last step, or the optimizer's `zero_grad`, left them."""
        self.clearings = 0
        """How often the optimizer's `zero_grad` has run."""
        self._mark: GradientMark | None = None
        self._watch: Any = None

    def clear(self) -> None:
        self._stop_watching()
        self.loss = self.curvature = self._mark = None
        self.incomplete = False

    def open(self, params: Iterator[Tensor]) -> None:
        """Prepare for a backward pass: forget what belongs to gradients that are gone."""
        self._stop_watching()
        mark = self._mark
        if mark is not None and not mark.untouched and not any_gradient(params):
            self.clear()

    def add(self, loss: Tensor, params: Iterator[Tensor]) -> None:
        """Enter the loss of the backward pass that has just ended."""
        self.loss = loss.clone() if self.loss is None else self.loss + loss
        self._mark = GradientMark.of(params)
        if self._mark is not None:
            ledger = weakref.ref(self)

            @torch.utils.hooks.unserializable_hook
            def notice(_: Tensor) -> None:
                if (alive := ledger()) is not None:
                    alive.incomplete = True

            self._watch = self._mark.param.register_post_accumulate_grad_hook(notice)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.remove()
            self._watch = None


def plain_loss(loss: Any) -> Tensor:
    """Return the loss as a 0-D tensor of at least single precision, with no graph."""
    if not isinstance(loss, Tensor):
        return torch.tensor(float(loss), dtype=torch.float64)
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"The loss must be one real number, but it is {loss.dtype} of shape "
            f"{tuple(loss.shape)}. Reduce it, for instance with `.mean()`."
        )
    loss = whole(loss.detach())
    if loss.ndim:
        loss = loss.reshape(())
    return loss if loss.dtype in (torch.float32, torch.float64) else loss.float()


def calling_scaler() -> torch.amp.GradScaler | None:
    """Return the GradScaler whose `step` led here, if any.

    A scaler unscales the gradients, but tells the optimizer nothing, and the ledger's loss and
    curvature need the same division. Torch's protocol for asking (`_step_supports_amp_scaling`)
    withholds the scale after `unscale_`, and makes Lightning refuse gradient clipping. So this
    looks for any method of that public class among the callers, whatever its name.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if (code := frame.f_code).co_argcount and code.co_varnames[0] == "self":
            caller = frame.f_locals.get("self")
            if issubclass(type(caller), torch.amp.GradScaler):
                return caller
        frame = frame.f_back
    return None
