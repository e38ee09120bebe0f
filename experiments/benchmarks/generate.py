"""Milliseconds for one sample with its whole Jacobian, beside plain FEniCSx and hIPPYlib.

On `tumor`, hIPPYlib takes a single gradient in place of the Jacobian.
"""

import itertools
import json
import tempfile

import numpy as np

from dinokit.experiments.benchmarks.commands import hippylib_python, run_command, run_dinokit
from dinokit.experiments.benchmarks.plain_fenicsx import PlainFenicsx
from dinokit.experiments.benchmarks.plain_steps import PlainSteps
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.pde import load_problem

_PRESETS = {"line": (40, 3000), "wells": (64, 1000)}
_OTHERS = [("convection", 48), ("hyperelasticity", 24), *(("wells", n) for n in (16, 32, 128, 256))]


def run(*, quick: bool = False) -> list[Row]:
    """Time the whole command on three presets, then the library on other problems and meshes."""
    if quick:
        rows = [_library_row(name, 8, rounds=2) for name in ("convection", "tumor")]
        return [_command_row("line", 8, 10, rounds=2), *rows]
    rows = [_command_row(name, *size, rounds=20) for name, size in _PRESETS.items()]
    rows += [_command_row("tumor", 32, 100, rounds=3)]
    return rows + [_library_row(name, n, rounds=3 if n > 64 else 15) for name, n in _OTHERS]


def _library_row(name: str, cells: int, *, rounds: int) -> Row:
    problem = load_problem(name, cells=cells)
    plain = (
        PlainSteps(problem)
        if name == "tumor"
        else PlainFenicsx(problem, symmetric=name != "convection")
    )
    fields = [problem.prior.sample(np.random.default_rng(seed)) for seed in range(rounds + 1)]
    for_us, for_peer = itertools.cycle(fields), itertools.cycle(fields)
    contenders = {
        "dinokit": lambda: problem.linearize(next(for_us)).jacobian(),
        "plain": lambda: plain(next(for_peer)),
    }
    seconds = median_seconds(contenders, rounds=rounds)
    ours, theirs = problem.linearize(fields[0]).jacobian(), plain(fields[0])[1]
    return {
        "problem": name,
        "cells": cells,
        "linearize + jacobian ms": 1e3 * seconds["dinokit"],
        "plain FEniCSx ms": 1e3 * seconds["plain"],
        "ratio": seconds["plain"] / seconds["dinokit"],
        "Jacobians differ by": float(np.linalg.norm(ours - theirs) / np.linalg.norm(ours)),
    }


def _command_row(name: str, cells: int, samples: int, *, rounds: int) -> Row:
    """Our time has start-up, the prior's samples and writing in it. The peers' has none."""
    library = _library_row(name, cells, rounds=rounds)  # It also fills the compilers' caches.
    with tempfile.TemporaryDirectory() as folder:
        words = "generate", name, "--samples", samples, "--set", f"cells={cells}", "--out", folder
        ours = 1e3 * run_dinokit(*words).seconds / samples
    plain = float(library["plain FEniCSx ms"])
    row: Row = {"problem": name, "cells": cells, "samples": samples, "whole command ms": ours}
    row |= {"plain FEniCSx ms": plain, "ratio to FEniCSx": plain / ours}
    if (python := hippylib_python()) is None:
        return row | {"hIPPYlib ms": "needs make env-hippylib"}
    module = "dinokit.experiments.benchmarks.hippylib_presets"
    printed = run_command(*python, "-m", module, name, cells, rounds).output
    hippylib = 1e3 * json.loads(printed.splitlines()[-1])
    return row | {"hIPPYlib ms": hippylib, "ratio to hIPPYlib": hippylib / ours}
