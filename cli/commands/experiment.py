"""`dinokit experiment`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dinokit.cli import options
from dinokit.cli.output.display import progress_display, say, show_rows
from dinokit.experiments import NAMES


def experiment(
    name: Annotated[str, Argument(help=f"One of: {', '.join(NAMES)}.")],
    out: options.Out,
    data: Annotated[
        Path | None,
        Option(help="Images (vision), a text (language, tuning), a LIBSVM file, or datasets."),
    ] = None,
    quick: options.Quick = False,
    workers: Annotated[
        int | None,
        Option(help="Processes that share the trials.", show_default="the cores, for small models"),
    ] = None,
    device: options.Device = None,
    assignments: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Reproduce a paper's experiment, or compare optimizers. The same command resumes it."""
    from dinokit.data import InputError
    from dinokit.experiments.running import run_experiment

    settings = options.read_settings(config, assignments, quick=quick or None)
    if flags := settings.keys() & {"name", "out", "data", "device", "workers", "progress"}:
        raise InputError(
            f"{flags.pop()} is not a setting. The flags are --out, --data, --device and --workers."
        )
    with progress_display() as progress:
        report = run_experiment(
            name, out, data=data, device=device, workers=workers, progress=progress, **settings
        )
    if as_json:
        say(json.dumps(json.loads((out / "results.json").read_bytes()), indent=2))
        return
    for title, rows in report.tables.items():
        if rows:
            say(title)
            show_rows(rows)
    say(f"The numbers and figures are in {out}.")
