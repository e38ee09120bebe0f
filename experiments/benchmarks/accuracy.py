"""The test errors of the default recipe, with and without the Jacobian loss."""

from pathlib import Path
from typing import Any

from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.runs import dataset, trained
from dinokit.experiments.benchmarks.timing import Row

_SEEDS = [0, 1, 2]
_MAIN = [("line", 4500), ("wells", 4500), ("line", 1000)]
_UNTUNED: list[tuple[str, dict[str, Any]]] = [
    ("convection", {}),
    ("hyperelasticity", {}),
    ("line", {"observe": "state"}),
]


def run(*, quick: bool = False, device: str = "cpu", out: Path | None = None) -> list[Row]:
    """Train on the two main presets, and then on problems that no setting was chosen on."""
    mesh = {"cells": 8} if quick else {}

    def row(root: Path, problem: str, samples: int, main: bool, **settings: Any) -> Row:
        training, test = (30, 10) if quick else (samples, 500 if main else 100)
        data = dataset(root, problem, training + test, **settings, **mesh)
        options = {"device": device, "train_samples": training, "test_samples": test}
        options |= {"epochs": 1} if quick else {}
        seeds = _SEEDS if main and not quick else [0]
        found = trained(data, seeds, **options)
        result: Row = {"data": data.name, "training samples": training, "seeds": len(seeds)}
        result |= {key.replace("_", " "): value for key, value in found.items()}
        if not main:
            without = trained(data, seeds, **options, jacobian_loss="none")["output_error"]
            result |= {"without Jacobians": without, "ratio": found["output_error"] / without}
        return result

    with working_folder(out) as root:
        rows = [row(root, *case, True) for case in _MAIN[: 1 if quick else None]]
        others = _UNTUNED[: 1 if quick else None]
        return rows + [row(root, name, 500, False, **settings) for name, settings in others]
