"""CPU time and memory of every command and main call, as each size of the job grows tenfold."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from dinokit.data.support.files import write_atomically
from dinokit.experiments.benchmarks.commands import run_command, run_dinokit, working_folder
from dinokit.experiments.benchmarks.sized_case import NOISE, SIZES, Case
from dinokit.experiments.benchmarks.timing import Row

_SHAPE = "nodes sensors"
_DATA, _ALL = f"samples {_SHAPE}", f"samples {_SHAPE} weights"


def run(*, quick: bool = False, out: Path | None = None) -> list[Row]:
    """Return the commands' seconds and peak megabytes, and the calls' milliseconds and megabytes.

    A job is run at the sizes that it depends on most. With `out`, each finished command is kept.
    """
    with working_folder(out) as root:
        cases = [Case(root / "quick" if quick else root, name) for name in SIZES]
        found = {case.name: _measure(case, quick) for case in cases[: 1 if quick else None]}
    units = {"commands": ("CPU seconds", "peak MB"), "calls": ("CPU ms", "added MB")}
    return [
        {unit: job}
        | {name: own[kind][job][at] if job in own[kind] else "-" for name, own in found.items()}
        for kind in units
        for at, unit in enumerate(units[kind])
        for job in found["small"][kind]
    ]


def _measure(case: Case, quick: bool) -> dict[str, dict[str, list[float]]]:
    file = case / "figures.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    found = json.loads(file.read_text()) if file.exists() else {"commands": {}}

    def command(job: str, sizes: str, *words: object, out: str = "") -> None:
        if not case.changes(sizes):
            if out and not (case / out).is_symlink():
                (case / out).symlink_to(Path("..", "usual", out))
        elif job not in found["commands"]:
            name, folder = job.split()[0].rstrip(","), ("--out", case / out) if out else ()
            # The first use of a preset compiles its forms, which is not counted.
            for _ in range(2 if (case.name, name) == ("small", "generate") and not quick else 1):
                if out:  # A command that resumes would seem quick.
                    shutil.rmtree(case / out, ignore_errors=True)
                done = run_dinokit(name, *words, *folder)
            found["commands"][job] = done.cpu_seconds, done.megabytes
            write_atomically(file, json.dumps(found, indent=1).encode())

    case.write_inputs()
    _run_commands(case, command, quick)
    if "calls" not in found:
        calls = run_command(sys.executable, "-m", f"{__package__}.calls", case.root, case.name)
        found["calls"] = json.loads(calls.output)
        write_atomically(file, json.dumps(found, indent=1).encode())
    return found


def _run_commands(case: Case, command: Callable[..., None], quick: bool) -> None:
    """Give each command its name, the sizes that it depends on, and its arguments."""
    (samples, cells, _, width), data, model = case.size, case / "data", case / "model"
    sensors, mesh = ("--set", f"sensors={case / 'x.csv'}"), ("--set", f"cells={cells}")
    half, tenth = ("--set", f"cells={cells // 2}"), ("--samples", samples // 10)
    recipe = "--recipe", "fast", "--device", "cpu"
    fast = *recipe, "--epochs", 1 if quick else 20, "--set", f"width={width}"
    problem, seen = ("line", *mesh, *sensors), ("--observations", case / "q.xlsx", "--noise", NOISE)

    command("--help", "")
    command("generate", _DATA, *problem, "--samples", samples, out="data")
    case.write_observations()
    command("info DATA", _DATA, data)
    command("import (a tenth)", _DATA, case / "arrays.h5", out="imported")
    command("import, grids", "samples nodes", case / "grids.h5", out="grids")
    command("train", _ALL, data, *fast, out="model")
    command("infer", _SHAPE, model, *seen, out="laplace")
    if quick:
        return
    command("check", _SHAPE, *problem)
    command("info --verify", _DATA, data, "--verify")
    command("info MODEL", "nodes weights", model)
    cheap = "--coarse", f"cells={cells // 3}", "--coarse-samples", samples
    command("generate --coarse", "samples nodes", *problem, *tenth, *cheap, out="coarse")
    command("train, with coarse samples", "nodes", case / "coarse", *fast, out="both")
    command(
        "train --from",
        "nodes",
        data,
        *recipe,
        "--epochs",
        5,
        "--from",
        model,
        out="continued",
    )
    command("evaluate", "samples nodes", model, data)
    other = "line", *half, *sensors, "--seed", 1, *tenth
    command("generate, half the cells (a tenth)", "nodes", *other, out="other")
    command("evaluate, on that mesh", "nodes", model, case / "other")
    command("predict", "samples nodes", model, data, out="predicted")
    command(
        "predict --jacobians (a tenth)", _SHAPE, model, case / "arrays.h5", "--jacobians", out="J"
    )
    command("predict, from VTU", "nodes", model, case / "field.vtu", out="from field")
    chains = "--method", "mcmc", "--draws", 200
    command("infer --method mcmc --draws 200", "nodes", model, *seen, *chains, out="mcmc")
    command("infer --correct", "nodes", model, *seen, "--correct", *problem, out="true")
    command("propagate", _SHAPE, model, out="statistics")
    command("design", "nodes", model, "--sensors", 10, "--noise", NOISE, out="design")
    command("sensitivity", "nodes", model, out="sensitivity")
    command("export", "nodes", model, "--format", "torch", out="exported")

    tumor = "tumor", *half, "--samples", samples // 20
    command("generate tumor", "samples nodes", *tumor, out="tumor")
    command("generate tumor, 10x steps", "", *tumor, "--set", f"step={1 / 320}", out="long")
    command("generate control", "nodes", "control", *mesh, "--samples", samples, out="control")
    command("train on control", "nodes", case / "control", *fast, out="steering")
    case.write_target()
    target = "--target", case / "target.csv", "--risk", "cvar:0.95"
    command("optimize", "nodes", case / "steering", *target, out="optimum")

    darcy = case / "darcy"
    command(
        "generate darcy", "samples nodes", "darcy", *mesh, "--samples", samples // 5, out="darcy"
    )
    for kind in ("spectral", "attention"):
        network = "--epochs", 2, "--set", f"architecture={kind}"
        command(f"train {kind}", "samples nodes", darcy, *recipe, *network, out=kind)
        command(f"predict {kind}", "nodes", case / kind, darcy, out=f"by {kind}")
