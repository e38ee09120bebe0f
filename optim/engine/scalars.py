"""Arithmetic on the few numbers that steer a step.

On the CPU they are Python floats, which is quickest. On an accelerator they are 0-D tensors that
stay there, so that no step waits for the device. Every function here takes either.
"""

import math
from typing import Any

import torch
from torch import Tensor

Scalar = Any
"""A float, or a tensor. (A union would need a cast at nearly every use.)"""


def on_host(device: torch.device) -> bool:
    """Return whether reading a number from this device is free."""
    return device.type == "cpu"


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(condition, Tensor):
        if not (isinstance(if_true, Tensor) or isinstance(if_false, Tensor)):
            if_true = condition.new_full((), if_true, dtype=_widest(condition.device))
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def positive_part(value: Scalar) -> Scalar:
    return value.clamp(min=0) if isinstance(value, Tensor) else max(value, 0.0)


def at_most(value: Scalar, limit: Scalar) -> Scalar:
    return select(value > limit, limit, value)


def at_least(value: Scalar, limit: Scalar) -> Scalar:
    return select(value < limit, limit, value)


def exp(value: Scalar) -> Scalar:
    return value.exp() if isinstance(value, Tensor) else math.exp(value)


def newest_weight(beta: float, count: Scalar) -> Scalar:
    """Return the weight of the newest of `count` values in a bias-corrected moving average."""
    return (1 - beta) / (1 - beta**count)


def ratio(numerator: Scalar, denominator: Scalar) -> Scalar:
    """Return the quotient, and 0 where the denominator is 0."""
    if isinstance(denominator, int | float):
        return numerator / denominator if denominator else 0.0
    return torch.where(denominator == 0, 0.0, numerator / denominator)


def is_finite(value: Scalar) -> Scalar:
    return value.isfinite() if isinstance(value, Tensor) else math.isfinite(value)


def as_tensor(value: Scalar, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a 0-D tensor. A float is filled in, because a copy from the host would wait."""
    if isinstance(value, Tensor):
        return value.to(device, dtype, non_blocking=not on_host(device))
    return torch.full((), value, dtype=dtype, device=device)
