"""A whole training step of DAN, with a Hessian probe every 10 steps, against Adam's."""

import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from dinokit.optim import DAN, NGNDAN, LossOptimizer

from ..networks import mlp, resnet
from .devices import waiting
from .timing import Row, median_seconds

_PERIOD = 10
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Adam": torch.optim.Adam,
    "fused Adam": partial(torch.optim.Adam, fused=True),
    "DAN": partial(DAN, hessian_every=_PERIOD),
    "NGNDAN": partial(NGNDAN, hessian_every=_PERIOD),
}


def run(*, quick: bool = False, device: str = "cpu") -> list[Row]:
    """Time whole periods of 10 steps: forward pass, backward pass, probe and update."""
    torch.manual_seed(0)
    cases: dict[str, tuple[nn.Module, tuple[int, ...], int]]
    if quick:
        cases = {
            "MLP": (mlp([32, 32, 10]), (16, 32), 1),
            "ResNet8": (resnet(blocks=1, width=4), (4, 3, 8, 8), 1),
        }
    else:
        cases = {
            "MLP 784-512-512-10, ReLU": (mlp([784, 512, 512, 10]), (128, 784), 21),
            "MLP 100-256x4-10, GELU": (mlp([100, *[256] * 4, 10], nn.GELU), (512, 100), 21),
            "ResNet8": (resnet(blocks=1), (64, 3, 32, 32), 7),
            "ResNet20": (resnet(), (32, 3, 32, 32), 5),
        }
    rows: list[Row] = []
    for name, (model, shape, rounds) in cases.items():
        batches = [
            (torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device))
            for _ in range(_PERIOD)
        ]
        periods = {
            label: waiting(_period(copy.deepcopy(model).to(device), build, batches), device)
            for label, build in _OPTIMIZERS.items()
        }
        # Ratios are taken within a round, since the machine's speed can change between two.
        times = [median_seconds(periods, rounds=1, warmup=int(k == 0)) for k in range(rounds)]
        rows += [
            {
                "model": name,
                "batch": shape[0],
                "optimizer": label,
                "mean step (ms)": 1e3 * statistics.median(t[label] for t in times) / _PERIOD,
                "times Adam": statistics.median(t[label] / t["Adam"] for t in times),
                "times fused Adam": statistics.median(t[label] / t["fused Adam"] for t in times),
            }
            for label in periods
        ]
    return rows


def _period(
    model: nn.Module,
    build: Callable[..., torch.optim.Optimizer],
    batches: list[tuple[torch.Tensor, torch.Tensor]],
) -> Callable[[], None]:
    # So small a rate keeps all copies of the model alike, and their numbers normal.
    optimizer = build(model.parameters(), lr=1e-7)
    backward = optimizer.backward if isinstance(optimizer, LossOptimizer) else torch.Tensor.backward

    def train() -> None:
        for inputs, labels in batches:
            optimizer.zero_grad()
            backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()

    return train
