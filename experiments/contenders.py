"""The optimizers that the experiments compare, by name. What is not set here is at its default."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import AfterValidator
from torch import Tensor
from torch.optim import Optimizer

from dinokit import optim

Family = Literal["momentum", "diagonal", "Newton"]
_MOMENTUM = 0.9


class Contender(NamedTuple):
    label: str
    family: Family
    build: Callable[..., Optimizer]


def _damped_momentum(params: Iterable[Tensor], lr: float, **options: Any) -> Optimizer:
    """u <- b u - (1 - b) c g, which is NGN-M with c in place of its step size."""
    return torch.optim.SGD(params, lr * (1 - _MOMENTUM), momentum=_MOMENTUM, **options)


CONTENDERS = {
    "sgdm": Contender("SGDM", "momentum", _damped_momentum),
    "ngn": Contender("NGN", "momentum", optim.NGN),
    "ngnm": Contender("NGN-M", "momentum", optim.NGNM),
    "momo": Contender("Momo", "momentum", optim.Momo),
    "momspsmax": Contender("MomSPS_max", "momentum", optim.MomSPSMax),
    "alrsmag": Contender("ALR-SMAG", "momentum", optim.ALRSMAG),
    "adam": Contender("AdamW", "diagonal", partial(torch.optim.AdamW, fused=True)),
    "momoadam": Contender("Momo-Adam", "diagonal", optim.MomoAdam),
    "ngnmd": Contender("NGN-MDv1", "diagonal", partial(optim.NGNMD, decay="adamw")),
    "ngnmdv2": Contender("NGN-MDv2", "diagonal", partial(optim.NGNMD, decay="adamw", version=2)),
    "ngnd": Contender("NGN-D", "diagonal", optim.NGND),
    "adahessian": Contender("AdaHessian", "Newton", optim.AdaHessian),
    "dan": Contender("DAN", "Newton", optim.DAN),
    "dan2": Contender("DAN2", "Newton", optim.DAN2),
    "ngndan": Contender("DAN, NGN step", "Newton", optim.NGNDAN),
}


def _known(name: str) -> str:
    plain = name.lower().replace("-", "").replace("_", "")
    plain = {"adamw": "adam", "ngnmdv1": "ngnmd"}.get(plain, plain)
    if plain not in CONTENDERS:
        raise ValueError(f"{name!r} is none of {', '.join(CONTENDERS)}")
    return plain


ContenderName = Annotated[str, AfterValidator(_known)]


def build_contender(
    name: str,
    params: Iterable[Tensor],
    lr: float,
    *,
    weight_decay: float = 0.0,
    beta2: float = 0.999,
    hessian_every: int = 1,
) -> Optimizer:
    """`beta2` is for averages of squared gradients, and `hessian_every` for the Newton family."""
    _, family, build = CONTENDERS[name]
    options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
    if family == "Newton":
        options["hessian_every"] = hessian_every
    elif family == "diagonal" and name != "ngnd":
        options["betas"] = _MOMENTUM, beta2
    return build(params, **options)
