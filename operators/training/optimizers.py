"""Choosing an optimizer by its name, and its learning rate over time."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dinokit import optim
from dinokit.data import InputError
from dinokit.data.support.settings import unknown_name
from dinokit.operators.training.settings import TrainingSettings
from dinokit.operators.training.soap import SOAP

_WARMUP, _DECAY = 0.08, 1.2
_SOAP_RATE, _FULL_BATCH = 7e-3, 120
_SOAP: dict[str, Any] = {"betas": (0.85, 0.95), "weight_decay": 0.3}


class _Muon(torch.optim.AdamW):
    """torch's Muon for matrices, which is all that it takes, and AdamW for the rest."""

    def __init__(
        self, params: list[Tensor], lr: float, weight_decay: float, **options: Any
    ) -> None:
        rest = [{"params": [p for p in params if p.ndim != 2]}]
        super().__init__(rest, lr=lr, weight_decay=weight_decay)
        options = {"adjust_lr_fn": "match_rms_adamw", **options}
        matrices = [p for p in params if p.ndim == 2]
        self._muon = torch.optim.Muon(matrices, lr=lr, weight_decay=weight_decay, **options)

    def step(self, closure: Any = None) -> Any:
        self._muon.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self._muon.step()
        return super().step(closure)

    def state_dict(self) -> dict[str, Any]:
        return {"rest": super().state_dict(), "matrices": self._muon.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict["rest"])
        self._muon.load_state_dict(state_dict["matrices"])


def _catalogue() -> dict[str, Callable[..., Optimizer]]:
    exported = {name.lower(): getattr(optim, name) for name in optim.__all__}
    ours = {k: v for k, v in exported.items() if isinstance(v, type) and issubclass(v, Optimizer)}
    del ours["lossoptimizer"]
    # Gradients grow fast as the last layer leaves zero, and a slow second moment lags behind them.
    ngnmd = partial(optim.NGNMD, lr=1e-3, betas=(0.9, 0.95))
    return ours | {
        "soap": partial(SOAP, **_SOAP),
        "ngnsoap": partial(SOAP, **_SOAP, ngn=True),
        "muon": partial(_Muon, lr=1e-2, weight_decay=0.1),
        "adam": partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.0, fused=True),
        "sgd": partial(torch.optim.SGD, lr=1e-2),
        "ngnmd": ngnmd,
        "ngnmdv1": ngnmd,
        "ngnmdv2": partial(ngnmd, version=2),
        "ngndan": partial(optim.NGNDAN, lr=2e-2),
    }


def optimizer_names() -> list[str]:
    """Return the name of every optimizer that training can use."""
    return sorted(_catalogue())


def optimizer_name(name: str) -> str:
    """Return the plain form of a name such as NGN-MD, or raise if there is no such optimizer."""
    plain = re.sub(r"[-_ ]", "", name.lower()).replace("adamw", "adam")
    if plain not in (known := optimizer_names()):
        raise unknown_name("optimizer", name, known)
    return plain


def build_optimizer(
    params: list[Tensor], settings: TrainingSettings, products: torch.dtype
) -> Optimizer:
    """Build the optimizer that resolved settings name, with its own default for what they leave."""
    name = optimizer_name(settings.optimizer or "")
    given = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if name.endswith("soap"):
        # The noise of a small batch makes the full rate unstable.
        share = min(1.0, (settings.batch_size or _FULL_BATCH) / _FULL_BATCH) ** 0.6
        options = {"products": products, "lr": _SOAP_RATE * share} | options
    if "betas" in (extra := dict(settings.optimizer_options)):
        extra["betas"] = tuple(extra["betas"])
    try:
        return _catalogue()[name](params, **(options | extra))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The optimizer {name} cannot be used with these settings: {error}"
        ) from None


def rate_factor(schedule: str | None, start: float, end: float) -> float:
    """Return the share of the learning rate for a step that covers this part of the run."""
    if schedule == "step":
        return 0.1 if start >= 0.75 else 1.0
    return min(end / _WARMUP, ((1 - start) / (1 - _WARMUP)) ** _DECAY, 1.0)
