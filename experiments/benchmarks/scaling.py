"""How generation scales with ranks, and its memory with samples and with the mesh."""

import shutil
import sys
from pathlib import Path

from dinokit.experiments.benchmarks.commands import (
    Finished,
    run_command,
    run_dinokit,
    working_folder,
)
from dinokit.experiments.benchmarks.timing import Row

_CUBE = f"{Path(__file__).with_name('problems.py')}:cube"
_MILLION = "--set", "cells=50", "--set", "degree=2", "--set", "sensors=4", "--samples", 1
_FIT = """
import sys
from dinokit.data import active_subspace, kle, open_dataset, pod
data = open_dataset(sys.argv[1])
active_subspace(data, 200), kle(data, 200), pod(data, 20)
"""


def run(*, quick: bool = False) -> list[Row]:
    """Run whole commands on `line`, a few samples of `wells` on a fine mesh, and one in 3D."""
    cells, few, many, fine = (8, 20, 40, 16) if quick else (40, 500, 5000, 256)
    rows: list[Row] = []

    def add(job: str, samples: int, ranks: int, done: Finished) -> None:
        measured = {"seconds": done.seconds, "peak MB per rank": done.megabytes}
        rows.append({"job": job, "samples": samples, "ranks": ranks, **measured})

    def generate(folder: Path, name: str, cells: int, samples: int, ranks: int) -> Finished:
        shutil.rmtree(folder, ignore_errors=True)
        words = name, "--samples", samples, "--set", f"cells={cells}", "--out", folder
        return run_dinokit("generate", *words, ranks=ranks)

    with working_folder(None) as root:
        data = root / "data"
        generate(data, "line", cells, 1, 1)  # Fills the compilers' caches.
        for samples in (few, many):
            add("generate line", samples, 1, alone := generate(data, "line", cells, samples, 1))
            add("fit three bases", samples, 1, run_command(sys.executable, "-c", _FIT, data))
        add("generate line", many, 2, pair := generate(data, "line", cells, many, 2))
        add(f"generate wells, {fine} cells", 10, 1, generate(data, "wells", fine, 10, 1))
        for ranks in () if quick else (1, 2):
            words = *_MILLION, "--set", f"ranks_per_sample={ranks}", "--out", root / f"cube{ranks}"
            done = run_dinokit("generate", _CUBE, *words, ranks=ranks)
            add("generate a million unknowns", 1, ranks, done)
    return [*rows, {"speed of 2 ranks over 1": alone.seconds / pair.seconds}]
