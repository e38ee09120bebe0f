"""What `minimize` returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

Reason = Literal["converged", "max_steps", "line_search", "not_finite", "batch_limit", "callback"]

_ADVICE: dict[Reason, str] = {
    "converged": "The gradient is within the tolerance.",
    "max_steps": "The steps ran out: raise `max_steps` or `hessian_samples`, or go on from `x`.",
    "line_search": "No step lowered the loss. Either the tolerance is beyond this precision (use "
    "float64 or raise `tolerance`), or the gradient is not the loss's.",
    "not_finite": "The loss or a derivative was not finite: check the data, or start elsewhere.",
    "batch_limit": "The gradient is mostly noise even in the largest batch: raise the norm test's "
    "`largest`.",
    "callback": "The callback asked to stop.",
}


class Record(NamedTuple):
    """One iterate. Its loss and gradient are those of its gradient batch.

    >>> import torch
    >>> from dinokit.optim import minimize
    >>> first = minimize(lambda x: x.square().sum(), torch.ones(2)).history[0]
    >>> first.step, first.loss
    (0, 2.0)
    """

    step: int
    loss: float
    gradient_norm: float
    step_length: float
    """The line search's t in the step that led here; 0 at the start."""
    batch_size: int
    gradient_samples: int
    """The samples in all gradient batches so far."""
    hessian_samples: int
    """The samples in all Hessian batches so far."""
    seconds: float


@dataclass(frozen=True)
class Result:
    """The last iterate `x`, why it was the last, and a record of each from the start on.

    >>> import torch
    >>> from dinokit.optim import minimize
    >>> result = minimize(lambda x: x.square().sum(), torch.ones(2))
    >>> result.converged, result.steps
    (True, 1)
    """

    x: Tensor
    reason: Reason
    history: list[Record] = field(repr=False)

    @property
    def converged(self) -> bool:
        return self.reason == "converged"

    @property
    def steps(self) -> int:
        return self.history[-1].step

    @property
    def loss(self) -> float:
        return self.history[-1].loss

    @property
    def gradient_norm(self) -> float:
        return self.history[-1].gradient_norm

    @property
    def message(self) -> str:
        return (
            f"Stopped after {self.steps} steps with loss {self.loss:.6g} and gradient norm "
            f"{self.gradient_norm:.2e}. {_ADVICE[self.reason]}"
        )
