"""How often intervals hold the truth on `wells`, and what exact samples cost at a low noise."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.experiments.benchmarks import runs
from dinokit.experiments.benchmarks.commands import hippylib_python, run_command, working_folder
from dinokit.experiments.benchmarks.timing import Row
from dinokit.operators import Inversion, Operator, infer, load_operator, predict
from dinokit.operators.held_out import Errors
from dinokit.operators.inference.mcmc.diagnostics import diagnose
from dinokit.pde import load_problem

NOISE = 1e-3
_FIELDS_SEED = 11


def run(*, quick: bool = False, device: str = "cpu", out: Path | None = None) -> list[Row]:
    """Use a model of the default recipe from 600 samples, as in the demo."""
    cells, samples = (4, 50) if quick else (64, 600)
    options: dict[str, Any] = {"device": device} | ({"epochs": 1} if quick else {})
    with working_folder(out) as root:
        data = runs.dataset(root, "wells", samples, cells=cells)
        runs.trained(data, [0], **options)
        operator = load_operator(runs.model_folder(data, 0, **options), device=device)
    problem = load_problem("wells", cells=cells)
    short = {"chains": 2, "warmup": 2, "draws": 4, "starts": 1} if quick else {}
    observations = patches(problem)
    return [
        *coverage_rows(operator, problem, 10 if quick else 300),
        chains_row("with the operator", operator, observations, correct=problem, **short),
        chains_row("HMC on the PDE", problem, observations, **short),
        gpcn_row(observations, cells, 0.1 if quick else 600),
    ]


def coverage_rows(operator: Operator, problem: Any, count: int) -> list[Row]:
    """Predict so many new fields, and invert a tenth of them at each noise."""
    rng, inversion = np.random.default_rng(_FIELDS_SEED), Inversion(operator)
    fields = np.array([problem.prior.sample(rng) for _ in range(count)])
    exact = np.array([problem.linearize(m).value for m in fields])
    found, error = predict(operator, fields), np.sqrt(np.mean(Errors(operator).rows ** 2))
    covered = float(np.mean(np.abs(found.outputs - exact) < found.error_bars))
    rows: list[Row] = [{"operator's error": float(error), "error bars cover": covered}]
    for ratio in (4, 1, 0.25, 0.05):
        hits = []
        for m, q in zip(fields[: count // 10], exact, strict=False):
            data = q + ratio * error * rng.standard_normal(len(q))
            posterior: Any = inversion.solve(data, ratio * error, samples=0)
            hits.append(np.abs(m - posterior.mean) < 1.96 * np.sqrt(posterior.variance))
        rows.append({"noise / error": ratio, "95% intervals cover": float(np.mean(hits))})
    return rows


def patches(problem: Any) -> np.ndarray:
    """Return noisy outputs of a chessboard of 3 by 3 patches of +-3, far from the prior's draws."""
    squares = np.floor(2.999 * problem.parameter_coordinates).sum(axis=1)
    exact = problem.linearize(np.where(squares % 2, 3.0, -3.0)).value
    return exact + NOISE * np.random.default_rng(0).standard_normal(len(exact))


def chains_row(name: str, model: Any, observations: np.ndarray, **options: Any) -> Row:
    """The solves and the time are those of the whole call, with its search and its training."""
    start = time.process_time()
    summary = infer(model, observations, NOISE, method="mcmc", **options).summary
    return _row(name, summary, summary["true_solves"], time.process_time() - start)


def gpcn_row(observations: np.ndarray, cells: int, seconds: float) -> Row:
    """The solves and the time are those of the draws alone."""
    if (python := hippylib_python()) is None:
        return {"hIPPYlib": "needs make env-hippylib"}
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "given.npz"), Path(folder, "results.npz")
        np.savez(given, cells=cells, observations=observations, noise=NOISE, seconds=seconds)
        run_command(*python, "-m", "dinokit.experiments.benchmarks.hippylib_gpcn", given, results)
        with np.load(results) as file:
            peer = dict(file)
    traces = {str(number): trace[None] for number, trace in enumerate(peer["traces"])}
    summary = diagnose(traces, float(peer["acceptance"]), 0.0).summary()
    return _row("hIPPYlib's gpCN", summary, peer["traces"].shape[1], float(peer["seconds"]))


def _row(name: str, summary: dict[str, Any], solves: int, seconds: float) -> Row:
    size = summary["smallest_effective_samples"]
    row: Row = {"sampler": name, "solves": solves, "CPU seconds": seconds}
    row |= {"acceptance": summary["acceptance"], "R-hat": summary["largest_r_hat"] or "-"}
    return row | {
        "effective samples": size,
        "a solve": size / solves,
        "a minute": 60 * size / seconds,
    }
