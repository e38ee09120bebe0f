"""Processor time for one sample of `dinokit generate`, beside plain FEniCSx and hIPPYlib."""

import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinokit.data import open_dataset
from dinokit.data.store.header import read_header
from dinokit.experiments.benchmarks import problems
from dinokit.experiments.benchmarks.commands import (
    hippylib_python,
    run_command,
    run_dinokit,
    working_folder,
)
from dinokit.experiments.benchmarks.plain_fenicsx import PlainFenicsx
from dinokit.experiments.benchmarks.plain_steps import PlainSteps
from dinokit.experiments.benchmarks.sources import source_rows
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.pde import GenerationSettings, load_problem
from dinokit.pde.generation.sampling import Sampler


class Case(NamedTuple):
    """A problem, the size of its dataset, and the peer's `solvers`, of which the best counts."""

    problem: str
    cells: int
    samples: int
    solvers: tuple[str, ...] = ("MUMPS Cholesky",)
    rounds: int = 10
    peer: Callable[[Any, str], Any] = PlainFenicsx


CASES = (
    Case("line", 40, 3000),
    Case("wells", 64, 1000),
    Case("convection", 48, 1000, ("MUMPS LU",)),
    Case("hyperelasticity", 24, 1000),
    Case("zones", 32, 5000),
    Case("tomography", 32, 1000),
    Case("helmholtz", 100, 500),
    Case("darcy", 84, 1000),
    Case("control", 64, 500),
    Case("tumor", 32, 150, rounds=3, peer=PlainSteps),
    Case(f"{problems.__file__}:stokes", 40, 1000),
    Case(f"{problems.__file__}:cube", 46, 12, ("MUMPS Cholesky", "CG, hypre", "CG, GAMG"), 1),
)
_QUICK_CASES = Case("line", 8, 4, rounds=2), Case("tumor", 8, 2, rounds=1, peer=PlainSteps)


def run(*, quick: bool = False) -> list[Row]:
    """Time the whole command on the presets, on a Stokes problem and in 3D."""
    cases = _QUICK_CASES if quick else CASES
    return [measure(case, with_hippylib=not quick) for case in cases] + source_rows(quick=quick)


def measure(case: Case, *, with_hippylib: bool = True) -> Row:
    """Our time has start-up, pilot runs, the prior's samples and writing. The peers' has none.

    The peers compute the arrays that the dataset stores. On `tumor`, hIPPYlib takes one gradient.
    """
    model = load_problem(case.problem, cells=case.cells)
    model.linearize(model.prior.sample(np.random.default_rng(0)))  # Fills the compilers' caches.
    words = "generate", case.problem, "--set", f"cells={case.cells}", "--samples"
    with working_folder(None) as root:
        run_dinokit(*words, 2, "--set", "pilot_samples=2", "--out", root / "warm")
        before = _hippylib_seconds(case) if with_hippylib else None
        ours = run_dinokit(*words, case.samples, "--out", root / "data").cpu_seconds / case.samples
        plain, solver, gap = min(_plain(model, one, root / "data", case) for one in case.solvers)
    row: Row = {
        "problem": case.problem.rpartition(":")[2],
        "cells": case.cells,
        "samples": case.samples,
        "whole command ms": 1e3 * ours,
        "plain FEniCSx ms": 1e3 * plain,
        "its solver": solver,
        "ratio to FEniCSx": plain / ours,
        "Jacobians differ by": gap,
    }
    if before is None:
        return row
    theirs = (before + (_hippylib_seconds(case) or before)) / 2
    return row | {"hIPPYlib ms": 1e3 * theirs, "ratio to hIPPYlib": theirs / ours}


def _plain(model: Any, solver: str, folder: Path, case: Case) -> tuple[float, str, float]:
    """Return the peer's seconds, its solver, and its distance from the first stored Jacobian."""
    data, header = open_dataset(folder), read_header(folder)
    rows, peer = data.parameters[: case.rounds + 1], case.peer(model, solver)
    sampler = Sampler(peer, header, GenerationSettings(), 0, rows, measures_norms=False)
    stored = data.stored_jacobians[0]
    gap = np.linalg.norm(sampler(0)["jacobians"] - stored) / np.linalg.norm(stored)
    calls = {solver: partial(next, map(sampler, itertools.count(1)))}
    seconds = median_seconds(calls, rounds=case.rounds, warmup=0, clock=time.process_time)
    return seconds[solver], solver, float(gap)


def _hippylib_seconds(case: Case) -> float | None:
    """Return None without `make env-hippylib`, or for a problem that it does not have."""
    if case.problem not in ("line", "wells", "tumor") or (python := hippylib_python()) is None:
        return None
    module = "dinokit.experiments.benchmarks.hippylib_presets"
    printed = run_command(*python, "-m", module, case.problem, case.cells, case.rounds).output
    return float(json.loads(printed.splitlines()[-1]))
