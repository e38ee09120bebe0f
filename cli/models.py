"""Loading the operator, the true problem and the prior that a command names."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dinokit.cli import options

if TYPE_CHECKING:
    from dinokit.data import Description
    from dinokit.operators.pairing import Models

ModelOrProblem = Annotated[
    str,
    Argument(
        help="The --out folder of `dinokit train`, or its model file. Or a preset or "
        "FILE.py:FUNCTION, to use the true problem alone."
    ),
]
Correct = Annotated[
    str | None,
    Option(metavar="PROBLEM", help="The true problem. The result is then free of MODEL's error."),
]
Prior = Annotated[
    Path | None,
    Option(
        metavar="DATA",
        help="The result of `infer`, or parameters to fit a Gaussian to, as the prior.",
    ),
]
Known = Annotated[
    list[str] | None,
    Option(
        metavar="PART=VALUES",
        help="Fix a part of the parameter, such as a control: numbers, or a file. May be repeated.",
    ),
]


def load_models(
    model: str,
    correct: str | None,
    settings: dict[str, Any],
    reserved: Collection[str],
    *,
    device: str | None,
    network: str | None,
    prior: Path | None = None,
    known: list[str] | None = None,
) -> Models:
    """Return MODEL with what --correct, --prior and --known name. `settings` are for the problem.

    `reserved` names the command's own settings, for the error about a misspelt one.
    """
    from dinokit.data.model import describe
    from dinokit.operators.pairing import Models

    first, truth = _load(model, correct, settings, reserved, device, network)
    about = describe(first)
    about = theirs if truth is not None and (theirs := describe(truth)).parameters else about
    return Models(
        first, truth, _fit_prior(prior, about) if prior else None, read_known(known, about)
    )


def _load(
    model: str,
    correct: str | None,
    settings: dict[str, Any],
    reserved: Collection[str],
    device: str | None,
    network: str | None,
) -> tuple[Any, Any]:
    from dinokit.data import InputError
    from dinokit.data.support.functions import names_function
    from dinokit.data.support.settings import require_known
    from dinokit.pde.loading import build_problem
    from dinokit.pde.presets import PRESETS

    # A folder of a preset's name is a model here: nobody would ask for slow solves by accident.
    if not Path(model).exists() and (model in PRESETS or names_function(model)):
        if correct is not None:
            raise InputError(f"{model} is a true problem already. Leave --correct out.")
        return build_problem(model, settings, reserved=reserved), None
    if correct is None:
        if settings and not reserved:
            raise InputError("--set changes a true problem, and an operator has no settings.")
        require_known(settings, reserved)
    operator = options.read_operator(Path(model), device, network)
    if correct is None:
        return operator, None
    like = operator.training_record.get("dataset")
    return operator, build_problem(correct, settings, reserved=reserved, like=like)


def _fit_prior(path: Path, about: Description) -> Any:
    from dinokit.data import DensePrior
    from dinokit.data.readers.parameters import open_parameter_rows
    from dinokit.operators.inference.updating import read_updated_prior

    if (posterior := read_updated_prior(path, about)) is not None:
        return posterior
    with open_parameter_rows(path, about.parameters) as rows:
        return DensePrior.from_samples(rows[:])


def read_known(assignments: list[str] | None, about: Description) -> dict[str, Any]:
    """Return the values of each --known PART=VALUES, which are numbers or a file."""
    from dinokit.data import InputError, Space
    from dinokit.data.readers.parameters import open_parameter_rows

    known: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals, text = (word.strip() for word in assignment.partition("="))
        if not equals or name in known or about.parameters is None:
            parts = ", ".join(about.parameters.names) if about.parameters else "not known"
            raise InputError(
                f"--known {assignment} must be PART=VALUES, once for a part. The parts are {parts}."
            )
        part = about.parameters[name]
        if (numbers := _numbers(text)) is not None:
            known[name] = numbers
            continue
        with open_parameter_rows(Path(text), Space([replace(part, entries=None)])) as rows:  # type: ignore[arg-type]
            if len(rows) != 1:
                raise InputError(f"{text} has {len(rows)} rows of values for {name}. Give one.")
            known[name] = rows[0]
    return known


def _numbers(text: str) -> list[float] | None:
    """Return the numbers of a list such as 1,2,3, or None if the text is something else."""
    try:
        return [float(word) for word in re.split(r"[,;\s]+", text.strip("[] "))]
    except ValueError:
        return None
