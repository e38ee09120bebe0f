"""The NGN family (arXiv 2508.15071).

With loss f, gradient g and c = lr, the NGN step size is G(c, q) = 2 c f / (2 f + c q). It is c
where the loss is large and the gradient small, and never more than twice Polyak's f / q.

Every optimizer here takes `lower_bound`, a number that no batch's loss falls below, and uses
f - lower_bound for f. `compile` forces or forbids compiling the update, which by default
starts once the job is large enough to repay it. For `distributed`, see `LossOptimizer`.
"""

import logging
from collections.abc import Sequence
from typing import Literal

from torch.optim.optimizer import ParamsT

from .arguments import check_choice
from .diagonal import DiagonalOptimizer, Group
from .kernel import Form
from .ranks import Distributed
from .scalars import Scalar
from .step_sizes import GroupSums, Move, ngn_moves

logger = logging.getLogger(__name__)


class _NGNRule(DiagonalOptimizer):
    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        if self._form.step_size == "coordinate":
            return super()._moves(loss, groups)
        return ngn_moves(loss, groups, coupled=self._form.inner == "weights")


class NGN(_NGNRule):
    """Gradient descent with the NGN step size: x <- x - G(c, |g|^2) g - c wd x."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults, Form(), lower_bound, compile, distributed)


class NGNM(_NGNRule):
    """NGN with momentum b.

    Version 1: u <- b u - (1 - b) G(c, |g|^2) g, then x <- x + u.
    Version 2: m <- b m + (1 - b) g, then x <- x - G(c, |m|^2) m. It is less stable at large c, and
    the form of its average is derived from the paper's prose.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        momentum: float = 0.9,
        version: Literal[1, 2] = 1,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_choice("version", version, (1, 2))
        self._version = version
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, Form(), lower_bound, compile, distributed)

    _settings = (*DiagonalOptimizer._settings, "_version")

    def _rule(self) -> str:
        return f"{super()._rule()} (version {self._version})"

    def _momentum(self, group: Group) -> float | None:
        return group["momentum"] if self._version == 1 else None

    def _mean_weights(self, group: Group, step: int) -> tuple[float, float] | None:
        return (group["momentum"], 1 - group["momentum"]) if self._version == 2 else None


class NGND(_NGNRule):
    """One NGN step size for each weight: x_j <- x_j - G(c_j, g_j^2) g_j.

    c_j is c, or with `precondition` c / D_j for Adam's divisor D. Only then are `beta2` and `eps`
    used.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        *,
        precondition: bool = False,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        defaults = {"lr": lr, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
        form = Form("squared" if precondition else None, step_size="coordinate")
        super().__init__(params, defaults, form, lower_bound, compile, distributed)


class NGNMD(_NGNRule):
    """NGN with momentum and Adam's divisor D = eps + sqrt(v / (1 - b2^t)).

    Version 1: u <- b1 u - (1 - b1) G(c, sum g^2 / D) g / D, then x <- x + u.
    Version 2 (derived): u_j <- b1 u_j - (1 - b1) G(c / D_j, g_j^2) g_j.

    `decay` says how `weight_decay` acts:

    - "decoupled", the paper's and the default, subtracts c wd x from u.
    - "coupled" is the paper's NGN-MDv1W (derived), whose step size allows for the decay.
    - "adamw" subtracts (1 - b1) c wd x from u.

    Momentum multiplies whatever enters u, so the first two are 1 / (1 - b1) times as strong as
    AdamW's decay, ten times by default. The third is as strong as AdamW's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        version: Literal[1, 2] = 1,
        decay: Literal["decoupled", "coupled", "adamw"] | None = None,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_choice("version", version, (1, 2))
        check_choice("decay", decay, ("decoupled", "coupled", "adamw", None))
        if version == 2 and decay == "coupled":
            raise ValueError('`decay="coupled"` exists for version 1 only. Use "decoupled".')
        self._decay = decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        form = Form(
            "squared",
            step_size="global" if version == 1 else "coordinate",
            inner="weights" if decay == "coupled" else None,
        )
        super().__init__(params, defaults, form, lower_bound, compile, distributed)
        decaying = [g for g in self.param_groups if g["weight_decay"] and g["betas"][0]]
        if decay is None and decaying:
            logger.warning(
                "NGNMD's weight_decay=%g is as strong as AdamW's %g. Pass decay='adamw' for "
                "AdamW's strength, or decay='decoupled' to keep the paper's without this message.",
                decaying[0]["weight_decay"],
                decaying[0]["weight_decay"] / (1 - decaying[0]["betas"][0]),
            )

    _settings = (*DiagonalOptimizer._settings, "_decay")

    def _momentum(self, group: Group) -> float | None:
        return group["betas"][0]

    def _decay_share(self, momentum: float) -> float:
        return super()._decay_share(momentum) if self._decay == "adamw" else 1.0
