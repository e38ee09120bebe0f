"""The non-negative Gauss-Newton (NGN) family (arXiv 2508.15071)."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from . import parts
from .arguments import check_choice, check_hyperparameter
from .composed import Composed
from .ranks import Distributed

_DECAYS = {"adamw": parts.Decay, "decoupled": parts.InsideMomentum, "coupled": parts.Proximal}


class NGN(Composed):
    """Gradient descent with the non-negative Gauss-Newton (NGN) step size G.

    x <- x - G(c, |g|^2) g - c wd x, with G(c, q) = 2 c f / (2 f + c q), for the gradient g,
    c = `lr` and wd = `weight_decay`. G is c where the loss is large and the gradient small, and
    never more than twice Polyak's f / q.

    f is the loss less `lower_bound`, a number that no batch's loss falls below. `compile` forces
    or forbids compiling the update, which by default starts once the job is large enough to repay
    it. For `distributed`, see `LossOptimizer`.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = NGN([x], lr=1.0)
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
        lr: float = 1.0,
        *,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            step_size=parts.NGN(lower_bound=lower_bound),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class NGNM(Composed):
    """NGN with b = `momentum`. The symbols and the other arguments are `NGN`'s.

    `version` 1: u <- b u - (1 - b) G(c, |g|^2) g, then x <- x + u.
    `version` 2: m <- b m + (1 - b) g, then x <- x - G(c, |m|^2) m. It is less stable at large c,
    and the form of its average is derived from the paper's prose.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = NGNM([x], momentum=0.5)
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
        kept = parts.HeavyBall(momentum) if version == 1 else parts.Average(momentum, "zero")
        super().__init__(
            params,
            lr,
            step_size=parts.NGN(lower_bound=lower_bound),
            momentum=kept,
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )

    _settings = (*Composed._settings, "_version")

    def _rule(self) -> str:
        return f"{super()._rule()} (version {self._version})"


class NGND(Composed):
    """One NGN step size for each weight: x_j <- x_j - G(c_j, g_j^2) g_j.

    c_j is c, or with `precondition` c / D_j for Adam's divisor D. Only then are `beta2` and `eps`
    used. The symbols and the other arguments are `NGN`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = NGND([x], lr=0.1)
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
        super().__init__(
            params,
            lr,
            direction=parts.Adam(beta2, eps) if precondition else parts.Plain(),
            step_size=parts.CoordinateNGN(lower_bound=lower_bound),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class NGNMD(Composed):
    """NGN with momentum and Adam's divisor D = eps + sqrt(v / (1 - b2^t)), for `betas` (b1, b2).

    `version` 1: u <- b1 u - (1 - b1) G(c, sum g^2 / D) g / D, then x <- x + u.
    `version` 2 (derived): u_j <- b1 u_j - (1 - b1) G(c / D_j, g_j^2) g_j.

    `decay` says how `weight_decay` acts. Momentum multiplies whatever enters u, so the paper's two
    forms are 1 / (1 - b1) times as strong as AdamW's, ten times by default.

    - "adamw" subtracts (1 - b1) c wd x from u, which is as strong as AdamW's.
    - "decoupled", the paper's, subtracts c wd x from u.
    - "coupled" is the paper's NGN-MDv1W (derived), whose step size allows for the decay.

    The symbols and the other arguments are `NGN`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = NGNMD([x], lr=0.1, weight_decay=0.01)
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
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        version: Literal[1, 2] = 1,
        decay: Literal["adamw", "decoupled", "coupled"] = "adamw",
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_choice("version", version, (1, 2))
        check_choice("decay", decay, tuple(_DECAYS))
        check_hyperparameter("betas", betas)
        if version == 2 and decay == "coupled":
            raise ValueError('`decay="coupled"` exists for version 1 only. Use "decoupled".')
        rule = parts.NGN if version == 1 else parts.CoordinateNGN
        super().__init__(
            params,
            lr,
            direction=parts.Adam(betas[1], eps),
            step_size=rule(lower_bound=lower_bound),
            momentum=parts.HeavyBall(betas[0]),
            decay=_DECAYS[decay](weight_decay),
            compile=compile,
            distributed=distributed,
        )
