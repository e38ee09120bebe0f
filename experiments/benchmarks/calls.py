"""Measures the main Python calls on the files of one case of `sizes`, in a process of its own."""

import functools
import json
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import umbridge

from dinokit import operators
from dinokit.data import import_dataset, open_dataset, read_observations
from dinokit.experiments.benchmarks.sized_case import NOISE, Case
from dinokit.experiments.benchmarks.timing import median_seconds
from dinokit.pde import load_problem, read_mesh

_MODEL = "nodes sensors weights"
_SLOW = "read_mesh", "design", "sensitivity", "optimize"
"""These run once. A first run of the others may compile or prepare, so three more are timed."""

type _Calls = Iterator[tuple[str, str, Callable[[], object]]]


def measure(name: str, call: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU milliseconds of a call, and the most megabytes that its first run adds."""
    Path("/proc/self/clear_refs").write_text("5")  # Linux then starts its peak afresh.
    before, start = _peak_megabytes(), _cpu_seconds()
    call()
    seconds, added = _cpu_seconds() - start, _peak_megabytes() - before
    if not name.startswith(_SLOW):
        seconds = median_seconds({"": call}, rounds=3, warmup=0, clock=_cpu_seconds)[""]
    return 1e3 * seconds, added


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def _calls(case: Case) -> _Calls:
    """Yield each call's name, the sizes that it depends on, and the call."""
    settings = {"cells": case.size.cells, "sensors": case / "x.csv"}
    problem, rng = load_problem("line", **settings), np.random.default_rng(0)
    data, operator = open_dataset(case / "data"), operators.load_operator(case / "model")
    m, q, inversion = data.parameters[:16], data.outputs[9], operators.Inversion(operator)
    outputs = operator.description.outputs

    def import_grids() -> None:
        with tempfile.TemporaryDirectory() as folder:
            import_dataset(case / "grids.h5", folder)

    yield "load_problem", "nodes sensors", lambda: load_problem("line", **settings)
    yield "prior.sample", "nodes", lambda: problem.prior.sample(rng)
    yield "linearize", "nodes sensors", lambda: problem.linearize(m[0]).value
    yield "linearize and jacobian", "nodes sensors", lambda: problem.linearize(m[0]).jacobian()
    yield "read_mesh, Gmsh", "nodes", lambda: read_mesh(case / "mesh.msh")
    yield "read_mesh, VTU", "nodes", lambda: read_mesh(case / "mesh.vtu")
    yield "read_observations, .xlsx", "sensors", lambda: read_observations(case / "q.xlsx", outputs)
    yield "import_dataset, grids", "samples nodes", import_grids
    yield "open_dataset", "samples nodes sensors", lambda: open_dataset(case / "data")
    yield "data.jacobians[:10]", "nodes sensors", lambda: data.jacobians[:10]
    yield "load_operator", _MODEL, lambda: operators.load_operator(case / "model")
    yield "op(m), 16 rows", _MODEL, torch.no_grad()(lambda: operator(m))
    yield "op.jacobian(m), 16 rows", _MODEL, torch.no_grad()(lambda: operator.jacobian(m))
    yield "predict, 16 rows", _MODEL, lambda: operators.predict(operator, m)
    yield "Inversion.solve", _MODEL, lambda: inversion.solve(q, NOISE)
    with operators.Server(operator, port=0) as server:
        client, vector = umbridge.HTTPModel(server.url, "forward"), m[0].tolist()
        yield "Server, a value", _MODEL, lambda: client([vector])
        yield "Server, a gradient", _MODEL, lambda: client.gradient(0, 0, [vector], q.tolist())
    if not (case / "optimum").exists():  # The quick run makes no further files.
        return
    other, steering = open_dataset(case / "other"), operators.load_operator(case / "steering")
    goal: dict[str, Any] = {"target": case / "target.csv", "risk": "cvar:0.95"}
    yield "op.on(another mesh)", "nodes", lambda: operator.on(other)
    yield "design", _MODEL, lambda: operators.design(operator, sensors=10, noise=NOISE)
    yield "sensitivity", _MODEL, lambda: operators.sensitivity(operator)
    yield "optimize", "nodes", lambda: operators.optimize(steering, **goal)
    for kind in ("spectral", "attention"):
        rows, full = (
            open_dataset(case / "darcy").parameters[:4],
            operators.load_operator(case / kind),
        )
        yield f"{kind} op(m), 4 rows", "nodes", torch.no_grad()(functools.partial(full, rows))


if __name__ == "__main__":
    case = Case(Path(sys.argv[1]), sys.argv[2])
    found = {name: measure(name, call) for name, sizes, call in _calls(case) if case.changes(sizes)}
    sys.stdout.write(json.dumps(found))
