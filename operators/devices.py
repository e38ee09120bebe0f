"""Choosing a device, and the precision of products on it."""

import os

import torch

from dinokit.data import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or a GPU if there is one: under `torchrun`, this process's own."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Give cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise InputError(
            f"There is no GPU cuda:{index}: torch {torch.__version__} sees {count}. Use --device "
            "cpu, or install a CUDA build of torch."
        )
    return torch.device("cuda", index)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
