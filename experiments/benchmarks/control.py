"""The preset `control`: an operator's optimum against that of sample averaging on the PDE."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.support.files import write_atomically
from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.timing import Row
from dinokit.operators import load_operator, optimize, train
from dinokit.pde import generate, load_problem

_LEVEL = 0.95


class _Counting:
    """A problem that counts its nonlinear solves."""

    def __init__(self, problem: Any) -> None:
        self.problem, self.solves = problem, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.problem, name)

    def linearize(self, m: np.ndarray) -> Any:
        self.solves += 1
        return self.problem.linearize(m)


def run(*, quick: bool = False, out: Path | None = None) -> list[Row]:
    """Return each stage's solves and CPU seconds, and each method's total and true CVaR."""
    problem: Any = _Counting(load_problem("control", cells=4 if quick else 64))
    samples, fields, tests = (16, 20, 20) if quick else (256, 1000, 2000)
    x, y = problem.describe().output_coordinates.T
    target = np.sin(2 * np.pi * x) * np.sin(2 * np.pi * y)
    task: dict[str, Any] = {"target": target, "risk": f"cvar:{_LEVEL}"}
    task |= {"iterations": 2, "test_samples": 20} if quick else {}
    small: dict[str, Any] = {"recipe": "fast", "epochs": 1} if quick else {}
    problem.linearize(problem.prior.centre).vjp(np.ones((len(x), 64)))  # Nobody pays to compile.

    with working_folder(out) as root:

        def stage(name: str, work: Callable[[Path], Any]) -> dict[str, Any]:
            if not (file := root / f"{name}.json").exists():
                shutil.rmtree(root / name, ignore_errors=True)  # A resumed run would look quicker.
                solves, start = problem.solves, time.process_time()
                control = getattr(work(root / name), "control", None)
                found = {"solves": problem.solves - solves, "seconds": time.process_time() - start}
                if control is not None:
                    found["CVaR"] = _true_risk(problem, target, control, tests)
                write_atomically(file, json.dumps(found).encode())
            return {"stage": name} | json.loads(file.read_text())

        def with_operator(**more: Any) -> Callable[[Path], Any]:
            return lambda _: optimize(load_operator(root / "train"), **task, **more)

        shared = [
            stage("generate", lambda folder: generate(problem, folder, samples=samples)),
            stage("train", lambda folder: train(root / "generate", folder, **small)),
        ]
        methods = {"operator": [*shared, stage("optimize", with_operator())]}
        if not quick:
            refining = with_operator(correct=problem, refine=1, solves=20)
            methods["operator, refined"] = [*shared, stage("refine", refining)]
        peer = stage("average", lambda _: optimize(problem, samples=fields, solves=20, **task))
    methods[f"PDE, {fields} fields"] = [peer]
    stages = {one["stage"]: one for own in methods.values() for one in own}
    rows: list[Row] = [
        {k: one[k] for k in ("stage", "solves", "seconds")} for one in stages.values()
    ]
    for name, own in methods.items():
        totals = {key: sum(one[key] for one in own) for key in ("solves", "seconds")}
        risk = {
            "true CVaR": own[-1]["CVaR"],
            "% above the PDE's": 100 * (own[-1]["CVaR"] / peer["CVaR"] - 1),
        }
        rows.append(
            {"method": name, **totals, "sooner by": peer["seconds"] / totals["seconds"], **risk}
        )
    return rows


def _true_risk(problem: Any, target: np.ndarray, control: np.ndarray, count: int) -> float:
    """Return the mean of the worst squared distances, on fields that are the same for everyone."""
    about, rng, distances = problem.describe(), np.random.default_rng(2305), []
    for _ in range(count):
        (m := problem.prior.sample(rng))[about.parameters["rates"].entries] = control
        error = problem.linearize(m).value - target
        distances.append(about.outputs.parts[0].norms(error[None])[0] ** 2)
    return float(np.sort(distances)[round(_LEVEL * count) :].mean())
