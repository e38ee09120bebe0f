"""One training step of the paper's network, beside the same step in plain torch."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import jacrev, vjp, vmap

from dinokit.data import Basis, Description
from dinokit.experiments.benchmarks.devices import waiting
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.operators import Operator, Samples, TrainingSettings, random_directions
from dinokit.operators.devices import choose_device, has_bfloat16
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.training.building import choose_network
from dinokit.operators.training.processes import Processes
from dinokit.operators.training.stepping import Stepper

_INPUTS, _OUTPUTS, _SAMPLES, _DIRECTIONS = 200, 50, 256, 8
_WHOLE, _SKETCHED = "whole", f"{_DIRECTIONS} random directions"


def run(*, quick: bool = False, device: str = "cpu") -> list[Row]:
    """Time gathering a batch of 32, the loss, its gradient and Adam's update."""
    steps = {("vmap(jacrev)", _WHOLE, "float32"): plain_step(device, quick=quick)}
    steps["vmap(vjp)", _SKETCHED, "float32"] = plain_step(device, sketched=True, quick=quick)
    for precision in ["float32", *["bfloat16"] * has_bfloat16(choose_device(device))]:
        for jacobian, loss in ((_WHOLE, "whole"), (_SKETCHED, "sketched")):
            settings = paper_settings(quick).replace(jacobian_loss=loss, precision=precision)
            steps["dinokit", jacobian, precision] = _our_step(settings, device)
    timed = {str(key): waiting(step, device) for key, step in steps.items()}
    seconds = median_seconds(timed, rounds=1 if quick else 30, warmup=1 if quick else 3)
    times = dict(zip(steps, seconds.values(), strict=True))
    plain = {jacobian: time for (method, jacobian, _), time in times.items() if method != "dinokit"}
    return [
        {
            "method": method,
            "Jacobian": jacobian,
            "products": precision,
            "ms": 1e3 * time,
            "against vmap(jacrev), whole Jacobian": plain[_WHOLE] / time,
            "like for like": plain[jacobian] / time,
        }
        for (method, jacobian, precision), time in times.items()
    ]


def plain_step(device: str, *, sketched: bool = False, quick: bool = False) -> Callable[[], object]:
    """Return a step of the paper's recipe, written with `torch.func` and fused Adam."""
    operator, samples = paper_problem(paper_settings(quick), device)
    mlp = copy.deepcopy(operator.reduced.network)
    hidden = [
        part for layer in mlp.get_submodule("hidden").children() for part in (layer, nn.GELU())
    ]
    network = nn.Sequential(*hidden, mlp.get_submodule("last"))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def with_value(x: Tensor) -> tuple[Tensor, Tensor]:
        return (y := network(x)), y

    def step() -> None:
        x, q, target, *_ = samples.take(torch.randint(_SAMPLES, (32,), device=device))
        assert target is not None
        if sketched:
            directions = random_directions(len(x), _DIRECTIONS, _OUTPUTS).to(device)
            y, pull_back, *_ = vjp(network, x)
            (rows,), target = vmap(pull_back, 1, 1)(directions), directions @ target
        else:
            rows, y = vmap(jacrev(with_value, has_aux=True))(x)
        optimizer.zero_grad()
        ((y - q).square().mean() + (rows - target).square().mean()).backward()
        optimizer.step()

    return step


def _our_step(settings: TrainingSettings, device: str) -> Callable[[], object]:
    stepper = Stepper(*paper_problem(settings, device), settings, Processes(choose_device(device)))
    return lambda: stepper(torch.randint(_SAMPLES, (32,)), 0)


def paper_settings(quick: bool) -> TrainingSettings:
    """Return the paper's recipe, or a narrow copy."""
    settings = TrainingSettings(recipe="paper", width=16 if quick else None, directions=_DIRECTIONS)
    return settings.resolved(_SAMPLES, has_jacobians=True)


def paper_problem(
    settings: TrainingSettings, device: str, count: int = _SAMPLES
) -> tuple[Operator, Samples]:
    """Return a new operator of the paper's sizes, and random samples for it."""
    torch.manual_seed(0)
    bases = (Basis(np.eye(n), np.eye(n), np.zeros(n), np.ones(n)) for n in (_INPUTS, _OUTPUTS))
    operator = Operator(
        choose_network(settings, None), Spaces(Description().sized(_INPUTS, _OUTPUTS), *bases)
    )
    shapes = (_INPUTS,), (_OUTPUTS,), (_OUTPUTS, _INPUTS)
    samples = Samples(*(torch.randn(count, *shape) for shape in shapes))
    return operator.to(device), samples.to(device)
