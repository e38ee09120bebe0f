"""The optimizer of a training run, and its learning rate over time."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dinokit.data import InputError
from dinokit.data.support.settings import unknown_name
from dinokit.operators.training.settings import TrainingSettings
from dinokit.optim.catalogue import CATALOGUE, plain_name

_WARMUP, _DECAY = 0.08, 1.2
_FULL_BATCH, _WIDTH_OF_HALF_RATE = 120, 256
_SOAP = {"betas": (0.85, 0.95), "weight_decay": 0.3, "spike": 1.5, "largest_side": 384}
# Gradients grow fast as the last layer leaves zero, and a heavier ball then overshoots.
_NGNMD = {"lr": 1e-3, "betas": (0.7, 0.999)}
_TUNED: dict[str, dict[str, Any]] = {
    "soap": _SOAP | {"full_batch_lr": 1.2e-2},
    "ngnsoap": _SOAP | {"full_batch_lr": 1.2e-2},
    "muon": {"weight_decay": 0.1},
    "ngnmd": _NGNMD,
    "ngnmdv2": _NGNMD,
    "ngndan": {"lr": 2e-2},
    "diagonalnewton": {"lr": 1e-2},
}
"""The recipes' settings, where operators train better than with an optimizer's own defaults."""


def optimizer_names() -> list[str]:
    """Return the name of every optimizer that training can use."""
    return sorted(CATALOGUE)


def optimizer_name(name: str) -> str:
    """Return the plain form of a name such as NGN-MD, or raise if there is no such optimizer."""
    if (plain := plain_name(name)) not in CATALOGUE:
        raise unknown_name("optimizer", name, optimizer_names())
    return plain


def build_optimizer(
    params: list[Tensor], settings: TrainingSettings, products: torch.dtype, *, steps: int = 1
) -> Optimizer:
    """Build the optimizer that resolved settings name, for a run of so many `steps`."""
    name = optimizer_name(settings.optimizer or "")
    options = dict(_TUNED.get(name, {}))
    if rate := options.pop("full_batch_lr", None):
        # The noise of a small batch makes the full rate unstable, and so does a wide network.
        by_batch = ((settings.batch_size or _FULL_BATCH) / _FULL_BATCH) ** 0.4
        by_width = (_WIDTH_OF_HALF_RATE / (settings.width or 1)) ** 1.6 / 2
        options["lr"] = rate * min(1.0, by_batch, by_width)
    given = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    options |= {key: value for key, value in given.items() if value is not None}
    options |= settings.optimizer_options
    try:
        if "betas" in options:
            options["betas"] = tuple(options["betas"])
        offered = {"products": products, "total_steps": steps}
        return CATALOGUE[name].build(params, offered, **options)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The optimizer {name} cannot be used with these settings: {error}"
        ) from None


def rate_factor(schedule: str | None, start: float, end: float) -> float:
    """Return the share of the learning rate for a step that covers this part of the run."""
    if schedule == "step":
        return 0.1 if start >= 0.75 else 1.0
    return min(end / _WARMUP, ((1 - start) / (1 - _WARMUP)) ** _DECAY, 1.0)
