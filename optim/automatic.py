"""An optimizer without a learning rate. It is in neither the NGN nor the DAN paper."""

import torch
from torch.optim.optimizer import ParamsT

from . import parts
from .composed import Composed
from .ranks import Distributed


class AutoNGN(Composed):
    """SOAP's direction, with a step size that it finds by itself. It needs no scheduler.

    `total_steps` is the length of the run, over which it warms up, finds its step size and decays
    it; `parts.Automatic` has the rule. `lower_bound` is a number that no batch's loss falls below.
    Each step shrinks the weights by `weight_decay` times the step size. The other arguments are
    `SOAP`'s. A group's `lr` is 1, and multiplies that group's steps.

    >>> x = torch.ones(3, 4, requires_grad=True)
    >>> optimizer = AutoNGN([x], total_steps=200)
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward((x - 3).square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 1e-2)
    True
    """

    def __init__(
        self,
        params: ParamsT,
        total_steps: int,
        *,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        refresh: int = 20,
        largest_side: int = 128,
        products: torch.dtype = torch.float32,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            1.0,
            direction=parts.Eigenbasis(
                refresh=refresh, largest_side=largest_side, products=products
            ),
            step_size=parts.Automatic(total_steps, lower_bound=lower_bound),
            momentum=parts.Average(0.9),
            decay=parts.WithStepSize(weight_decay),
            compile=compile,
            distributed=distributed,
        )
