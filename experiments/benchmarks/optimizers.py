"""The `fast` recipe on `line` with each optimizer, judged on validation samples."""

import copy
from functools import partial
from pathlib import Path

import torch

from dinokit.data import open_dataset
from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.runs import dataset
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.experiments.operator_runs import OperatorRuns
from dinokit.operators import (
    Operator,
    TrainingSettings,
)
from dinokit.operators.devices import choose_device
from dinokit.operators.training.optimizers import build_optimizer
from dinokit.operators.training.processes import Processes

_MIDDLE_RATES = {
    "soap": 7e-3,
    "ngnsoap": 2e-2,
    "muon": 1e-2,
    "adam": 1e-2,
    "ngnmd": 3e-3,
    "ngndan": 2e-2,
    "dan": 3e-3,
}
_STEPS_PER_REFRESH = 20


def run(*, quick: bool = False, device: str = "cpu", out: Path | None = None) -> list[Row]:
    """Give every optimizer the same epochs at three rates. No test sample is read."""
    test, validation, training = (5, 5, 20) if quick else (500, 250, 4250)
    s = TrainingSettings(recipe="fast", epochs=1 if quick else 12)
    with working_folder(out) as root:
        mesh = {"cells": 8} if quick else {}
        data = open_dataset(dataset(root, "line", test + validation + training, **mesh))
        judging = data.subset(slice(test, test + validation))
        fitting = data.subset(slice(test + validation, test + validation + training))
        runs = OperatorRuns(fitting, judging, s, Processes(choose_device(device)))

    def trial(name: str, lr: float) -> Row:
        operator, history = runs.train(optimizer=name, lr=lr)
        row: Row = {"optimizer": name, "lr": lr}
        if operator is None:
            return row | dict.fromkeys(["output error", "Jacobian error", "seconds"], "diverged")
        last = {key: value or 0.0 for key, value in history[-1].items()}
        row["output error"] = last["validation_output_error"]
        return row | {
            "Jacobian error": last["validation_jacobian_error"],
            "seconds": last["seconds"],
        }

    factors = (1.0,) if quick else (1 / 3, 1.0, 3.0)
    rows = [trial(name, lr * factor) for name, lr in _MIDDLE_RATES.items() for factor in factors]
    return [*rows, _soap_row(runs.untrained, runs.settings, rounds=1 if quick else 5)]


def _soap_row(operator: Operator, settings: TrainingSettings, *, rounds: int) -> Row:
    """Time SOAP's update alone on the CPU, in float32, beside that of `pytorch-optimizer`."""
    from pytorch_optimizer import SOAP

    ours, theirs = (list(copy.deepcopy(operator).parameters()) for _ in range(2))
    optimizers = {
        "dinokit": build_optimizer(list(ours), settings, torch.float32),
        "pytorch-optimizer": SOAP(theirs, precondition_frequency=_STEPS_PER_REFRESH),
    }
    for param in (*ours, *theirs):
        param.grad = torch.randn_like(param)

    def steps(optimizer: torch.optim.Optimizer) -> None:
        for _ in range(_STEPS_PER_REFRESH):
            optimizer.step()

    seconds = median_seconds({k: partial(steps, o) for k, o in optimizers.items()}, rounds=rounds)
    return {f"{k} SOAP update ms": 1e3 * time / _STEPS_PER_REFRESH for k, time in seconds.items()}
