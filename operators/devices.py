"""Choosing a device, and the precision of products on it."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from dinokit.data import InputError
from dinokit.data.support.launchers import launch

_WORK_FOR_A_GPU = 2**26  # A CPU core does so many multiplications in the time of a pass's launches.
_NUMBERS_AT_ONCE = 2**18


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or a GPU if there is one.

    That is the one chosen by `torch.cuda.set_device`, or else under a launcher this process's own.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Give cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (index := device.index) is None:
        # A launcher may show each process only its own GPU.
        index = (torch.cuda.current_device() or launch().local_rank) if count > 1 else 0
    if index >= count:
        raise InputError(
            f"There is no GPU cuda:{index}: torch {torch.__version__} sees {count}. Use --device "
            "cpu, or install a CUDA build of torch."
        )
    return torch.device("cuda", index)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    is_native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return is_native and torch.backends.mkldnn.is_available()


def device_for(operator: Any, rows: int) -> torch.device:
    """Return the operator's own device if a pass of so many rows repays a GPU, and else the CPU."""
    weights = sum(weight.numel() for weight in operator.parameters())
    # A spatial network applies its weights at every point, and so has work for a GPU anyway.
    is_spatial = getattr(operator.reduced.network, "is_spatial", False)
    repays = is_spatial or rows * weights >= _WORK_FOR_A_GPU
    return operator.input_mean.device if repays else torch.device("cpu")


def exact_dtype(device: torch.device) -> torch.dtype:
    """Return the cheapest type whose products keep 7 digits. With TF32 on, float32's keep 3."""
    backend: Any = torch.backends.mkldnn  # The module's class adds `matmul`.
    is_exact = backend.matmul.fp32_precision in ("none", "ieee")
    return torch.float32 if is_exact and device.type == "cpu" else torch.float64


def precise_copy(
    operator: Any, device: torch.device, dtype: torch.dtype | None = None
) -> nn.Module:
    """Return a frozen copy of `operator.reduced`, in `dtype` or else in one that is exact."""
    dtype = dtype or torch.promote_types(operator.input_mean.dtype, exact_dtype(device))
    with torch.inference_mode(False):
        network = copy.deepcopy(operator.reduced).to(device)
        network = network.double() if dtype == torch.float64 else network.float()
    return network.eval().requires_grad_(False)


@torch.no_grad()
def evaluated(network: Any, z: np.ndarray) -> np.ndarray:
    """Return the reduced outputs of rows, in float64, from a few rows at a time."""
    inputs = torch.tensor(z).to(network.input_scale)
    with torch.autocast(inputs.device.type, enabled=False):
        parts = [network(part) for part in inputs.split(max(1, _NUMBERS_AT_ONCE // z.shape[1]))]
    return torch.cat(parts).double().numpy(force=True)
