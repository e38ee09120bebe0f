"""Gradient descent with the norm test, against fixed batches and full gradients."""

import functools
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from dinokit.data import InputError
from dinokit.data.support.figures import finish, panels
from dinokit.experiments.rates import exponent, spaced
from dinokit.experiments.study import Count, Report, Several, StudySettings
from dinokit.experiments.sweep import Sweep, Trial, grid, grouped, matching
from dinokit.optim import GeneralizedLinearModel, GrowthSchedule, NoiseEstimate, NormTest, minimize
from dinokit.optim.sampling.growth import BatchGrowth, batch_size
from dinokit.optim.sampling.hessian_batches import random_subset
from dinokit.optim.seeding import generator_at

_THEORY = {
    "strongly convex": ("f - f*", "linear", 1),
    "convex": ("f - f*", "1/k", 2),
    "nonconvex": ("smallest |grad f|^2 so far", "1/k", 2),
}
_ADAPTIVE = ("norm test", "norm test, summable")
_COVERED = {(kind, rule) for kind in _THEORY for rule in _ADAPTIVE} - {
    ("strongly convex", _ADAPTIVE[1])
}
_FIRST_BATCH, _STEP = 16, 0.25


class Options(StudySettings):
    QUICK: ClassVar[dict[str, Any]] = {
        "samples": 100_000,
        "features": 20,
        "passes": 10,
        "max_steps": 1000,
        "seeds": 1,
    }

    samples: Count = 400_000
    features: Count = 50
    passes: Count = 40
    """The budget of sample gradients, in passes over the data."""
    max_steps: Count = 10_000
    batches: Several[Count] = (64, 2048)
    seeds: Count = 3


class _Problem:
    """A linear model whose features have falling variances, scaled so that curvatures are <= 1.

    The strongly convex one is logistic regression with 5 features, so few that its linear rate sets
    in long before the batch holds the data. The others fit noisy targets, by squares or by the
    Cauchy loss. Their variances fall over six decades and the solution has equal entries, which is
    the case in which gradient descent is no faster than 1/k.
    """

    def __init__(self, kind: str, options: Options, device: torch.device) -> None:
        rng = np.random.default_rng(0)
        count, decades = (5, 1) if kind == "strongly convex" else (options.features, 6)
        sizes = np.logspace(0, -decades / 2, count)
        features = rng.standard_normal((options.samples, count)) * sizes
        scores = features.sum(axis=1)
        targets = scores + rng.standard_normal(len(scores))
        choice: dict[str, Any] = {"family": "gaussian" if kind == "convex" else _cauchy}
        if kind == "strongly convex":
            targets = np.sign(scores + rng.logistic(size=len(scores)))
            features, choice = 2 * features, {"l2": 0.01}
        data = (torch.as_tensor(array, device=device) for array in (features, targets))
        self.model = GeneralizedLinearModel(*data, **choice)
        self._least = None if kind == "nonconvex" else minimize(self.model, method="newton").loss

    def error(self, x: Tensor) -> float:
        at_x = self.model.at(x)
        if self._least is None:
            return float(at_x.gradient.square().sum())
        return max(at_x.value - self._least, 1e-16)

    def descend(self, rule: BatchGrowth, seed: int, options: Options) -> dict[str, Any]:
        """Return the error at some steps, with the sample gradients so far and the batch size."""
        model, generator = self.model, generator_at(seed, "batches")
        x, size, used, noise = model.starting_point(None), 0, 0, None
        marks, records = set(spaced(options.max_steps, 120)), []
        for step in range(1, options.max_steps + 1):
            size = batch_size(rule, step - 1, size, model.samples, noise)
            whole = size == model.samples
            rows = slice(None) if whole else random_subset(model.samples, size, generator)
            at_x = model.subset(rows).at(x)
            if rule.needs_noise:
                noise = NoiseEstimate(at_x.variance(), float(at_x.gradient.square().sum()))
            x, used = x - _STEP * at_x.gradient, used + size
            spent = used >= options.passes * model.samples
            if spent or step in marks:
                records.append((step, used, size, self.error(x)))
            if spent:
                break
        steps, counts, sizes, errors = zip(*records, strict=True)
        lowest = np.minimum.accumulate(errors) if self._least is None else errors
        return {"steps": steps, "gradients": counts, "sizes": sizes, "errors": lowest}


def _cauchy(z: Tensor, y: Tensor) -> Tensor:
    return torch.log1p((z - y).square()) / 2


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    """Every method takes the same step length, so that only the batches differ."""
    if data is not None or options.samples < 4 * options.features:
        raise InputError("adaptive-sampling takes no --data, and needs 4 samples for each feature.")
    rules: dict[str, BatchGrowth] = {
        _ADAPTIVE[0]: NormTest(_FIRST_BATCH),
        _ADAPTIVE[1]: NormTest(_FIRST_BATCH, iota=1.0, iota_power=1.1),
        **{f"batch {size}": GrowthSchedule({0: size}) for size in options.batches},
        "full gradient": GrowthSchedule({0: options.samples}),
    }
    problem = functools.lru_cache(maxsize=1)(
        lambda kind: _Problem(kind, options, sweep.processes.device)
    )

    def work(trial: Trial, checkpoint: Path) -> dict[str, Any]:
        return problem(trial["problem"]).descend(rules[trial["method"]], trial["seed"], options)

    trials = grid(problem=_THEORY, method=rules, seed=range(options.seeds))
    common = options.model_dump(exclude={"batches", "seeds", "quick"})
    runs = sweep.run("descent", work, trials, **common)
    groups = grouped(runs, "problem", "method")
    tables = {
        "Median error after so many passes over the data": [
            _budget_row(seeds, options) for seeds in groups.values()
        ],
        "Fitted rates": [
            _rate_row(seeds, options) for key, seeds in groups.items() if key in _COVERED
        ],
    }
    return Report(tables, {"rates": _figure(matching(runs, seed=0))}, {})


def _budget_row(seeds: list[Trial], options: Options) -> dict[str, Any]:
    """A fixed batch that has run out of steps keeps its last error: it has stalled by then."""
    row = {name: seeds[0][name] for name in ("problem", "method")}
    for passes in (0.01, 0.1, 1, options.passes):
        budget = passes * options.samples
        errors = [np.interp(budget, run["gradients"], run["errors"], left=np.nan) for run in seeds]
        row[f"{passes:g}"] = None if np.isnan(middle := np.median(errors)) else middle
    return row


def _rate_row(seeds: list[Trial], options: Options) -> dict[str, Any]:
    """Fit the last two thirds of the steps whose batches hold at most a quarter of the samples."""
    steps, counts, sizes, errors = (
        np.concatenate([run[key] for run in seeds])
        for key in ("steps", "gradients", "sizes", "errors")
    )
    kept = sizes <= options.samples / 4
    kept &= steps >= steps[kept].max(initial=0) / 3
    steps, counts, errors = steps[kept], counts[kept], errors[kept]
    _, rate, cost = _THEORY[seeds[0]["problem"]]
    fitted = "-"
    if (power := exponent(steps, errors)) is not None:
        factor = np.exp(np.polyfit(steps, np.log(errors), 1)[0])
        fitted = f"{factor:.3f}^k" if rate == "linear" else f"k^{power:.2f}"
    return {name: seeds[0][name] for name in ("problem", "method")} | {
        "error": fitted,
        "theory": rate,
        "sample gradients, power of 1/eps": exponent(1 / errors, counts),
        "in theory at most": cost,
    }


def _figure(runs: list[Trial]) -> Figure:
    figure, axes = panels(len(_THEORY), 2)
    for column, (kind, (measure, rate, _)) in enumerate(_THEORY.items()):
        top, bottom, own = axes[column], axes[column + len(_THEORY)], matching(runs, problem=kind)
        for run in own:
            top.loglog(run["gradients"], run["errors"], label=run["method"])
            bottom.semilogy(run["steps"], run["errors"])
        finish(top, title=kind.capitalize(), xlabel="sample gradients", ylabel=measure)
        last = 1.2 * own[0]["steps"][-1]
        scale = {"xlim": (0, last)} if rate == "linear" else {"xscale": "log"}
        finish(bottom, xlabel="step k", ylabel=measure, **scale)
    return figure
