"""What coarse samples save: the cost and the errors with them, beside fine samples alone."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dinokit.data import open_dataset
from dinokit.experiments.benchmarks import problems
from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.runs import kept
from dinokit.experiments.benchmarks.timing import Row
from dinokit.operators import evaluate, train
from dinokit.pde import generate, load_problem


class Case(NamedTuple):
    """A problem and the cells of its coarse model. A run is (fine, coarse samples, recipe)."""

    problem: str
    settings: dict[str, Any]
    coarse_cells: int
    test_samples: int
    runs: list[tuple[int, int, str]]


CASES = (
    Case("line", {}, 20, 500, [(200, 4500, "default"), (200, 0, "default")]),
    Case(
        f"{problems.__file__}:cube",
        {"cells": 19, "degree": 2},
        7,
        32,
        [(20, 1000, "fast"), (20, 0, "default"), (100, 0, "default"), (300, 0, "default")],
    ),
)
_QUICK = Case("line", {"cells": 4}, 2, 2, [(4, 4, "fast"), (4, 0, "fast")])


def run(*, quick: bool = False, out: Path | None = None) -> list[Row]:
    """Generate and train on `line`, and on a cube with 59,319 unknowns."""
    with working_folder(out) as root:
        cases = [_QUICK] if quick else CASES
        return [row for case in cases for row in compare(root / ("quick" * quick), case)]


def compare(root: Path, case: Case) -> Iterator[Row]:
    """Yield a row for each run. All are tested on the same fine samples, from another seed."""
    problem, name = load_problem(case.problem, **case.settings), case.problem.rpartition(":")[2]
    test = generate(problem, root / name / "test", samples=case.test_samples, seed=1)

    def row(fine: int, coarse: int, recipe: str) -> Row:
        data = root / name / f"{fine}-{coarse}"
        cheap: dict[str, Any] = {"coarse": {"cells": case.coarse_cells}, "coarse_samples": coarse}

        def solved() -> dict[str, Any]:
            shutil.rmtree(data, ignore_errors=True)  # A resumed run would look quicker.
            generate(problem, data, samples=fine, **(cheap if coarse else {}))
            return {}

        def trained() -> dict[str, Any]:
            result = train(open_dataset(data), recipe=recipe, test_samples=0, device="cpu")
            return evaluate(result.operator, test).summary()

        solving = kept(data.with_suffix(".json"), solved)["seconds"]
        found = kept(data.with_suffix(f".{recipe}.json"), trained)
        return {
            "problem": name,
            "fine samples": fine,
            "coarse samples": coarse,
            "recipe": recipe,
            "CPU seconds to generate": solving,
            "CPU seconds to train and test": found["seconds"],
            "output error": found["output_error"],
            "Jacobian error": found["jacobian_error"],
        }

    return (row(*one) for one in case.runs)
