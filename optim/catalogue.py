"""Every optimizer by its name. A new one needs one line here, for training and the experiments."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from .automatic import AutoNGN
from .dan import DAN, DAN2, NGNDAN, AdaHessian, DiagonalNewton
from .muon import Muon
from .newton.optimizer import AveragedNewton
from .ngn import NGN, NGND, NGNM, NGNMD
from .polyak import ALRSMAG, IAM, Momo, MomoAdam, MomSPSMax, SPSMax
from .soap import NGNSOAP, SOAP

_OTHER_NAMES = {"adamw": "adam", "ngnmdv1": "ngnmd"}


class Entry(NamedTuple):
    """An optimizer's name in tables, the kind of its direction, and its constructor."""

    label: str
    family: Literal["momentum", "diagonal", "matrix", "Newton"]
    make: Callable[..., Optimizer]

    def takes(self, option: str) -> bool:
        return option in self._arguments()

    def build(self, params: ParamsT, offered: Mapping[str, Any], **options: Any) -> Optimizer:
        """Build it with `options`, and with those of the `offered` ones that it takes."""
        return self.make(params, **{k: v for k, v in offered.items() if self.takes(k)} | options)

    def _arguments(self) -> dict[str, inspect.Parameter]:
        own = dict(inspect.signature(self.make).parameters)
        if "options" in own:  # It hands these to its base.
            return dict(inspect.signature(self.make.__mro__[1]).parameters) | own  # type: ignore[attr-defined]
        return own


def _damped_momentum(
    params: ParamsT, lr: float = 0.1, momentum: float = 0.9, weight_decay: float = 0.0
) -> Optimizer:
    """u <- b u - (1 - b) c g, which is NGN-M with c in place of its step size."""
    return torch.optim.SGD(params, lr * (1 - momentum), momentum, weight_decay=weight_decay)


CATALOGUE = {
    "sgd": Entry("SGD", "momentum", partial(torch.optim.SGD, lr=1e-2)),
    "sgdm": Entry("SGDM", "momentum", _damped_momentum),
    "ngn": Entry("NGN", "momentum", NGN),
    "ngnm": Entry("NGN-M", "momentum", NGNM),
    "momo": Entry("Momo", "momentum", Momo),
    "spsmax": Entry("SPS_max", "momentum", SPSMax),
    "momspsmax": Entry("MomSPS_max", "momentum", MomSPSMax),
    "alrsmag": Entry("ALR-SMAG", "momentum", ALRSMAG),
    "iam": Entry("IAM", "momentum", IAM),
    "adam": Entry("AdamW", "diagonal", partial(torch.optim.AdamW, weight_decay=0.0, fused=True)),
    "momoadam": Entry("Momo-Adam", "diagonal", MomoAdam),
    "ngnmd": Entry("NGN-MDv1", "diagonal", NGNMD),
    "ngnmdv2": Entry("NGN-MDv2", "diagonal", partial(NGNMD, version=2)),
    "ngnd": Entry("NGN-D", "diagonal", NGND),
    "soap": Entry("SOAP", "matrix", SOAP),
    "ngnsoap": Entry("SOAP, NGN step", "matrix", NGNSOAP),
    "autongn": Entry("AutoNGN", "matrix", AutoNGN),
    "muon": Entry("Muon", "matrix", Muon),
    "adahessian": Entry("AdaHessian", "Newton", AdaHessian),
    "dan": Entry("DAN", "Newton", DAN),
    "dan2": Entry("DAN2", "Newton", DAN2),
    "diagonalnewton": Entry("diagonal Newton", "Newton", DiagonalNewton),
    "ngndan": Entry("DAN, NGN step", "Newton", NGNDAN),
    "averagednewton": Entry("averaged Newton", "Newton", AveragedNewton),
}


def plain_name(name: str) -> str:
    """Return a name as the catalogue spells it.

    >>> plain_name("NGN-MDv1"), plain_name("AdamW")
    ('ngnmd', 'adam')
    """
    plain = re.sub(r"[-_ ]", "", name.lower())
    return _OTHER_NAMES.get(plain, plain)
