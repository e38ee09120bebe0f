"""SOAP (Shampoo with Adam in the preconditioner's eigenbasis, arXiv 2409.11321)."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from . import parts
from .arguments import check_hyperparameter
from .composed import Composed
from .ranks import Distributed
from .upgrades import upgraded_soap


class SOAP(Composed):
    """AdamW in the eigenbases of each weight matrix's two gradient covariances.

    `lr`, `betas`, `eps` and `weight_decay` are AdamW's. A convolution counts as a matrix with a row
    for each output channel. Vectors, such as biases, get AdamW. `loss.backward()` serves too.

    It departs from the paper to be cheaper. A matrix is cut into equal tiles with sides of at most
    `largest_side`, and a side that cannot be, or is longer than 10000, is not rotated. Moments and
    covariances live in the current bases, and every `refresh` steps one QR iteration turns them
    all. `products` is the precision of the matrix products, float32 or bfloat16. With `spike`, a
    gradient is clipped to so many times the norm of the recent ones. For `compile` and
    `distributed`, see `Composed`.

    >>> x = torch.ones(3, 4, requires_grad=True)
    >>> optimizer = SOAP([x], lr=0.05)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward(x.square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 1e-2)
    True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        *,
        refresh: int = 20,
        largest_side: int = 128,
        spike: float | None = None,
        products: torch.dtype = torch.float32,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_hyperparameter("betas", betas)
        direction = parts.Eigenbasis(
            betas[1],
            eps,
            refresh=refresh,
            largest_side=largest_side,
            spike=spike,
            products=products,
        )
        super().__init__(
            params,
            lr,
            direction=direction,
            momentum=parts.Average(betas[0]),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )

    def _upgraded(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return super()._upgraded(upgraded_soap(self, state_dict))


class NGNSOAP(Composed):
    """SOAP with the NGN step size, 2 c f / (2 f + c q), in place of c = `lr`. In neither paper.

    q is the squared norm of the batch's gradient under SOAP's preconditioner, and f the loss less
    `lower_bound`, a number that no batch's loss falls below. The other arguments are `SOAP`'s.

    >>> x = torch.ones(3, 4, requires_grad=True)
    >>> optimizer = NGNSOAP([x], lr=0.1)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward(x.square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 1e-2)
    True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        *,
        refresh: int = 20,
        largest_side: int = 128,
        spike: float | None = None,
        products: torch.dtype = torch.float32,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_hyperparameter("betas", betas)
        direction = parts.Eigenbasis(
            betas[1],
            eps,
            refresh=refresh,
            largest_side=largest_side,
            spike=spike,
            products=products,
        )
        super().__init__(
            params,
            lr,
            direction=direction,
            step_size=parts.BatchNGN(lower_bound=lower_bound),
            momentum=parts.Average(betas[0]),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )

    def _upgraded(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return super()._upgraded(upgraded_soap(self, state_dict))
