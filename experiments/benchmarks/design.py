"""Sensors for `wells` that an operator chooses, against random ones, judged on the PDE."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.timing import Row
from dinokit.operators import design, train
from dinokit.pde import generate, load_problem

_SENSORS, _RANDOM_SETS, _NOISE = 10, 100, 0.01


def run(*, quick: bool = False, out: Path | None = None) -> list[Row]:
    """Return the true information gain of each set, and the CPU seconds that choosing took."""
    cells, side, samples, draws = (4, 5, 16, 2) if quick else (64, 20, 256, 64)
    points = np.array(list(itertools.product(np.linspace(0.025, 0.975, side), repeat=2)))
    with working_folder(out) as root:
        whole = load_problem("wells", cells=cells, observe="state")
        data = generate(whole, root / "data", samples=samples)
        small: dict[str, Any] = {"epochs": 1} if quick else {}
        operator = train(data, root / "model", recipe="fast", **small).operator
    problem, rng = (
        load_problem("wells", cells=cells, sensors=points.tolist()),
        np.random.default_rng(1),
    )
    signals = []
    for _ in range(draws):
        rows = problem.linearize(problem.prior.sample(rng)).jacobian() / _NOISE
        signals.append(rows @ problem.prior.apply_covariance(rows.T))

    def gain(chosen: Any) -> float:
        blocks = np.array([signal[np.ix_(chosen, chosen)] for signal in signals])
        return float(np.linalg.slogdet(np.eye(_SENSORS) + blocks)[1].mean() / 2)

    gains = [gain(rng.choice(len(points), _SENSORS, replace=False)) for _ in range(_RANDOM_SETS)]
    table: list[Row] = []
    for criterion in ("information", "variance"):
        start = time.process_time()
        found = design(
            operator, sensors=_SENSORS, noise=_NOISE, candidates=points, criterion=criterion
        )
        seconds = time.process_time() - start
        chosen = (found.sensors[:, None] == points).all(axis=2).argmax(axis=1)
        row: Row = {"criterion": criterion, "seconds": seconds, "true gain": gain(chosen)}
        row |= {"operator's estimate": float(found.information[-1])}
        table.append(row | {"best random": max(gains), "median random": float(np.median(gains))})
    return table
