"""The DINO table of arXiv 2408.07268 with more optimizers, and the worth of Jacobians."""

import functools
import math
from pathlib import Path
from typing import Any, ClassVar, Literal

from matplotlib.figure import Figure

from dinokit.data import Dataset, InputError
from dinokit.data.support.figures import finish, panels
from dinokit.experiments.operator_runs import OperatorRuns, preset_dataset
from dinokit.experiments.sensitivity import best_rate, by_rate, draw_curves, sensitivity
from dinokit.experiments.study import Count, Rates, Report, Several, StudySettings, half_decades
from dinokit.experiments.sweep import Sweep, Trial, grid, grouped, matching
from dinokit.operators import Operator, TrainingSettings, evaluate, split_dataset, train
from dinokit.optim.catalogue import CATALOGUE

Name = Literal["sgd", "adam", "adahessian", "dan", "dan-printed", "dan2", "ngnmd", "ngndan"]
_LABELS: dict[Name, str] = {
    "sgd": "SGD",
    "adam": "Adam",
    "adahessian": "AdaHessian",
    "dan": "DAN",
    "dan-printed": "DAN as printed",
    "dan2": "DAN2",
    "ngnmd": "NGN-MDv1",
    "ngndan": "DAN, NGN step",
}
_PUBLISHED_OUTPUT_ERRORS = {"sgd": 0.042, "adahessian": 0.010, "dan": 0.007}
_ERRORS = ("output_error", "jacobian_error")
_RATES_TRIED, _FINER = 3, 1.7


class Options(StudySettings):
    QUICK: ClassVar[dict[str, Any]] = {
        "cells": 8,
        "train_samples": 64,
        "test_samples": 8,
        "rank": 16,
        "width": 32,
        "epochs": 8,
        "tuning_epochs": 2,
        "rates": (0.003, 0.03, 0.3),
        "sample_counts": (16, 64),
    }

    line: Several[Name] = tuple(_LABELS)
    wells: Several[Name] = ("adam", "dan", "ngnmd")
    rates: Rates = half_decades(1e-3, 10)
    tuning_epochs: Count = 3
    epochs: Count = 100
    jacobian_loss: Literal["whole", "sketched"] = "whole"
    precision: Literal["float32", "bfloat16"] = "float32"
    sample_counts: Several[Count] = (50, 150, 500, 1500, 4500)
    train_samples: Count = 4500
    test_samples: Count = 500
    cells: Count | None = None
    rank: Count = 200
    width: Count = 400
    seed: int = 0


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    """`data` is a folder for the datasets `line` and `wells`. What it lacks is generated."""
    if max(options.sample_counts, default=0) > options.train_samples:
        raise InputError("sample_counts cannot exceed train_samples. Lower them.")
    problems = {"line": options.line, "wells": options.wells}
    root = data or sweep.folder / ("quick-data" if options.quick else "data")
    samples = options.train_samples + options.test_samples
    tables = {
        name: _Table(preset_dataset(sweep, root / name, samples, options.cells), options, sweep)
        for name in problems
        if problems[name] or (name == "line" and options.sample_counts)
    }
    tuning = {name: table.tune(problems[name]) for name, table in tables.items()}
    counts = tables["line"].over_sample_counts() if options.sample_counts else []
    finals = {name: table.finish(tuning[name]) for name, table in tables.items()}
    rows = [
        _row(name, final, _curves([run for run in tuning[name] if run["lr"] in options.rates]))
        for name in tables
        for final in finals[name]
    ]
    figures = {name: _figure(name, tuning[name], finals[name]) for name in tables if finals[name]}
    return Report(
        {"Test errors": rows, "Test errors by samples, fast recipe": counts},
        figures | ({"samples": _samples_figure(counts)} if counts else {}),
        {f"Short runs on {name}": trials for name, trials in tuning.items()},
    )


class _Table:
    """The runs on one problem. Rates are picked on training samples that the short runs omit."""

    def __init__(self, data: Dataset, options: Options, sweep: Sweep) -> None:
        self._data, self._options, self._sweep = data, options, sweep
        shared = options.model_dump(include={"train_samples", "test_samples", "seed"})
        self._settings = TrainingSettings(
            recipe="paper",
            input_rank=options.rank,
            width=options.width,
            precision=options.precision,
            **shared,
        )
        self._training, self._test = split_dataset(data, self._settings)
        self._split = shared | {"data": [self._training.checksum, self._test.checksum]}
        self._common = self._split | options.model_dump(include={"rank", "width", "precision"})

    def tune(self, optimizers: tuple[Name, ...]) -> list[Trial]:
        """Try the grid, and then one rate on either side of each optimizer's best."""
        common = self._common | {"epochs": self._options.tuning_epochs}
        trials = grid(optimizer=optimizers, lr=self._options.rates)
        coarse = self._sweep.run("rates", self._short_run, trials, **common)
        trials = [
            {"optimizer": name, "lr": float(f"{best_rate(curve) * factor:.2g}")}
            for name, curve in _curves(coarse).items()
            for factor in (1 / _FINER, _FINER)
        ]
        trials = [trial for trial in trials if not matching(coarse, **trial)]
        return coarse + self._sweep.run("finer-rates", self._short_run, trials, **common)

    def finish(self, tuning: list[Trial]) -> list[Trial]:
        """Train at each optimizer's best rate, and at the next lower one if that diverges."""
        curves = _curves(tuning)
        waiting = [{"optimizer": name, "lr": best_rate(curve)} for name, curve in curves.items()]
        common = self._common | self._options.model_dump(include={"epochs", "jacobian_loss"})
        finals: dict[str, Trial] = {}
        for attempt in range(_RATES_TRIED):
            done = self._sweep.run("training", self._full_run, waiting, **common) if waiting else []
            finals |= {run["optimizer"]: run | {"diverged_before": attempt} for run in done}
            waiting = [
                {"optimizer": run["optimizer"], "lr": max(lower)}
                for run in done
                if run["output_error"] is None
                and (lower := [lr for lr in curves[run["optimizer"]] if lr < run["lr"]])
            ]
        return list(finals.values())

    def over_sample_counts(self) -> list[Trial]:
        def work(trial: Trial, checkpoint: Path) -> dict[str, Any]:
            given = self._settings.model_dump(include={"test_samples", "seed"})
            given |= {
                "train_samples": trial["samples"],
                "device": str(self._sweep.processes.device),
            }
            if not trial["jacobians"]:
                given |= {"jacobian_loss": "none", "input_basis": "kle"}
            result = train(self._data, recipe="fast", **given).test
            return {name: getattr(result, name) for name in _ERRORS}

        trials = grid(samples=self._options.sample_counts, jacobians=(True, False))
        return self._sweep.run("samples", work, trials, **self._split)

    @functools.cached_property
    def _short_runs(self) -> OperatorRuns:
        held = max(2, len(self._training) // 18)
        parts = self._training.subset(slice(held, None)), self._training.subset(slice(held))
        return OperatorRuns(*parts, self._settings, self._sweep.processes)

    @functools.cached_property
    def _full_runs(self) -> OperatorRuns:
        return OperatorRuns(self._training, None, self._settings, self._sweep.processes)

    def _short_run(self, trial: Trial, checkpoint: Path) -> dict[str, Any]:
        """Score by the geometric mean of the two validation errors. Predicting 0 scores 1."""
        changes = _optimizer(trial) | {"epochs": self._options.tuning_epochs}
        operator, history = self._short_runs.train(None, jacobian_loss="sketched", **changes)
        if operator is None:
            return {"first_error": 1.0, "error": None}
        errors = {name: history[-1][f"validation_{name}"] or 0.0 for name in _ERRORS}
        return errors | {"first_error": 1.0, "error": math.sqrt(math.prod(errors.values()))}

    def _full_run(self, trial: Trial, checkpoint: Path) -> dict[str, Any]:
        changes = _optimizer(trial) | self._options.model_dump(include={"epochs", "jacobian_loss"})
        operator, history = self._full_runs.train(checkpoint, **changes)
        return self._errors(operator) | {"losses": [row["loss"] for row in history]}

    def _errors(self, operator: Operator | None) -> dict[str, float | None]:
        result = None if operator is None else evaluate(operator, self._test)
        return {name: getattr(result, name, None) for name in _ERRORS}


def _optimizer(trial: Trial) -> dict[str, Any]:
    name = trial["optimizer"].removesuffix("-printed")
    options: dict[str, Any] = {"average": "signed"} if name != trial["optimizer"] else {}
    if CATALOGUE[name].takes("safeguard"):  # The table is of the published rules.
        options["safeguard"] = False
    if name == "ngnmd":
        options["betas"] = 0.9, 0.95
    return {"optimizer": name, "lr": trial["lr"], "optimizer_options": options}


def _curves(tuning: list[Trial]) -> dict[Name, dict[float, float]]:
    return {name: by_rate(runs, "error") for name, runs in grouped(tuning, "optimizer").items()}


def _row(problem: str, final: Trial, curves: dict[Name, dict[float, float]]) -> dict[str, Any]:
    published = _PUBLISHED_OUTPUT_ERRORS if problem == "line" else {}
    return {
        "problem": problem,
        "optimizer": _LABELS[final["optimizer"]],
        "lr": final["lr"],
        "higher rates that diverged": final["diverged_before"],
        "output error": final["output_error"],
        "published": published.get(final["optimizer"]),
        "Jacobian error": final["jacobian_error"],
        "sensitivity of short runs": sensitivity(curves[final["optimizer"]]),
    }


def _figure(problem: str, tuning: list[Trial], finals: list[Trial]) -> Figure:
    figure, (left, right) = panels(2)
    curves = {_LABELS[name]: curve for name, curve in _curves(tuning).items()}
    title = f"{problem}: short runs (1 = diverged)"
    draw_curves(left, curves, title=title, ylabel="validation error", yscale="log")
    left.get_legend().remove()
    for final in finals:
        epochs = range(1, len(final["losses"]) + 1)
        right.plot(epochs, final["losses"], label=f"{_LABELS[final['optimizer']]}, {final['lr']:g}")
    finish(right, title="Full runs", xlabel="epoch", ylabel="training loss", yscale="log")
    return figure


def _samples_figure(trials: list[Trial]) -> Figure:
    figure, row = panels(2)
    for axes, name, title in zip(row, _ERRORS, ("Output error", "Jacobian error"), strict=True):
        for jacobians, runs in grouped(trials, "jacobians").items():
            label = "with Jacobians" if jacobians else "without"
            axes.loglog([r["samples"] for r in runs], [r[name] for r in runs], "o-", label=label)
        finish(axes, title=f"{title} on line", xlabel="training samples")
    return figure
