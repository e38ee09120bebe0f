"""Diagonal Newton methods: DAN (arXiv 2408.07268) and its relatives.

h estimates the Hessian's diagonal, j counts the estimates and c = lr. For `hessian_every`, `probes`
and `seed`, see `HutchinsonOptimizer`; `compile` and `distributed` are as in `dinokit.optim.ngn`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import scalars
from .arguments import check_choice
from .curvature.preconditioner import HutchinsonOptimizer
from .diagonal import Group, newest_weight
from .kernel import Average, Form, new_scale
from .passes import Passes
from .ranks import Distributed
from .scalars import Scalar
from .step_sizes import GroupSums, Move, ngn_moves


class _AveragedDiagonal(HutchinsonOptimizer):
    def _momentum(self, group: Group) -> float | None:
        return group["betas"][0] or None

    def _sample_weight(self, group: Group, samples: int) -> float:
        signed = self._form.average == "signed"
        return 1 / samples if signed else super()._sample_weight(group, samples)

    def _adjust(self, jobs: Sequence[Passes]) -> None:
        """Shift a signed average only as far as lifts its smallest magnitude to eps."""
        if self._form.average != "signed":
            return
        home = jobs[0].kinship.first.device
        minima = [
            new_scale(self._form, job.coefficients, arrays, arrays.gradient).abs().min().to(home)
            for job in jobs
            for arrays in job.gathered
            if arrays.weights.numel()
        ]
        smallest = torch.stack(minima).min()
        for job in jobs:
            device = job.kinship.first.device
            low = smallest.item() if scalars.on_host(home) else smallest.to(device)
            job.coefficients["eps"] = scalars.positive_part(job.coefficients["eps"] - low)


class DAN(_AveragedDiagonal):
    """Diagonally averaged Newton: x <- x - c (g / D + wd x). `average` picks the divisor.

    - "absolute", as its authors run it: A <- b2 A + (1 - b2) |h|, D = A / (1 - b2^j) + eps.
    - "squared" is `DAN2`.
    - "signed", as it is printed: A is the plain mean of all h, and (derived)
      D = |A| + pos(eps - min |A|).

    `lr` defaults to 1e-2, and to 1e-3 for "signed", whose divisor is smaller.
    The published method has no momentum; b1 > 0 averages the displacement, as NGN-M does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        betas: tuple[float, float] = (0.0, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        average: Average = "absolute",
        hessian_every: int = 1,
        probes: int = 1,
        seed: int = 0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_choice("average", average, get_args(Average))
        if lr is None:
            lr = 1e-3 if average == "signed" else 1e-2
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        form = Form(average, curvature=True, step_size="constant")
        probing = hessian_every, probes, seed
        super().__init__(params, defaults, form, probing, 0.0, compile, distributed)


class DAN2(DAN):
    """DAN with A <- b2 A + (1 - b2) h^2 and D = sqrt(A / (1 - b2^j)) + eps. Arguments are DAN's."""

    def __init__(self, params: ParamsT, *arguments: Any, **options: Any) -> None:
        super().__init__(params, *arguments, average="squared", **options)


class DiagonalNewton(DAN):
    """DAN without the average: D = |h| + eps for the latest h. Options are DAN's, less `betas`."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, lr, betas=(0.0, 0.0), average="absolute", **options)


class NGNDAN(_AveragedDiagonal):
    """DAN with the NGN step size, which makes it far less sensitive to c.

    This is NGN-MDv1 with DAN's divisor: u <- b1 u - (1 - b1) (G(c, sum g^2 / D) g / D + c wd x),
    then x <- x + u. It is in neither paper.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        average: Average = "absolute",
        hessian_every: int = 1,
        probes: int = 1,
        seed: int = 0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_choice("average", average, get_args(Average))
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        form, probing = Form(average, curvature=True), (hessian_every, probes, seed)
        super().__init__(params, defaults, form, probing, lower_bound, compile, distributed)

    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        return ngn_moves(loss, groups)


class AdaHessian(HutchinsonOptimizer):
    """AdamW with |h| in place of g in the second moment.

    In a weight of three or more dimensions, |h| is first averaged over each convolution kernel.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.15,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        hessian_every: int = 1,
        probes: int = 1,
        seed: int = 0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        form = Form("squared", curvature=True, step_size="constant")
        probing = hessian_every, probes, seed
        super().__init__(params, defaults, form, probing, 0.0, compile, distributed)

    def _mean_weights(self, group: Group, step: int) -> tuple[float, float] | None:
        """Keep the average with its bias already corrected."""
        take = newest_weight(group["betas"][0], step)
        return 1 - take, take

    def _diagonals(self, active: list[list[Tensor]]) -> Mapping[Tensor, Tensor] | None:
        diagonals = super()._diagonals(active)
        return diagonals and {param: _kernel_mean(h) for param, h in diagonals.items()}


def _kernel_mean(diagonal: Tensor) -> Tensor:
    if diagonal.is_complex():
        return torch.complex(_kernel_mean(diagonal.real), _kernel_mean(diagonal.imag))
    if diagonal.ndim < 3:
        return diagonal
    return diagonal.abs().mean(tuple(range(2, diagonal.ndim)), keepdim=True).expand_as(diagonal)
