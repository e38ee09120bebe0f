"""Every optimizer at every rate on one task: the part that `vision` and `language` share."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pydantic import Field

from dinokit.data.support.figures import finish
from dinokit.experiments.contenders import CONTENDERS, ContenderName
from dinokit.experiments.fitting import FitSettings, Task, fit
from dinokit.experiments.sensitivity import best_rate, by_rate, good_rates, sensitivity
from dinokit.experiments.study import Count, Rates, Several, StudySettings
from dinokit.experiments.sweep import Sweep, Trial, grouped, matching

_USUAL = (
    *("sgdm", "ngn", "ngnm", "momo", "momspsmax", "alrsmag"),
    *("adam", "momoadam", "ngnmd", "ngnmdv2", "ngnd"),
    *("adahessian", "dan", "dan2", "ngndan"),
)


class ComparisonSettings(StudySettings, FitSettings):
    optimizers: Several[ContenderName] = Field(default=_USUAL, min_length=1)
    rates: Rates
    seeds: Count = 3


class Metric(NamedTuple):
    """How a task is judged: by `key`, which is lower for a better run, and shown as `title`."""

    key: str
    title: str
    shown: Callable[[float], float]
    allowance: float
    """A rate is good if it loses no more of `key` than this beside the best."""


class Comparison:
    """Runs the grid. Rates are judged on validation samples; test samples are only reported."""

    def __init__(
        self,
        sweep: Sweep,
        task: Task,
        steps: int,
        options: ComparisonSettings,
        metric: Metric,
    ) -> None:
        common = options.model_dump(exclude={"optimizers", "rates", "seeds"}, mode="json")
        common["data"] = task.checksum
        trials = [
            {"seed": seed, "optimizer": name, "lr": lr}
            for seed in range(options.seeds)
            for name in options.optimizers
            for lr in (options.rates if CONTENDERS[name].takes("lr") else (1.0,))
        ]
        work = partial(fit, task, steps, options, sweep.processes)
        self._runs = grouped(sweep.run("training", work, trials, **common), "optimizer")
        self._curves = {name: by_rate(runs, metric.key) for name, runs in self._runs.items()}
        self._metric = metric

    def summary(self) -> list[dict[str, Any]]:
        """Return a row for each optimizer."""
        rows, (key, title, shown, allowance) = [], self._metric
        for name, curve in self._curves.items():
            best = matching(self._runs[name], lr=(lr := best_rate(curve)))
            tested = [shown(run[f"test_{key}"]) for run in best if run[key] is not None]
            rows.append(
                {
                    "optimizer": CONTENDERS[name].label,
                    "best lr": lr,
                    f"test {title}": statistics.fmean(tested) if tested else None,
                    "spread of seeds": max(tested) - min(tested) if tested else None,
                    "good rates": good_rates(curve, allowance),
                    "sensitivity": sensitivity(curve),
                    "iteration ms": _median(best, "iteration_ms"),
                    "update ms": _median(best, "update_ms"),
                    "weights": best[0]["weights"],
                }
            )
        return rows

    def details(self) -> list[dict[str, Any]]:
        """Return a row for each optimizer and rate, with the value of each seed."""
        key, title, shown, _ = self._metric
        return [
            {"optimizer": CONTENDERS[name].label, "lr": lr}
            | {f"validation {title}": [run[key] and shown(run[key]) for run in seeds]}
            for name, runs in self._runs.items()
            for lr, seeds in grouped(runs, "lr").items()
        ]

    def curves(self, names: Sequence[str]) -> dict[str, dict[float, float]]:
        """Return the shown validation metric of these optimizers at each rate, by their labels."""
        shown = self._metric.shown
        return {
            CONTENDERS[name].label: {lr: shown(value) for lr, value in self._curves[name].items()}
            for name in names
        }

    def draw_records(self, axes: Any, name: str, key: str, ylabel: str) -> None:
        """Draw a recorded quantity against the step, for the first seed and up to seven rates."""
        runs = sorted(matching(self._runs[name], seed=0), key=lambda run: run["lr"])
        for run in runs[:: -(-len(runs) // 7)]:
            points = [(record["step"], record[key]) for record in run["records"] if record[key]]
            if points:
                axes.semilogy(*zip(*points, strict=True), label=f"lr {run['lr']:g}")
        axes.set_xlim(right=1.4 * axes.get_xlim()[1])  # Room for the legend.
        finish(axes, title=CONTENDERS[name].label, xlabel="step", ylabel=ylabel)


def _median(runs: list[Trial], key: str) -> float | None:
    values = [run[key] for run in runs if run[key] is not None]
    return statistics.median(values) if values else None
