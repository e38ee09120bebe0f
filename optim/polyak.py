"""Polyak-type step sizes: the baselines of the NGN paper.

f is the loss minus `lower_bound`, g its gradient and c = lr, which caps the step size. `compile`
and `distributed` are as in `dinokit.optim.ngn`.
"""

from collections.abc import Sequence

from torch.optim.optimizer import ParamsT

from .arguments import require
from .diagonal import DiagonalOptimizer, Group
from .kernel import Form
from .ranks import Distributed
from .scalars import Scalar
from .step_sizes import (
    GroupSums,
    Move,
    decay_descent,
    decoupled_moves,
    full_descent,
    polyak_factor,
    proximal_descent,
    proximal_moves,
)


class _PolyakRule(DiagonalOptimizer):
    """The step size min(c, f / (k |m|^2)), with k = `damping`."""

    _settings = (*DiagonalOptimizer._settings, "_damping")

    def _set_damping(self, damping: float) -> None:
        require("damping", damping, damping > 0, "positive")
        self._damping = damping

    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        return decoupled_moves(polyak_factor(loss, self._damping * full_descent(groups)), groups)


class SPSMax(_PolyakRule):
    """The capped stochastic Polyak step: x <- x - min(c, f / (k |g|^2)) g, with k = `damping`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        damping: float = 0.5,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        self._set_damping(damping)
        defaults = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults, Form(), lower_bound, compile, distributed)


class ALRSMAG(_PolyakRule):
    """ALR-SMAG: d <- b d + g, t = min(c, f / (k |d|^2)), x <- (1 - wd t) x - t d."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        *,
        momentum: float = 0.9,
        damping: float = 1.0,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        self._set_damping(damping)
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, Form(), lower_bound, compile, distributed)

    def _mean_weights(self, group: Group, step: int) -> tuple[float, float] | None:
        return group["momentum"], 1.0

    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        moves = zip(super()._moves(loss, groups), groups, strict=True)
        return [Move(move.size, move.size * group.weight_decay) for move, group in moves]


class MomSPSMax(_PolyakRule):
    """MomSPS_max: u <- b u - (1 - b) min(c, f / (k |g|^2)) g, then x <- x + u."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 10.0,
        *,
        momentum: float = 0.9,
        damping: float = 1.0,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        self._set_damping(damping)
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, Form(), lower_bound, compile, distributed)

    def _momentum(self, group: Group) -> float | None:
        return group["momentum"]


class IAM(DiagonalOptimizer):
    """The iterate-averaging method, with l = `inertia` and z starting at x.

    z <- z - min(c, pos(f + <g, z - x>) / |g|^2) g, then x <- (l x + z) / (1 + l).

    z - x is l times the last displacement, so this is stored as momentum l / (1 + l).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        inertia: float = 9.0,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        defaults = {"lr": lr, "inertia": inertia, "weight_decay": weight_decay}
        form = Form(inner="displacement")
        super().__init__(params, defaults, form, lower_bound, compile, distributed)

    def _momentum(self, group: Group) -> float | None:
        return group["inertia"] / (1 + group["inertia"])

    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        pairs = zip(self.param_groups, groups, strict=True)
        ahead = sum(group["inertia"] * sums.inner for group, sums in pairs)
        return decoupled_moves(polyak_factor(loss + ahead, full_descent(groups)), groups)


class _MomoRule(DiagonalOptimizer):
    """A Polyak step on the running average of the losses' linear models.

    The paper averages f and <g, x> and adds <d, x>. Here their sum, the averaged model's value at
    the current weights, is carried along itself, which avoids the cancellation among the three.
    """

    def _model_weights(self, step: int) -> tuple[float, float]:
        """Return the weight of the old model in the average, and the sum of all weights."""
        raise NotImplementedError

    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        keep, total = self._model_weights(self._progress["steps_taken"] + 1)
        model = keep * self._progress["model_value"] + (1 - keep) * loss
        model, descent = model - decay_descent(groups), proximal_descent(groups)
        factor = polyak_factor(model, descent, limit=1 / total)
        self._proposed["model_value"] = model - factor * descent
        return proximal_moves(factor, groups)

    def _shared(self, values: list[float]) -> float:
        if len(set(values)) > 1:
            raise ValueError(
                f"{type(self).__name__} averages one model of the loss, so all groups need the "
                f"same momentum, but they have {values}."
            )
        return values[0]


class Momo(_MomoRule):
    """Momo: with averages d of g and M of the linear models of f, both started at the first,

    t = min(c, pos(s M(x) - c wd <d, x>) / |d|^2) and x <- (x - t d) / s, for s = 1 + c wd.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        form = Form(inner="weights")
        super().__init__(params, defaults, form, lower_bound, compile, distributed)
        self._progress["model_value"] = 0.0

    def _mean_weights(self, group: Group, step: int) -> tuple[float, float] | None:
        return (0.0, 1.0) if step == 1 else (group["momentum"], 1 - group["momentum"])

    def _model_weights(self, step: int) -> tuple[float, float]:
        momentum = self._shared([group["momentum"] for group in self.param_groups])
        return (0.0 if step == 1 else momentum), 1.0


class MomoAdam(_MomoRule):
    """Momo along d / D for Adam's divisor D, with averages from 0 and the cap c / (1 - b1^t)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        form = Form("squared", inner="weights")
        super().__init__(params, defaults, form, lower_bound, compile, distributed)
        self._progress["model_value"] = 0.0

    def _mean_weights(self, group: Group, step: int) -> tuple[float, float] | None:
        return group["betas"][0], 1 - group["betas"][0]

    def _model_weights(self, step: int) -> tuple[float, float]:
        beta = self._shared([group["betas"][0] for group in self.param_groups])
        return beta, 1 - beta**step
