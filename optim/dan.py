"""Diagonally averaged Newton (DAN, arXiv 2408.07268) and its relatives."""

from typing import Any

from torch.optim.optimizer import ParamsT

from . import parts
from .arguments import check_hyperparameter
from .composed import Composed
from .engine.kernel import Average
from .ranks import Distributed


class DAN(Composed):
    """Diagonally averaged Newton: x <- x - c (g / D + wd x), for c = `lr` and the gradient g.

    Every `hessian_every` steps it estimates the Hessian's diagonal h, from `probes` vectors of
    random signs that `seed` determines. Give all ranks the same seed. With j estimates so far and
    `betas` (b1, b2), `average` picks the divisor:

    - "absolute", as its authors run it: A <- b2 A + (1 - b2) |h|, D = A / (1 - b2^j) + eps.
    - "squared" is `DAN2`.
    - "signed", as it is printed: A is the plain mean of all h, and (derived)
      D = |A| + pos(eps - min |A|).

    `safeguard` raises D to |g| for a weight without curvature, as under an L1 loss, so that it
    moves by at most c. That is where the average is below 1e-4, or g^2 / D is over 20 times the
    loss's magnitude. False gives the published rule exactly.

    `lr` defaults to 1e-2, and to 1e-3 for "signed", whose divisor is smaller. The published method
    has no momentum; b1 > 0 averages the steps, as `NGNM` does. For `compile` and `distributed`,
    see `Composed`.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = DAN([x], lr=0.1, hessian_every=10)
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
        lr: float | None = None,
        betas: tuple[float, float] = (0.0, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        average: Average = "absolute",
        safeguard: bool = True,
        hessian_every: int = 1,
        probes: int = 1,
        seed: int = 0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        if lr is None:
            lr = 1e-3 if average == "signed" else 1e-2
        check_hyperparameter("betas", betas)
        direction = parts.Curvature(
            betas[1],
            eps,
            average=average,
            safeguard=safeguard,
            hessian_every=hessian_every,
            probes=probes,
            seed=seed,
        )
        super().__init__(
            params,
            lr,
            direction=direction,
            momentum=parts.HeavyBall(betas[0]),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class DAN2(DAN):
    """`DAN`, and its arguments, with A <- b2 A + (1 - b2) h^2 and D = sqrt(A / (1 - b2^j)) + eps.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = DAN2([x], lr=0.1)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward(x.square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 1e-2)
    True
    """

    def __init__(self, params: ParamsT, *arguments: Any, **options: Any) -> None:
        super().__init__(params, *arguments, average="squared", **options)


class DiagonalNewton(DAN):
    """`DAN` without the average: D = |h| + eps for the latest h. It takes no `betas`.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = DiagonalNewton([x], lr=1.0)
    >>> for _ in range(2):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward(x.square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 1e-2)
    True
    """

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, lr, betas=(0.0, 0.0), average="absolute", **options)


class NGNDAN(Composed):
    """DAN with the NGN step size, which makes it far less sensitive to c. It is in neither paper.

    This is `NGNMD` with DAN's divisor: u <- b1 u - (1 - b1) (G(c, sum g^2 / D) g / D + c wd x),
    then x <- x + u. `lower_bound` is `NGN`'s, and the other arguments are `DAN`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = NGNDAN([x])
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
        lr: float = 0.3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        average: Average = "absolute",
        safeguard: bool = True,
        hessian_every: int = 1,
        probes: int = 1,
        seed: int = 0,
        lower_bound: float = 0.0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_hyperparameter("betas", betas)
        direction = parts.Curvature(
            betas[1],
            eps,
            average=average,
            safeguard=safeguard,
            hessian_every=hessian_every,
            probes=probes,
            seed=seed,
        )
        super().__init__(
            params,
            lr,
            direction=direction,
            step_size=parts.NGN(lower_bound=lower_bound),
            momentum=parts.HeavyBall(betas[0]),
            decay=parts.Decay(weight_decay),
            compile=compile,
            distributed=distributed,
        )


class AdaHessian(Composed):
    """AdamW with the Hessian's diagonal |h| in place of the gradient in the second moment.

    In a weight of three or more dimensions, |h| is first averaged over each convolution kernel.
    The arguments are `DAN`'s.

    >>> import torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> optimizer = AdaHessian([x])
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
        lr: float = 0.15,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        safeguard: bool = True,
        hessian_every: int = 1,
        probes: int = 1,
        seed: int = 0,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        check_hyperparameter("betas", betas)
        direction = parts.Curvature(
            betas[1],
            eps,
            average="squared",
            by_kernel=True,
            safeguard=safeguard,
            hessian_every=hessian_every,
            probes=probes,
            seed=seed,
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
