"""Recognising a user's network by its values, since a model file holds none of its code."""

import copy

import numpy as np
import torch
from torch import nn

_INPUTS = 8
_TOLERANCE = 1e-5


def probe(network: nn.Module, inputs: int) -> dict[str, np.ndarray]:
    """Return some inputs, and the network's values at them in both of its modes."""
    x = np.random.default_rng(0).standard_normal((_INPUTS, inputs))
    return {"inputs": x, "eval": _values(network, x, False), "train": _values(network, x, True)}


def responds_as(network: nn.Module, stored: dict[str, np.ndarray], in_training: bool) -> bool:
    """Whether it gives the values of `probe`. Dropout and the like count only `in_training`."""
    for mode in ("eval", "train")[: 1 + in_training]:
        found, wanted = _values(network, stored["inputs"], mode == "train"), stored[mode]
        allowed = _TOLERANCE * np.abs(np.nan_to_num(wanted)).max()
        if found.shape != wanted.shape or not np.allclose(
            found, wanted, 0, allowed, equal_nan=True
        ):
            return False
    return True


@torch.no_grad()
def _values(network: nn.Module, x: np.ndarray, training: bool) -> np.ndarray:
    own = copy.deepcopy(network).to("cpu", torch.float32).double().train(training)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return np.asarray(own(torch.tensor(x)))
