"""Hessian-averaged Newton on logistic regression: steps to converge, and the local error ratio."""

import functools
import hashlib
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import Field
from torch import Tensor

from dinokit.data import DinokitError, InputError
from dinokit.data.support.figures import finish, panels
from dinokit.experiments.logistic import read_libsvm, synthetic
from dinokit.experiments.rates import exponent, spaced
from dinokit.experiments.study import Count, Rates, Report, StudySettings
from dinokit.experiments.sweep import Sweep, Trial, grid, grouped, matching
from dinokit.optim import Armijo, GeneralizedLinearModel, HessianBatches, NormTest, minimize
from dinokit.optim.newton.averaging import averaged
from dinokit.optim.newton.driver import NEWTON_THETA

_METHODS: dict[str, dict[str, Any]] = {
    "Newton": {"method": "newton"},
    "subsampled": {"method": "subsampled", "order": "random"},
    **{
        f"{order} {weighting}": {"order": order, "weighting": weighting}
        for order in ("random", "cyclic")
        for weighting in ("uniform", "weighted")
    },
}
_ERROR = 1e-6


class Options(StudySettings):
    QUICK: ClassVar[dict[str, Any]] = {
        "samples": 200,
        "features": 10,
        "hessian_samples": 20,
        "conditions": (10.0,),
        "seeds": 1,
        "max_steps": 100,
        "local_steps": 200,
    }

    samples: Count = 1000
    features: Count = 100
    conditions: Rates = (10.0, 100.0, 1000.0)
    hessian_samples: Count = 100
    theta: float = Field(default=NEWTON_THETA, ge=0, lt=1)
    seeds: Count = 5
    max_steps: Count = 600
    local_steps: Count = 2000


class _Problem:
    """The mean logistic loss plus |x|^2 / (2 n), with its solution."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, device: torch.device) -> None:
        data = (torch.as_tensor(array, device=device) for array in (features, labels))
        self.model = GeneralizedLinearModel(*data, l2=1 / len(labels))
        found = minimize(self.model, method="newton", tolerance=1e-11)
        if found.gradient_norm > 1e-9:
            raise DinokitError(f"Newton's method found no solution. {found.message}")
        self._solution = found.x
        self._root = torch.linalg.cholesky(self.model.hessian(found.x))

    def solve(self, trial: Trial, options: Options) -> tuple[list[Tensor], dict[str, Any]]:
        """Return the iterates, and their errors in the norm of the Hessian at the solution."""
        count, path, errors = len(self._solution), [], []
        start = np.random.default_rng([trial["seed"], 1]).standard_normal(count) / math.sqrt(count)

        def note(x: Tensor, record: Any) -> bool:
            path.append(x)
            errors.append(float(((x - self._solution) @ self._root).norm()))
            return errors[-1] <= _ERROR or record.step == options.max_steps

        growth = NormTest(max(2, options.hessian_samples), theta=options.theta)
        result = minimize(
            self.model,
            start,
            hessian_samples=options.hessian_samples,
            line_search=Armijo(slope=0.3, factor=0.8),
            gradient_batch=growth if trial["gradients"] == "sampled" else None,
            tolerance=0.0,
            max_steps=options.max_steps,
            seed=trial["seed"],
            callback=note,
            **_METHODS[trial["method"]],
        )
        reached = errors[-1] <= _ERROR
        return path, {
            "errors": errors,
            "steps": result.steps if reached else None,
            "passes": result.history[-1].gradient_samples / self.model.samples if reached else None,
        }

    def local_ratios(self, path: list[Tensor], trial: Trial, options: Options) -> dict[str, Any]:
        """Return |I - M^-1 H|, the worst ratio of one error to the last, long after `path` ends.

        Rounding hides the errors themselves within a hundred steps, so x stays at the solution.
        """
        choice, samples = _METHODS[trial["method"]], self.model.samples
        size = min(options.hessian_samples, samples)
        batches = HessianBatches(samples, size, order=choice["order"], seed=trial["seed"])
        steps, ratios, average = spaced(options.local_steps, 60), [], None
        for k in range(options.local_steps):
            hessian = self.model.subset(batches[k]).hessian(path[k] if k < len(path) else path[-1])
            average = averaged(average, hessian, k, choice.get("weighting", "none"), 1.0)
            if k + 1 in steps:
                relative = self._root.T @ torch.linalg.solve(average, self._root)
                ratios.append(float((1 - torch.linalg.eigvalsh(relative)).abs().max()))
        return {"at": steps, "ratios": ratios}


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    """`data` is a LIBSVM file with two labels, to use in place of the synthetic problems."""
    common = options.model_dump(include={"hessian_samples", "max_steps", "theta"})
    makers: dict[str, Callable[[int], tuple[np.ndarray, np.ndarray]]] = {}
    if data is not None:
        arrays = read_libsvm(data)
        makers[data.name.partition(".")[0]] = lambda seed: arrays
        common["data"] = [hashlib.sha256(array.data).hexdigest() for array in arrays]
    elif options.samples < options.features:
        raise InputError("There must be at least as many samples as features. Raise `samples`.")
    else:
        common["data"] = sizes = options.samples, options.features
        for case in grid(coherence=("low", "high"), condition=options.conditions):
            name = "{coherence} coherence, kappa {condition:g}".format(**case)
            high = case["coherence"] == "high"
            makers[name] = functools.partial(synthetic, *sizes, case["condition"], high)

    @functools.lru_cache(maxsize=1)
    def problem(name: str, seed: int) -> _Problem:
        return _Problem(*makers[name](seed), sweep.processes.device)

    def solve(trial: Trial, checkpoint: Path) -> dict[str, Any]:
        return problem(trial["problem"], trial["seed"]).solve(trial, options)[1]

    def stay(trial: Trial, checkpoint: Path) -> dict[str, Any]:
        found = problem(trial["problem"], trial["seed"])
        return found.local_ratios(found.solve(trial, options)[0], trial, options)

    seeds, methods = range(options.seeds), list(_METHODS)
    trials = grid(problem=makers, seed=seeds, gradients=("exact", "sampled"), method=methods)
    solved = sweep.run("solving", solve, trials, **common)
    shown = list(makers)[len(makers) // 4 :: max(1, len(makers) // 2)]
    trials = grid(problem=shown, seed=seeds, gradients=["exact"], method=methods[1:])
    local = sweep.run("ratios", stay, trials, local_steps=options.local_steps, **common)
    tables = {
        f"Median steps to an error of {_ERROR:g}": _medians(solved, "steps"),
        "Median passes over the data for gradients": _medians(solved, "passes"),
        "Local error ratio": [
            _local_row(runs) for runs in grouped(local, "problem", "method").values()
        ],
    }
    return Report(tables, {"convergence": _figure(shown, solved, local)}, {})


def _median(values: list[float | None]) -> float | None:
    """None stands for never."""
    middle = statistics.median(math.inf if value is None else value for value in values)
    return middle if middle < math.inf else None


def _medians(solved: list[Trial], key: str) -> list[dict[str, Any]]:
    return [
        {"problem": name, "gradients": gradients}
        | {
            method: _median([r[key] for r in own])
            for method, own in grouped(runs, "method").items()
        }
        for (name, gradients), runs in grouped(solved, "problem", "gradients").items()
    ]


def _mean_ratios(runs: list[Trial]) -> tuple[np.ndarray, np.ndarray]:
    return np.array(runs[0]["at"]), np.mean([run["ratios"] for run in runs], axis=0)


def turning_point(steps: np.ndarray, ratios: np.ndarray) -> int | None:
    """Return the step from which the ratio stays below 1, so that full steps always gain."""
    later = steps[steps > steps[ratios >= 1].max(initial=0)]
    return int(later[0]) if len(later) else None


def _local_row(runs: list[Trial]) -> dict[str, Any]:
    steps, ratios = _mean_ratios(runs)
    late = steps >= steps[-1] / 10
    return {name: runs[0][name] for name in ("problem", "method")} | {
        "superlinear from step": turning_point(steps, ratios),
        f"ratio at step {steps[-1]}": ratios[-1],
        "exponent of k": exponent(steps[late], ratios[late]),
    }


def _figure(problems: list[str], solved: list[Trial], local: list[Trial]) -> Figure:
    figure, axes = panels(3, len(problems))
    for row, name in enumerate(problems):
        left, middle, right = axes[3 * row : 3 * row + 3]
        first = matching(solved, problem=name, seed=0, gradients="exact")
        for number, run in enumerate(first):
            errors, color = np.array(run["errors"]), f"C{number}"
            left.semilogy(errors, color=color, label=run["method"])
            middle.plot(np.arange(1, len(errors)), errors[1:] / errors[:-1], color=color)
            if runs := matching(local, problem=name, method=run["method"]):
                right.loglog(*_mean_ratios(runs), color=color)
        last = 1.15 * max(len(run["errors"]) for run in first if run["method"] != "subsampled")
        k = np.geomspace(10, max(local[0]["at"][-1], 11))
        right.plot(k, 3 / k, "k--", linewidth=1, label="1 / k")
        right.plot(k, 5 * np.sqrt(np.log(k) / k), "k:", linewidth=1, label="sqrt(log k / k)")
        finish(left, title=name, xlabel="step k", ylabel="error", xlim=(0, 1.7 * last))
        limits = {"xlim": (0, last), "ylim": (0, 1.2)}
        finish(middle, title="Each error over the last", xlabel="step k", **limits)
        finish(right, title="Worst such ratio near the solution", xlabel="step k")
    return figure
