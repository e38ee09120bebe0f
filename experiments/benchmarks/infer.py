"""Inversion on `wells` beside hIPPYlib and the true PDE, and Jacobians beside plain torch."""

import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinokit.data.readers.matching import match_points
from dinokit.experiments.benchmarks import runs
from dinokit.experiments.benchmarks.commands import (
    hippylib_python,
    run_command,
    run_dinokit,
    working_folder,
)
from dinokit.experiments.benchmarks.devices import waiting
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.operators import Inversion, Operator, Posterior, infer, load_operator
from dinokit.pde import load_problem

NOISE = 0.01
_FIELDS_SEED = 2024


def run(*, quick: bool = False, device: str = "cpu", out: Path | None = None) -> list[Row]:
    """Invert the noisy outputs of five new fields, with a model of the default recipe."""
    cells, training, test = (8, 30, 10) if quick else (64, 4500, 500)
    mesh = {"cells": cells} if quick else {}
    options: dict[str, Any] = {"device": device, "train_samples": training, "test_samples": test}
    options |= {"epochs": 1} if quick else {}
    with working_folder(out) as root:
        data = runs.dataset(root, "wells", training + test, **mesh)
        seconds = runs.trained(data, [0], **options)["seconds"]
        operator = load_operator(runs.model_folder(data, 0, **options), device=device)
    spent = {"generation s": _generation_seconds(cells, training + test), "training s": seconds}
    problem = load_problem("wells", cells=cells)
    observations = observe(problem, 1 if quick else 5)
    return [
        *laplace_rows(operator, problem, observations, cells, spent),
        *jacobian_rows(operator, problem, device, quick=quick),
        *sampler_rows(operator, problem, observations[0], quick=quick),
    ]


def observe(problem: Any, count: int) -> np.ndarray:
    """Return the noisy outputs of fields that no dataset has."""
    rng = np.random.default_rng(_FIELDS_SEED)
    exact = np.array([problem.linearize(problem.prior.sample(rng)).value for _ in range(count)])
    return exact + NOISE * rng.standard_normal(exact.shape)


def laplace_rows(
    operator: Operator, problem: Any, observations: np.ndarray, cells: int, spent: dict[str, float]
) -> list[Row]:
    """Compare MAP points and variances, then their times. `spent` is the operator's cost."""
    start = time.perf_counter()
    (surrogate := Inversion(operator)).solve(observations[0], NOISE, samples=0)
    spent = spent | {"first call s": time.perf_counter() - start}
    inversions = {"true PDE": Inversion(problem), "surrogate": surrogate}
    inversions["corrected"] = Inversion(operator, correct=problem)
    found: dict[str, list[Posterior]] = {}
    seconds: dict[str, float] = {}
    for name, inversion in inversions.items():
        solve = partial(inversion.solve, noise=NOISE, samples=0)
        found[name] = [solve(data) for data in observations]
        rounds = 9 if inversion is surrogate else 1
        calls = {str(field): partial(solve, data) for field, data in enumerate(observations)}
        seconds[name] = statistics.mean(median_seconds(calls, rounds=rounds, warmup=0).values())
    peer = _hippylib(problem, observations, cells)
    rows = [_error_row(problem, found, peer, field) for field in range(len(observations))]
    if peer is None:
        times = [{"MAP + Laplace": name, "mean ms": 1e3 * s} for name, s in seconds.items()]
        return [*rows, *times, {"hIPPYlib": "needs make env-hippylib"}]  # type: ignore[list-item]
    theirs = float(peer["seconds"].mean())
    for name, own in ({"hIPPYlib": theirs} | seconds).items():
        starts = statistics.mean(p.summary["starts"] for p in found[name]) if name in found else 1
        row: Row = {"MAP + Laplace": name, "mean ms": 1e3 * own, "starts": starts}
        rows.append(row | {"sooner by": theirs / own, "for each start": starts * theirs / own})
    payoff: Row = dict(spent)
    for name, own in (("hIPPYlib", theirs), ("our true PDE", seconds["true PDE"])):
        saved = own - seconds["surrogate"]
        count = math.ceil(sum(spent.values()) / saved) if saved > 0 else "never"
        payoff[f"problems to pay off, against {name}"] = count
    return [*rows, payoff]


def _error_row(
    problem: Any, found: dict[str, list[Posterior]], peer: dict[str, np.ndarray] | None, field: int
) -> Row:
    """Errors are in the L2 norm: of the MAP's departure from the mean, and of the variance."""
    mass, true, rough = problem.prior.mass, found["true PDE"][field], found["surrogate"][field]

    def error(ours: Any, theirs: Any, origin: Any = 0.0) -> float:
        difference, size = ours - theirs, theirs - origin
        return math.sqrt(difference @ (mass @ difference) / (size @ (mass @ size)))

    row: Row = {"field": field}
    if peer is not None:
        m, variance = peer["maps"][field], peer["variances"][field]
        row["true MAP vs hIPPYlib"] = error(true.map, m, problem.prior.mean)
        row["true variance vs hIPPYlib"] = error(true.variance, variance)
    row["surrogate MAP vs true"] = error(rough.map, true.map, problem.prior.mean)
    row["surrogate variance vs true"] = error(rough.variance, true.variance)
    assert rough.variance is not None
    return row | {"at its worst node": float(np.abs(rough.variance / true.variance - 1).max())}


def _hippylib(problem: Any, observations: np.ndarray, cells: int) -> dict[str, np.ndarray] | None:
    if (python := hippylib_python()) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "given.npz"), Path(folder, "results.npz")
        np.savez(given, cells=cells, observations=observations, noise=NOISE)
        run_command(*python, "-m", "dinokit.experiments.benchmarks.hippylib_infer", given, results)
        with np.load(results) as file:
            peer = dict(file)
    order = match_points(peer["nodes"], problem.parameter_coordinates)
    return peer | {name: peer[name][:, order] for name in ("maps", "variances")}


def _generation_seconds(cells: int, samples: int) -> float:
    """Project the whole command's time from a part of the samples, since the dataset may be old."""
    part = min(samples, 250)
    with tempfile.TemporaryDirectory() as folder:
        words = "generate", "wells", "--samples", part, "--set", f"cells={cells}", "--out", folder
        return run_dinokit(*words).seconds * samples / part


@torch.no_grad()
def jacobian_rows(operator: Operator, problem: Any, device: str, *, quick: bool) -> list[Row]:
    """Time the value with the whole Jacobian, beside `vmap(jacrev)` of the same operator."""
    rng, rows = np.random.default_rng(0), []
    plain = torch.func.vmap(torch.func.jacrev(lambda m: (q := operator(m), q), has_aux=True))
    for batch in (4,) if quick else (32, 256):
        fields = np.array([problem.prior.sample(rng) for _ in range(batch)])
        m = torch.tensor(fields, dtype=torch.float32, device=device)
        calls = {"ours": partial(operator.value_and_jacobian, m), "plain": partial(plain, m)}
        timed = {name: waiting(call, device) for name, call in calls.items()}
        seconds = median_seconds(timed, rounds=1 if quick else 7)
        ours, theirs = operator.jacobian(m), plain(m)[0]
        row: Row = {"value + Jacobian, batch": batch, "ms": 1e3 * seconds["ours"]}
        row |= {"vmap(jacrev) ms": 1e3 * seconds["plain"]}
        row |= {"ratio": seconds["plain"] / seconds["ours"]}
        rows.append(row | {"Jacobians differ by": float(torch.dist(ours, theirs) / theirs.norm())})
    return rows


def sampler_rows(operator: Operator, problem: Any, data: np.ndarray, *, quick: bool) -> list[Row]:
    """Compare effective samples a second. pCN's warm-up is free, and delayed acceptance's is not.

    Both start from the Laplace approximation. pCN does not mix in a run of this length, and ArviZ
    then counts about one sample a chain, so its rate is an upper bound.
    """
    short = {"chains": 2, "warmup": 4, "draws": 8}
    pcn = short if quick else {"chains": 2, "warmup": 150, "draws": 1500}
    delayed = short if quick else {"draws": 150}
    sample = partial(infer, observations=data, noise=NOISE, method="mcmc", samples=0)
    true = sample(problem, sampler="pcn", **pcn)  # type: ignore[arg-type]
    helped = sample(operator, correct=problem, **delayed)  # type: ignore[arg-type]
    assert true.diagnostics is not None
    rows: list[Row] = []
    for name, posterior, seconds in (
        ("pCN on the true PDE", true, true.diagnostics.seconds),
        ("delayed acceptance", helped, helped.summary["seconds"]),
    ):
        summary = posterior.summary
        row: Row = {"sampler": name, "true solves": summary["true_solves"], "seconds": seconds}
        row |= {"acceptance": summary["acceptance"], "R-hat": summary["largest_r_hat"] or "-"}
        for kind in ("smallest", "median"):
            rate = summary[f"{kind}_effective_samples"] / seconds
            peer = float(rows[0][f"{kind} ESS/s"]) if rows else rate
            row |= {f"{kind} ESS/s": rate, f"ratio of {kind}": rate / peer if peer else "-"}
        rows.append(row)
    return rows
