"""Loading the operator, the true problem and the prior that a command names."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dinokit.cli import options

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
    Option(metavar="DATA", help="Take the Gaussian with the moments of these parameters as prior."),
]


def load_models(
    model: str,
    correct: str | None,
    settings: dict[str, Any],
    known: Collection[str],
    *,
    device: str | None,
    network: str | None,
) -> tuple[Any, Any]:
    """Return MODEL and the problem of --correct. `settings` are for the problem.

    `known` names the command's own settings, for the error about a misspelt one.
    """
    from dinokit.data import InputError
    from dinokit.data.support.functions import names_function
    from dinokit.data.support.settings import require_known
    from dinokit.pde.loading import build_problem
    from dinokit.pde.presets import PRESETS

    # A folder of a preset's name is a model here: nobody would ask for slow solves by accident.
    if not Path(model).exists() and (model in PRESETS or names_function(model)):
        if correct is not None:
            raise InputError(f"{model} is a true problem already. Leave --correct out.")
        return build_problem(model, settings, reserved=known), None
    if correct is None:
        if settings and not known:
            raise InputError("--set changes a true problem, and an operator has no settings.")
        require_known(settings, known)
    operator = options.read_operator(Path(model), device, network)
    if correct is None:
        return operator, None
    like = operator.training_record.get("dataset")
    return operator, build_problem(correct, settings, reserved=known, like=like)


def load_prior(path: Path | None, models: Any) -> Any:
    """Return the prior of --prior, if it was given, for a `Models`."""
    if path is None:
        return None
    from dinokit.data.gaussian import DensePrior
    from dinokit.data.readers.parameters import open_parameter_rows

    space = models.description.parameters or models.parameter_size
    with open_parameter_rows(path, space) as rows:
        return DensePrior.from_samples(rows[:])
