"""Times the main Python calls on the files of one case of `sizes`, in a process of its own."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from dinokit.data import open_dataset
from dinokit.experiments.benchmarks.timing import median_seconds
from dinokit.operators import Inversion, load_operator
from dinokit.pde import load_problem


def milliseconds(folder: Path, cells: int, noise: float) -> dict[str, float]:
    """Return each call's median time, after one call that is not counted."""
    settings = {"cells": cells, "sensors": folder / "x.csv"}
    problem, rng = load_problem("line", **settings), np.random.default_rng(0)
    data, operator = open_dataset(folder / "data"), load_operator(folder / "model")
    m, q, inversion = data.parameters[:16], data.outputs[9], Inversion(operator)
    calls = {
        "load_problem": lambda: load_problem("line", **settings),
        "prior.sample": lambda: problem.prior.sample(rng),
        "linearize": lambda: problem.linearize(m[0]).value,
        "linearize and jacobian": lambda: problem.linearize(m[0]).jacobian(),
        "open_dataset": lambda: open_dataset(folder / "data"),
        "data.jacobians[:10]": lambda: data.jacobians[:10],
        "load_operator": lambda: load_operator(folder / "model"),
        "op(m), 16 rows": torch.no_grad()(lambda: operator(m)),
        "op.jacobian(m), 16 rows": torch.no_grad()(lambda: operator.jacobian(m)),
        "Inversion.solve": lambda: inversion.solve(q, noise),
    }
    return {name: 1e3 * time for name, time in median_seconds(calls, rounds=3).items()}


if __name__ == "__main__":
    sys.stdout.write(
        json.dumps(milliseconds(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
    )
