"""Optimizers that need no tuning, against AdamW at each task's best rate, on six tasks."""

import functools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from dinokit.data.support.figures import finish, panels
from dinokit.experiments.contenders import CONTENDERS
from dinokit.experiments.fitting import FitSettings, Task, fit
from dinokit.experiments.operator_runs import OperatorTask, preset_dataset
from dinokit.experiments.sensitivity import best_rate, by_rate, capped
from dinokit.experiments.studies import language, vision
from dinokit.experiments.study import Count, Positive, Report, Several, StudySettings, half_decades
from dinokit.experiments.sweep import Sweep, Trial, grid, matching
from dinokit.operators import TrainingSettings

Name = Literal["mlp", "transformer", "resnet18", "resnet20", "operator", "distilgpt2"]


class _Size(NamedTuple):
    steps: int
    batch_size: int
    first_rate: float
    """Where the search for AdamW's rate starts."""
    options: dict[str, Any]
    """The settings of `vision` or `language`."""


_TEXT = {"beta2": 0.95, "clip": 1.0}
_PICTURES = {"held_out_samples": 1000, "augment": False}
_SIZES: dict[Name, _Size] = {
    "mlp": _Size(800, 128, 3e-3, {"model": "mlp"}),
    "transformer": _Size(400, 16, 3e-3, _TEXT | {"held_out_tokens": 2**15}),
    "resnet18": _Size(
        50, 32, 3e-3, _PICTURES | {"model": "timm/resnet18.a1_in1k", "image_size": 32}
    ),
    "resnet20": _Size(120, 32, 1e-2, _PICTURES | {"model": "resnet20"}),
    "operator": _Size(300, 32, 1e-2, {}),
    "distilgpt2": _Size(
        15,
        4,
        3e-4,
        _TEXT | {"model": "distilbert/distilgpt2", "context": 32, "held_out_tokens": 1024},
    ),
}
_FINE_TUNED = ("resnet18", "distilgpt2")
_OPERATOR_SAMPLES, _OPERATOR_HELD_OUT, _OPERATOR_CELLS = 1200, 100, 16
_RATES = half_decades(1e-6, 10)


class Options(StudySettings):
    QUICK: ClassVar[dict[str, Any]] = {"tasks": ("mlp",), "length": 0.03}

    tasks: Several[Name] = Field(default=tuple(_SIZES), min_length=1)
    length: Positive = 1.0
    """Multiplies every task's steps."""
    seeds: Count = 1
    schedulefree: Several[Positive] = (1e-3, 3e-3, 1e-2)
    """The rates among which Schedule-Free AdamW gets one for all tasks."""
    prodigy: Several[Positive] = (1.0, 3.0)
    """The same for Prodigy's `d_coef`."""

    @property
    def is_light(self) -> bool:
        return not set(self.tasks) & set(_FINE_TUNED)


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    """`data` is the text. The images are Debian's Fashion-MNIST, and `line` is generated."""
    arenas = [_Arena(name, sweep, options, data) for name in options.tasks]
    runs = {}
    for arena in arenas:
        runs[arena.name] = found = {"adam": arena.tuned("adam", arena.size.first_rate)}
        found["autongn"] = arena.runs("autongn", [1.0])
        if arena.name not in _FINE_TUNED:
            found["ngnsoap"] = arena.tuned("ngnsoap", 1e-2, share=0.5)
    for peer in ("schedulefree", "prodigy"):
        if settings := getattr(options, peer):
            tried = {arena.name: arena.runs(peer, settings) for arena in arenas}
            best = min(settings, key=lambda lr: _mean_log_loss(list(tried.values()), lr))
            for name, trials in tried.items():
                runs[name][peer] = matching(trials, lr=best)
    rows = [_row(name, trials) for name, found in runs.items() for trials in found.values()]
    figure, row = panels(min(3, len(arenas)), -(-len(arenas) // 3))
    for axes, arena in zip(row, arenas, strict=False):
        for optimizer, trials in runs[arena.name].items():
            points = [(r["step"], r["step_size"]) for r in trials[0]["records"]]
            if optimizer in ("adam", "autongn") and points:
                axes.semilogy(*zip(*points, strict=True), label=CONTENDERS[optimizer].label)
        finish(axes, title=arena.name, xlabel="step", ylabel="step size")
    for axes in row[len(arenas) :]:
        axes.remove()
    every = [_row(arena.name, [trial]) for arena in arenas for trial in arena.tried]
    return Report({"Final losses": rows}, {"step-sizes": figure}, {"Every run": every})


class _Arena:
    """One task, on which every optimizer gets the same starting weights and batches."""

    def __init__(self, name: Name, sweep: Sweep, options: Options, data: Path | None) -> None:
        self.name, self.size, self._sweep, self._seeds = name, _SIZES[name], sweep, options.seeds
        self._steps = max(2, round(options.length * self.size.steps))
        chosen: dict[str, Any] = {"batch_size": self.size.batch_size, "schedule": "cosine"}
        chosen = self.size.options | chosen
        self._settings = FitSettings(
            **{k: v for k, v in chosen.items() if k in FitSettings.model_fields}
        )
        self._task = self._make_task(chosen | {"quick": options.quick}, data)
        self.tried: list[Trial] = []

    def runs(self, optimizer: str, rates: Sequence[float], share: float = 1.0) -> list[Trial]:
        """Return the runs at these rates, over a `share` of the task's steps."""
        steps, sweep = round(share * self._steps), self._sweep
        trials = grid(optimizer=[optimizer], lr=rates, seed=range(self._seeds), steps=[steps])
        work = functools.partial(fit, self._task, steps, self._settings, sweep.processes)
        common = {"size": self.size.options, "batch_size": self.size.batch_size}
        found = sweep.run(self.name, work, trials, data=self._task.checksum, **common)
        self.tried += found
        return found

    def tuned(self, optimizer: str, first: float, share: float = 1.0) -> list[Trial]:
        """Return the runs at the best rate, going on until both of its neighbours are worse."""
        trials: list[Trial] = []
        best = first
        while rates := [lr for lr in _around(best) if not matching(trials, lr=lr)]:
            trials += self.runs(optimizer, rates, share)
            best = best_rate(by_rate(trials, "loss"))
        return matching(trials, lr=best)

    def _make_task(self, chosen: dict[str, Any], data: Path | None) -> Task:
        device = self._sweep.processes.device
        if self.name in ("transformer", "distilgpt2"):
            return language.task(language.Options(**chosen), data)
        if self.name != "operator":
            return vision.task(vision.Options(**chosen), None, device)
        folder = self._sweep.folder / "data" / "line"
        samples = preset_dataset(self._sweep, folder, _OPERATOR_SAMPLES, _OPERATOR_CELLS)
        return OperatorTask(samples, _OPERATOR_HELD_OUT, TrainingSettings(recipe="fast"), device)


def _around(rate: float) -> tuple[float, ...]:
    place = _RATES.index(rate)
    return _RATES[max(place - 1, 0) : place + 2]


def _mean_log_loss(tasks: list[list[Trial]], lr: float) -> float:
    runs = (trial for trials in tasks for trial in matching(trials, lr=lr))
    return statistics.fmean(math.log(capped(trial, "loss")) for trial in runs)


def _row(task: str, seeds: list[Trial]) -> dict[str, Any]:
    entry = CONTENDERS[seeds[0]["optimizer"]]
    row = {"task": task, "optimizer": entry.label, "steps": seeds[0]["steps"]}
    row["setting"] = seeds[0]["lr"] if entry.takes("lr") else None
    for title, key in (("validation loss", "loss"), ("test loss", "test_loss")):
        losses = [trial[key] for trial in seeds]
        row[title] = None if None in losses else statistics.fmean(losses)
    return row | {"seconds": statistics.fmean(trial["training_ms"] for trial in seeds) / 1e3}
