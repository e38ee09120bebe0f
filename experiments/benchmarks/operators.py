"""The public benchmarks `darcy` and `helmholtz`, beside the FNO of the `neuraloperator` library."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinokit.data import Dataset, open_dataset
from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.neuraloperator_fno import SIZES, fno_error
from dinokit.experiments.benchmarks.runs import kept
from dinokit.experiments.benchmarks.timing import Row
from dinokit.operators import train
from dinokit.pde import generate, load_problem

_CASES = [("darcy", 125), ("darcy", 1000), ("helmholtz", 1250)]
_TEST = 100


def run(*, quick: bool = False, out: Path | None = None) -> list[Row]:
    """Generate and train with no settings. Each FNO then gets at least as much CPU time."""
    with working_folder(out) as root:
        cases = [("darcy", 8)] if quick else _CASES
        return [row for case in cases for row in compare(root, *case, quick=quick)]


def compare(root: Path, name: str, samples: int, *, quick: bool = False) -> Iterator[Row]:
    """Yield our row, and then the FNO's at equal samples and at equal cost.

    At equal cost it has as many samples without Jacobians as could be solved in the time of ours.
    """
    folder, test = root / f"{name}-{samples}{'-quick' * quick}", 4 if quick else _TEST
    problem = load_problem(name, **({"cells": 16} if quick else {}))
    problem.linearize(problem.prior.centre).vjp(np.ones(problem.describe().outputs.size))

    def solved(kind: str, count: int, **settings: Any) -> float:
        """Return the seconds of the training samples. The first indices are left for the test."""

        def work() -> dict[str, Any]:
            shutil.rmtree(folder / kind, ignore_errors=True)  # A resumed run would look quicker.
            generate(problem, folder / kind, samples=count, start=test, **settings)
            return {}

        return float(kept(folder / f"{kind}.json", work)["seconds"])

    storage: dict[str, Any] = {"random_rows": 2} if quick else {}
    ours = solved("data", samples, **storage)
    data = generate(problem, folder / "data", samples=test, **storage)

    def trained() -> dict[str, Any]:
        shutil.rmtree(folder / "model", ignore_errors=True)
        result = train(
            data, folder / "model", test_samples=test, device="cpu", epochs=1 if quick else None
        )
        held = data.subset(slice(test))
        with torch.no_grad():
            wrong = result.operator(held.parameters[:]).numpy() - (q := held.outputs[:])
        errors = np.linalg.norm(wrong, axis=1) / np.linalg.norm(q, axis=1)
        record = result.operator.training_record
        return {"error": errors.mean(), "epochs": record["epochs"], "kind": record["architecture"]}

    def row(method: str, count: int, solving: float, found: dict[str, Any]) -> Row:
        return {
            "problem": name,
            "method": method,
            "samples": count,
            "epochs": found["epochs"],
            "CPU seconds to generate": solving,
            "CPU seconds to train": found["seconds"],
            "mean relative error": found["error"],
        }

    own = kept(folder / "model.json", trained)
    yield row(f"dinokit, {own['kind']}", samples, ours, own)

    each = solved("timed", few := min(samples, _TEST), jacobians="none") / few
    more = max(samples, int(ours / each))
    solved("values", more, jacobians="none")
    values, held = open_dataset(folder / "values"), _images(data.subset(slice(test)))

    def peer(size: str, count: int) -> dict[str, Any]:
        seconds = ours + own["seconds"] - each * count
        error, epochs = fno_error(_images(values.subset(slice(count))), held, size, seconds)
        return {"error": error, "epochs": epochs}

    for size in reversed(SIZES):
        for label, count in (("cost", more), ("samples", samples)):
            found = kept(folder / f"fno {size} {label}.json", partial(peer, size, count))
            yield row(f"FNO of {size}, equal {label}", count, each * count, found)


def _images(data: Dataset) -> tuple[torch.Tensor, torch.Tensor]:
    m, q = data.on_grid()
    return torch.from_numpy(m), torch.from_numpy(q)
