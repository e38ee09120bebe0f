"""Time and memory of every command and main call, as each size of the job grows tenfold."""

import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinokit.data import open_dataset
from dinokit.data.store.results import write_arrays
from dinokit.experiments.benchmarks.commands import run_command, run_dinokit, working_folder
from dinokit.experiments.benchmarks.timing import Row


class _Size(NamedTuple):
    samples: int = 300
    cells: int = 40
    sensors: int = 50
    width: int = 96


_SIZES = {
    "small": _Size(30, 12, 5, 32),
    "usual": _Size(),
    "10x samples": _Size(samples=3000),
    "10x nodes": _Size(cells=128),
    "10x sensors": _Size(sensors=500),
    "10x weights": _Size(width=330),
}
_NOISE = 0.01


def run(*, quick: bool = False, out: Path | None = None) -> list[Row]:
    """Return a table of seconds, one of peak megabytes, and one of the calls' milliseconds."""
    found = {}
    with working_folder(out) as root:
        for name, size in list(_SIZES.items())[: 1 if quick else None]:
            if not (file := root / f"{name}.json").exists():
                shutil.rmtree(folder := root / name, ignore_errors=True)
                folder.mkdir()
                file.write_text(json.dumps(_measure(folder, size, quick)))
                shutil.rmtree(folder)
            found[name] = json.loads(file.read_text())
    return [
        {unit: job} | {name: tables[unit][job] for name, tables in found.items()}
        for unit, jobs in found["small"].items()
        for job in jobs
    ]


def _measure(folder: Path, size: _Size, quick: bool) -> dict[str, dict[str, float]]:
    seconds, megabytes = {}, {}

    def command(job: str, *words: object) -> None:
        seconds[job], megabytes[job], *_ = run_dinokit(job.split()[0], *words)

    data, model, sensors, seen = (folder / name for name in ("data", "model", "x.csv", "q.csv"))
    np.savetxt(
        sensors, np.random.default_rng(0).uniform(0.1, 0.9, (size.sensors, 2)), delimiter=","
    )
    problem = "line", "--set", f"cells={size.cells}", "--set", f"sensors={sensors}"
    command("--help")
    command("check", *problem)
    command("generate", *problem, "--samples", size.samples, "--out", data)
    megabytes["the dataset on disk"] = sum(file.stat().st_size for file in data.iterdir()) / 1e6
    command("info DATA", data)
    command("info --verify", data, "--verify")
    recipe = "--recipe", "fast", "--epochs", 1 if quick else 20, "--set", f"width={size.width}"
    command("train", data, *recipe, "--device", "cpu", "--out", model)
    command("info MODEL", model)
    samples = open_dataset(data)
    np.savetxt(seen, samples.outputs[9])
    names, arrays = ("parameters", "outputs", "jacobians"), folder / "arrays.h5"
    write_arrays(arrays, {name: getattr(samples, name)[: size.samples // 10] for name in names})
    command("import (a tenth)", arrays, "--out", folder / "imported")
    inversion = model, "--observations", seen, "--noise", _NOISE, "--out"
    command("infer", *inversion, folder / "laplace")
    if not quick:
        command("evaluate", model, data)
        command("predict", model, data, "--out", folder / "q.h5")
        command(
            "predict --jacobians (a tenth)", model, arrays, "--jacobians", "--out", folder / "J"
        )
        chains = "--method", "mcmc", "--draws", 200
        command("infer --method mcmc --draws 200", *inversion, folder / "mcmc", *chains)
        command("infer --correct", *inversion, folder / "true", "--correct", *problem)
        command("propagate", model, "--out", folder / "statistics")
        command("export", model, "--out", folder / "operator.pt2")
    calls = run_command(sys.executable, "-m", f"{__package__}.calls", folder, size.cells, _NOISE)
    return {"seconds": seconds, "peak MB": megabytes, "ms per call": json.loads(calls.output)}
