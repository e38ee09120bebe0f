"""Polyak-type step sizes: the baselines of the NGN paper."""

from torch.optim.optimizer import ParamsT

from . import parts
from .arguments import check_hyperparameter
from .composed import Composed
from .ranks import Distributed


class SPSMax(Composed):
    """The capped stochastic Polyak step: x <- x - min(c, f / (k |g|^2)) g - c wd x.

    g is the gradient, f the loss less `lower_bound`, c = `lr`, k = `damping` and
    wd = `weight_decay`.

    For `lower_bound`, `compile` and `distributed`, see `NGN`.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = SPSMax([x])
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
        damping: float = 0.5,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            step_size=parts.Polyak(damping, lower_bound=lower_bound),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class ALRSMAG(Composed):
    """ALR-SMAG: d <- b d + g, t = min(c, f / (k |d|^2)), x <- (1 - wd t) x - t d.

    b is `momentum`. The other symbols and arguments are `SPSMax`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = ALRSMAG([x])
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
        momentum: float = 0.9,
        damping: float = 1.0,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            step_size=parts.Polyak(damping, lower_bound=lower_bound),
            momentum=parts.Sum(momentum),
            decay=parts.WithStepSize(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class MomSPSMax(Composed):
    """MomSPS_max: u <- b u - (1 - b) min(c, f / (k |g|^2)) g, then x <- x + u.

    b is `momentum`. The other symbols and arguments are `SPSMax`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = MomSPSMax([x])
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
        lr: float = 10.0,
        *,
        momentum: float = 0.9,
        damping: float = 1.0,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            step_size=parts.Polyak(damping, lower_bound=lower_bound),
            momentum=parts.HeavyBall(momentum),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class IAM(Composed):
    """The iterate-averaging method, with l = `inertia` and z starting at x.

    z <- z - min(c, pos(f + <g, z - x>) / |g|^2) g, then x <- (l x + z) / (1 + l).

    The symbols and the other arguments are `SPSMax`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = IAM([x])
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
        inertia: float = 9.0,
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            step_size=parts.PolyakAhead(lower_bound=lower_bound),
            momentum=parts.Inertia(inertia),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class Momo(Composed):
    """Momo: a Polyak step on the average M of the losses' linear models, with weight `momentum`.

    t = min(c, pos(s M(x) - c wd <d, x>) / |d|^2) and x <- (x - t d) / s, for s = 1 + c wd and the
    same average d of the gradients.

    The symbols and the other arguments are `SPSMax`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = Momo([x])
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
        weight_decay: float = 0.0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            step_size=parts.PolyakOnAverage(lower_bound=lower_bound),
            momentum=parts.Average(momentum, "first"),
            decay=parts.Proximal(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class MomoAdam(Composed):
    """`Momo` along d / D for Adam's divisor D, with averages from 0 and the cap c / (1 - b1^t).

    `betas` and `eps` are Adam's, and the other arguments `SPSMax`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = MomoAdam([x], lr=0.1)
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
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_hyperparameter("betas", betas)
        super().__init__(
            params,
            lr,
            direction=parts.Adam(betas[1], eps),
            step_size=parts.PolyakOnAverage(lower_bound=lower_bound),
            momentum=parts.Average(betas[0], "zero"),
            decay=parts.Proximal(weight_decay),
            compile=compile,
            distributed=distributed,
        )
