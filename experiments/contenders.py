"""The optimizers that the experiments compare: dinokit's catalogue, and two that need no tuning."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator
from torch import Tensor
from torch.optim import Optimizer

from dinokit.optim.catalogue import CATALOGUE, Entry, plain_name

_WARMUP = 0.1


def _schedule_free(
    params: Iterable[Tensor],
    lr: float,
    total_steps: int,
    betas: tuple[float, float] = (0.9, 0.999),
    weight_decay: float = 0.0,
) -> Optimizer:
    from schedulefree import AdamWScheduleFree

    rise = round(_WARMUP * total_steps)
    optimizer = AdamWScheduleFree(params, lr, betas, weight_decay=weight_decay, warmup_steps=rise)
    optimizer.schedules_itself = True
    return optimizer


def _prodigy(
    params: Iterable[Tensor],
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    weight_decay: float = 0.0,
) -> Optimizer:
    """`lr` is `d_coef`, the setting that its authors say to tune. The schedule has a warm-up."""
    from prodigyopt import Prodigy

    return Prodigy(params, betas=betas, weight_decay=weight_decay, d_coef=lr, safeguard_warmup=True)


CONTENDERS = CATALOGUE | {
    "schedulefree": Entry("Schedule-Free AdamW", "diagonal", _schedule_free),
    "prodigy": Entry("Prodigy", "diagonal", _prodigy),
}


def _known(name: str) -> str:
    if (plain := plain_name(name)) not in CONTENDERS:
        raise ValueError(f"{name!r} is none of {', '.join(CONTENDERS)}")
    return plain


ContenderName = Annotated[str, AfterValidator(_known)]


def build_contender(
    name: str, params: Iterable[Tensor], lr: float, *, beta2: float = 0.999, **offered: Any
) -> Optimizer:
    """Build an optimizer with those of `lr` and the `offered` options that it takes.

    `beta2` is for Adam's divisor. The other families keep their own.
    """
    entry = CONTENDERS[name]
    if entry.family == "diagonal":
        offered["betas"] = 0.9, beta2
    return entry.build(params, offered | {"lr": lr})
