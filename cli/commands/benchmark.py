"""`dinokit benchmark`."""

import importlib
import inspect
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dinokit.cli import options
from dinokit.cli.output.display import say, show_rows

_NAMES = (
    *("generate", "scaling", "sizes"),
    *("step", "jax", "train", "accuracy", "operators", "coarse", "optimizers"),
    *("infer", "posteriors", "control", "design"),
    *("update", "curvature", "newton"),
)


def benchmark(
    name: Annotated[str, Argument(help=f"One of: {', '.join(_NAMES)}.")],
    quick: options.Quick = False,
    device: Annotated[str | None, Option(help="cpu or cuda.", show_default="cpu")] = None,
    out: Annotated[
        Path | None, Option(help="Keep datasets and models here, and reuse them next time.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time dinokit against its peers, on one thread unless OMP_NUM_THREADS is set."""
    from dinokit.cli.processes import default_to_one_thread

    default_to_one_thread()

    from dinokit.data import InputError
    from dinokit.data.support.settings import unknown_name

    if name not in _NAMES:
        raise unknown_name("benchmark", name, _NAMES)
    run = importlib.import_module(f"dinokit.experiments.benchmarks.{name}").run
    given = {key: value for key, value in {"device": device, "out": out}.items() if value}
    if unused := given.keys() - inspect.signature(run).parameters.keys():
        raise InputError(f"The benchmark {name} takes no --{unused.pop()}.")
    rows = run(quick=quick, **given)
    if as_json:
        say(json.dumps(rows, indent=2))
    else:
        show_rows(rows)
