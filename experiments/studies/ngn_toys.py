"""The small problems of arXiv 2508.15071: stability at large rates, a bound, and a rate."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.optim import Optimizer

from dinokit.data import InputError
from dinokit.data.support.figures import finish, panels
from dinokit.experiments.contenders import CONTENDERS
from dinokit.experiments.rates import exponent
from dinokit.experiments.study import Count, Rates, Report, Several, StudySettings
from dinokit.experiments.sweep import Sweep, Trial, grid, grouped
from dinokit.optim import NGND, NGNM

Oracle = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Gives the loss and the gradient of a batch."""

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "NGN-M": NGNM,
    "NGN-M version 2": lambda params, lr: NGNM(params, lr, version=2),
    "NGN-D": NGND,
    "SGDM": CONTENDERS["sgdm"].make,
    "SGDM, undamped": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
}
_BLOW_UP = 1e100


class Options(StudySettings):
    QUICK: ClassVar[dict[str, Any]] = {
        "rates": (0.01, 1.0, 100.0),
        "steps": 300,
        "rosenbrock_steps": 500,
        "horizons": (30, 100, 300),
        "seeds": 1,
    }

    rates: Rates = (1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
    steps: Count = 2000
    rosenbrock_steps: Count = 20_000
    horizons: Several[Count] = (100, 300, 1000, 3000, 10_000, 30_000)
    seeds: Count = 3


class LeastSquares:
    """The mean of the terms (<a_i, x> - b_i)^2 / 2, each of which can reach 0."""

    def __init__(self, rows: np.ndarray, targets: np.ndarray) -> None:
        self.rows, self.targets = rows, targets
        self.solution = np.linalg.lstsq(rows, targets)[0]
        self.least = float(np.mean((rows @ self.solution - targets) ** 2) / 2)
        self.smoothness = float(np.square(rows).sum(axis=1).max())

    def oracle(self, seed: int | None) -> Oracle:
        """Draw one term for each call, or without a seed take them all."""
        rng = np.random.default_rng(seed)

        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            chosen = slice(None) if seed is None else rng.integers(len(self.rows), size=1)
            rows = self.rows[chosen]
            residuals = rows @ x - self.targets[chosen]
            return residuals @ residuals / (2 * len(rows)), residuals @ rows / len(rows)

        return evaluate

    def excess(self, path: np.ndarray) -> np.ndarray:
        """Return f - f* at each iterate."""
        errors = path - self.solution
        return np.sum(errors @ (self.rows.T @ self.rows) * errors, axis=1) / (2 * len(self.rows))

    def theorem(self, lr: float, steps: int) -> tuple[float, float]:
        """Return NGN-M's largest allowed momentum, and its bound on the mean excess from x = 0.

        Single terms have the least value 0, so the bound's last term vanishes.
        """
        cl = lr * self.smoothness
        inertia = min(cl, 0.5 / ((1 + cl) * (1 + 2 * cl)))
        bound = self.solution @ self.solution / (lr * steps) + 8 * cl * self.least
        return inertia / (1 + inertia), float(bound * (1 + 2 * cl) ** 2)


def descend(
    build: Callable[..., Optimizer], oracle: Oracle, start: Any, steps: int, **options: float
) -> np.ndarray:
    """Return the start and every iterate, with NaN from where the loss has blown up."""
    x = torch.tensor(start, dtype=torch.float64)
    optimizer, path = build([x], **options), np.full((steps + 1, len(x)), np.nan)
    for step in range(steps + 1):
        loss, gradient = oracle(x.numpy())
        if not loss < _BLOW_UP:
            break
        path[step], x.grad = x.numpy(), torch.from_numpy(gradient)
        optimizer.step(partial(float, loss))
    return path


def _rosenbrock(x: np.ndarray) -> tuple[Any, np.ndarray]:
    valley, slope = x[1] - x[0] ** 2, 1 - x[0]
    return 100 * valley**2 + slope**2, np.array([-400 * x[0] * valley - 2 * slope, 200 * valley])


def _diabetes() -> LeastSquares:
    from sklearn.datasets import load_diabetes

    columns = load_diabetes(return_X_y=True)
    return LeastSquares(*((part - part.mean(axis=0)) / part.std(axis=0) for part in columns))


def _quadratic(decades: int) -> LeastSquares:
    """Rows have length 1, so L = 1. The curvatures spread over so many decades."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1000, 20)) * np.logspace(0, -decades / 2, 20)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return LeastSquares(rows, rows.sum(axis=1) + rng.standard_normal(1000))


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    """The problems have at most 20 unknowns, and so run on the CPU."""
    if data is not None:
        raise InputError("ngn-toys takes no --data. Leave it out.")
    diabetes = _diabetes()

    def on_diabetes(trial: Trial, checkpoint: Path) -> dict[str, Any]:
        build, oracle = _OPTIMIZERS[trial["optimizer"]], diabetes.oracle(None)
        excess = diabetes.excess(descend(build, oracle, [0] * 10, options.steps, lr=trial["lr"]))
        return {"value": excess[-options.steps // 10 :].mean(), "largest": excess.max()}

    def on_rosenbrock(trial: Trial, checkpoint: Path) -> dict[str, Any]:
        build, steps = _OPTIMIZERS[trial["optimizer"]], options.rosenbrock_steps
        losses = _rosenbrock(descend(build, _rosenbrock, [-1.2, 1], steps, lr=trial["lr"]).T)[0]
        return {"value": losses[-steps // 10 :].mean(), "largest": losses.max()}

    def on_quadratic(trial: Trial, checkpoint: Path) -> dict[str, Any]:
        name, steps, settings = trial["optimizer"], trial["steps"], {"lr": trial["lr"]}
        quadratic = _quadratic(trial["decades"])
        momentum, bound = quadratic.theorem(trial["lr"], steps)
        settings |= {"momentum": momentum} if name == "NGN-M" else {}
        oracle = quadratic.oracle(trial["seed"])
        path = descend(_OPTIMIZERS[name], oracle, [0] * 20, steps - 1, **settings)
        return {"value": quadratic.excess(path).mean(), "bound": bound}

    seeds, rates = range(options.seeds), options.rates
    trials = grid(optimizer=("NGN-M", "NGN-M version 2", "SGDM"), lr=rates)
    squares = sweep.run("diabetes", on_diabetes, trials, steps=options.steps)
    trials = grid(optimizer=("NGN-M", "SGDM", "SGDM, undamped"), lr=rates)
    valley = sweep.run("rosenbrock", on_rosenbrock, trials, steps=options.rosenbrock_steps)
    trials = grid(optimizer=["NGN-M"], lr=rates, decades=[4], steps=[options.steps], seed=seeds)
    bounded = _means(sweep.run("bound", on_quadratic, trials), "lr")
    trials = grid(optimizer=("NGN-M", "NGN-D"), decades=(1, 4), steps=options.horizons, seed=seeds)
    trials = [trial | {"lr": 3 / math.sqrt(trial["steps"])} for trial in trials]
    by_horizon = _means(sweep.run("rate", on_quadratic, trials), "optimizer", "decades", "steps")
    tables = {
        "Diabetes: f - f* over the last tenth of the steps": _wide(squares),
        "Rosenbrock: f over the last tenth of the steps": _wide(valley),
        "NGN-M's theorem": [
            {"lr": run["lr"], "mean f - f*": run["value"], "bound": run["bound"]} for run in bounded
        ],
        "Mean f - f* of K steps at lr = 3 / sqrt(K)": [
            {"optimizer": name, "decades of curvature": decades}
            | {"exponent of K": exponent(*_columns(runs, "steps", "value"))}
            for (name, decades), runs in grouped(by_horizon, "optimizer", "decades").items()
        ],
    }
    details = {"Diabetes": squares, "Rosenbrock": valley, "By horizon": by_horizon}
    return Report(tables, {"toys": _figure(squares, valley, bounded, by_horizon)}, details)


def _means(trials: list[Trial], *names: str) -> list[Trial]:
    return [
        {key: seeds[0][key] for key in ("optimizer", "decades", "lr", "steps", "bound")}
        | {"value": statistics.fmean(run["value"] for run in seeds)}
        for seeds in grouped(trials, *names).values()
    ]


def _wide(trials: list[Trial]) -> list[dict[str, Any]]:
    return [
        {"lr": lr}
        | {r["optimizer"]: "diverged" if r["value"] is None else r["value"] for r in runs}
        for lr, runs in grouped(trials, "lr").items()
    ]


def _columns(trials: list[Trial], *names: str) -> list[np.ndarray]:
    return [np.array([trial[name] for trial in trials], dtype=float) for name in names]


def _figure(
    squares: list[Trial], valley: list[Trial], bounded: list[Trial], by_horizon: list[Trial]
) -> Figure:
    figure, axes = panels(2, 2)
    labelled = [r | {"optimizer": "{optimizer}, kappa 1e{decades}".format(**r)} for r in by_horizon]
    plots = [
        (squares, "lr", "Diabetes (no point: diverged)", "last f - f*"),
        (valley, "lr", "Rosenbrock (no point: diverged)", "last f"),
        (bounded, "lr", "Stochastic quadratic", "mean f - f*"),
        (labelled, "steps", "The same at lr = 3 / sqrt(steps)", "mean f - f*"),
    ]
    axes[2].loglog(*_columns(bounded, "lr", "bound"), "k--", label="the theorem's bound")
    steps, values = _columns(by_horizon, "steps", "value")
    axes[3].loglog(
        steps, 2 * values[:1] * (steps[:1] / steps) ** 0.5, "k--", label="1 / sqrt(steps)"
    )
    for panel, (trials, across, title, ylabel) in zip(axes, plots, strict=True):
        for name, runs in grouped(trials, "optimizer").items():
            x, y = _columns(runs, across, "value")
            panel.loglog(x, y.clip(min=1e-32), "o-", markersize=4, label=name)
        finish(panel, title=title, xlabel=across, ylabel=ylabel)
    return figure
