"""Muon (momentum orthogonalized by Newton-Schulz)."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from . import parts
from .arguments import check_hyperparameter
from .composed import Composed
from .ranks import Distributed
from .upgrades import upgraded_muon


class Muon(Composed):
    """Muon for matrices and convolutions, and AdamW for all other weights.

    The average of a matrix's gradients is orthogonalized by `ns_steps` Newton-Schulz iterations in
    the precision `products`, and scaled to the size of Adam's step, so that one `lr` serves both.
    With `nesterov` the average looks one step ahead. `betas`, `eps` and `weight_decay` are AdamW's.
    `loss.backward()` serves too. For `compile` and `distributed`, see `Composed`.

    >>> x = torch.ones(3, 4, requires_grad=True)
    >>> optimizer = Muon([x], lr=0.2)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward(x.square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 0.5)
    True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.95, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = True,
        ns_steps: int = 5,
        products: torch.dtype = torch.float32,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_hyperparameter("betas", betas)
        direction = parts.Orthogonal(
            betas[1], eps, nesterov=nesterov, ns_steps=ns_steps, products=products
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
        return super()._upgraded(upgraded_muon(self, state_dict))
