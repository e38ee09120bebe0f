"""The optimizer's update alone, against fused AdamW, from a tiny model to 25M weights and more."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dinokit.optim import DAN, NGNMD

from .devices import waiting
from .timing import Row, median_seconds

Shapes = list[tuple[int, ...]]
_PEER = "fused AdamW"
# Smaller models are still uncompiled at their tenth step, so they are also timed as they run later.
_SMALL = 10**7


def run(*, quick: bool = False, device: str = "cpu") -> list[Row]:
    """Time each optimizer, as constructed by default, at its first step and from its tenth on."""
    models: dict[str, tuple[Shapes, int]] = {
        "tiny": ([(16, 16), (16,)] * 2, 1001),
        "1000 small tensors": ([(32, 32), (32,)] * 500, 51),
    }
    if not quick:
        models["1M weights"] = ([(512, 512), (512,)] * 4, 51)
        models["25M weights"] = ([(1024, 1024), (1024,)] * 24, 101)
        models["transformer, 67M"] = (_transformer(width=768, layers=6, tokens=32000), 41)
    return [
        row
        for name, (shapes, rounds) in models.items()
        for row in _compare(name, shapes, 3 if quick else rounds, device)
    ]


def _transformer(*, width: int, layers: int, tokens: int) -> Shapes:
    linear = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer: Shapes = [*linear, *(shape[:1] for shape in linear), *[(width,)] * 4]
    return [(tokens, width), *layer * layers]


def _repeated(call: Callable[[], object], times: int) -> Callable[[], object]:
    return lambda: [call() for _ in range(times)]


def _compare(model: str, shapes: Shapes, rounds: int, device: str) -> list[Row]:
    generator = torch.Generator(device).manual_seed(0)
    loss = torch.ones((), device=device)

    def parameters() -> list[torch.Tensor]:
        params = [torch.randn(shape, generator=generator, device=device) for shape in shapes]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param) / 100
        return params

    def ngn(**options: Any) -> Callable[[], object]:
        return partial(NGNMD(parameters(), **options).step, loss=loss)

    def dan(**options: Any) -> Callable[[], object]:
        params = parameters()
        optimizer = DAN(params, hessian_every=10**9, **options)
        optimizer.probe(lambda: torch.stack([param.square().sum() for param in params]).sum())
        return partial(optimizer.step, loss=loss)

    updates = {
        _PEER: torch.optim.AdamW(parameters(), fused=True).step,
        "NGN-MDv1": ngn(),
        "DAN, no probe": dan(),
    }
    if sum(map(math.prod, shapes)) < _SMALL:
        updates["NGN-MDv1, compile=True"] = ngn(compile=True)
        updates["DAN, no probe, compile=True"] = dan(compile=True)
    updates = {name: waiting(update, device) for name, update in updates.items()}
    default = {"default AdamW": waiting(torch.optim.AdamW(parameters()).step, device)}
    first = median_seconds(updates | default, rounds=1, warmup=0)
    eight = {name: _repeated(update, 8) for name, update in (updates | default).items()}
    warming = median_seconds(eight, rounds=1, warmup=0)
    later = median_seconds(updates, rounds=rounds, warmup=0)
    later |= median_seconds(default, rounds=rounds // 4 + 1, warmup=0)
    return [
        {
            "model": model,
            "optimizer": name,
            "first step (ms)": 1e3 * first[name],
            "steps 2 to 9 (s)": warming[name],
            "later step (ms)": 1e3 * later[name],
            "times fused AdamW": later[name] / later[_PEER],
        }
        for name in later
    ]
