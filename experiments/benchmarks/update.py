"""The optimizer's update alone, against fused AdamW, from a tiny model to 25M weights and more."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from dinokit.optim import DAN, NGNMD

from .devices import waiting
from .timing import Row

Shapes = list[tuple[int, ...]]
_PEER = "fused AdamW"


def run(*, quick: bool = False, device: str = "cpu") -> list[Row]:
    """Time every step of a run of each optimizer as it is by default, with its compilation."""
    models: dict[str, tuple[Shapes, int]] = {
        "tiny": ([(16, 16), (16,)] * 2, 1000),
        "1000 small tensors": ([(32, 32), (32,)] * 500, 200),
    }
    if not quick:
        models["1M weights"] = ([(512, 512), (512,)] * 4, 2000)
        models["25M weights"] = ([(1024, 1024), (1024,)] * 24, 60)
        models["transformer, 67M"] = (_transformer(width=768, layers=6, tokens=32000), 20)
    return [
        row
        for name, (shapes, steps) in models.items()
        for row in _compare(name, shapes, 4 if quick else steps, device)
    ]


def _transformer(*, width: int, layers: int, tokens: int) -> Shapes:
    linear = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer: Shapes = [*linear, *(shape[:1] for shape in linear), *[(width,)] * 4]
    return [(tokens, width), *layer * layers]


def _processor_time() -> float:
    """Return the time that this process and the compilers that it started have run."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _compare(model: str, shapes: Shapes, steps: int, device: str) -> list[Row]:
    generator = torch.Generator(device).manual_seed(0)
    loss = torch.ones((), device=device)

    def parameters() -> list[torch.Tensor]:
        params = [torch.randn(shape, generator=generator, device=device) for shape in shapes]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param) / 100
        return params

    dan = DAN(params := parameters(), hessian_every=10**9)
    dan.probe(lambda: torch.stack([param.square().sum() for param in params]).sum())
    updates: dict[str, Callable[[], object]] = {
        _PEER: torch.optim.AdamW(parameters(), fused=True).step,
        "NGN-MDv1": partial(NGNMD(parameters()).step, loss=loss),
        "DAN, no probe": partial(dan.step, loss=loss),
    }
    clock = _processor_time if device == "cpu" else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in updates}
    for _ in range(steps):
        for name, update in updates.items():
            start = clock()
            waiting(update, device)()
            times[name].append(clock() - start)
    later = {name: statistics.median(each[steps // 2 :]) for name, each in times.items()}
    return [
        {
            "model": model,
            "optimizer": name,
            "steps": steps,
            "whole run (s)": sum(times[name]),
            "whole run, times fused AdamW": sum(times[name]) / sum(times[_PEER]),
            "later step (ms)": 1e3 * later[name],
            "times fused AdamW": later[name] / later[_PEER],
        }
        for name in updates
    ]
