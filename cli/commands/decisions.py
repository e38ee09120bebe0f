"""`dinokit optimize`, `design` and `sensitivity`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dinokit.cli import models, options
from dinokit.cli.output.display import progress_display, say, show_record, show_rows

_FUNCTION = "FILE.py:FUNCTION"
_Judge = Annotated[
    str | None,
    Option("--correct", metavar="PROBLEM", help="The true problem, to judge the result."),
]
_Samples = Annotated[
    int | None, Option(help="How many draws from the prior.", show_default="to suit the model")
]
_Solves = Annotated[int | None, Option(help="The true solves that judge the result.")]


def optimize(
    model: models.ModelOrProblem,
    out: options.Out,
    target: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Minimize the squared distance to these values of the outputs."
        ),
    ] = None,
    objective: Annotated[
        str | None,
        Option(metavar=_FUNCTION, help="Minimize this torch function of outputs and controls."),
    ] = None,
    risk: Annotated[
        str | None, Option(help="mean, mean-variance:WEIGHT or cvar:LEVEL.", show_default="mean")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option(metavar="[PART=]LOWER,UPPER", help="Narrow the controls' range. May be repeated."),
    ] = None,
    cost: Annotated[
        str | None,
        Option(help=f"A weight for the controls' squared norm, or {_FUNCTION} of the controls."),
    ] = None,
    budget: Annotated[
        float | None, Option(help="Keep the cost below this, in place of adding it.")
    ] = None,
    constraint: Annotated[
        str | None,
        Option(metavar=_FUNCTION, help="A function of outputs and controls to keep at most 0."),
    ] = None,
    probability: Annotated[
        float | None, Option(help="How surely the constraint must hold.", show_default="0.95")
    ] = None,
    correct: _Judge = None,
    refine: Annotated[
        int | None,
        Option(help="Rounds of training on true solves near the optimum.", show_default="0"),
    ] = None,
    samples: _Samples = None,
    solves: _Solves = None,
    known: models.Known = None,
    prior: models.Prior = None,
    seed: options.Seed = None,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Find the controls with the least risk, when the rest of the parameter is uncertain."""
    from dinokit import operators
    from dinokit.cli.output.decision_files import OPTIMUM, write_optimum
    from dinokit.data.support.functions import load_function

    flags = {"risk": risk, "budget": budget, "probability": probability, "refine": refine}
    given = options.read_settings(config, set_, samples=samples, solves=solves, seed=seed, **flags)
    limits = _read_bounds(bounds) if bounds else given.get("bounds")
    given.pop("bounds", None)
    named = {"objective": objective, "constraint": constraint, "cost": cost}
    functions: dict[str, Any] = {}
    for role, text in named.items():
        if text is not None:
            value = options.read_value(text) if role == "cost" else text
            functions[role] = load_function(text)[0] if isinstance(value, str) else value
    loading = model, correct, known, prior, device, network
    arguments = _prepare(operators.OptimizationSettings, given, out / OPTIMUM, *loading)
    with progress_display() as progress:
        found = operators.optimize(
            **arguments, **functions, target=target, bounds=limits, progress=progress
        )
    write_optimum(out, found)
    show_record(found.summary, as_json=as_json)
    if not as_json:
        say(f"The controls are in {out / OPTIMUM}, with plots in {out / 'plots'}.")


def design(
    model: models.ModelOrProblem,
    out: options.Out,
    sensors: Annotated[int, Option(metavar="K", help="How many sensors to choose.")],
    noise: Annotated[
        str,
        Option(
            metavar="SIGMA",
            help="The noise's standard deviation: a number, PART=NUMBER for each part, or a list "
            "or file with one for each output.",
        ),
    ],
    criterion: Annotated[
        str | None, Option(help="information or variance.", show_default="information")
    ] = None,
    candidates: Annotated[
        Path | None,
        Option(metavar="FILE", help="Points to choose among.", show_default="the model's outputs"),
    ] = None,
    existing: Annotated[
        Path | None, Option(metavar="FILE", help="The points of sensors that exist already.")
    ] = None,
    correct: _Judge = None,
    samples: _Samples = None,
    solves: _Solves = None,
    known: models.Known = None,
    prior: models.Prior = None,
    seed: options.Seed = None,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Choose where to measure, so as to learn most about the parameter."""
    from dinokit import operators
    from dinokit.cli.output.decision_files import DESIGN, SENSORS, write_design

    flags = {"criterion": criterion, "samples": samples, "solves": solves}
    given = options.read_settings(config, set_, seed=seed, **flags)
    loading = model, correct, known, prior, device, network
    arguments = _prepare(operators.DesignSettings, given, out / DESIGN, *loading)
    with progress_display() as progress:
        found = operators.design(
            **arguments,
            sensors=sensors,
            noise=noise,
            candidates=candidates,
            existing=existing,
            progress=progress,
        )
    write_design(out, found)
    show_record(found.summary, as_json=as_json)
    if not as_json:
        say(f"The sensors are in {out / SENSORS}, with a plot in {out / 'plots'}.")


def sensitivity(
    model: models.ModelOrProblem,
    out: options.Out,
    samples: _Samples = None,
    known: models.Known = None,
    prior: models.Prior = None,
    seed: options.Seed = None,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Find which parts of the parameter, and which places in a field, make the outputs vary."""
    from dinokit import operators
    from dinokit.cli.output.decision_files import INDICES, SENSITIVITY, write_sensitivity

    given = options.read_settings(config, set_, samples=samples, seed=seed)
    loading = model, None, known, prior, device, network
    arguments = _prepare(operators.SensitivitySettings, given, out / SENSITIVITY, *loading)
    with progress_display() as progress:
        found = operators.sensitivity(**arguments, progress=progress)
    write_sensitivity(out, found)
    if as_json:
        show_record(found.summary | {"indices": found.rows(parts_only=True)}, as_json=True)
    else:
        rows = found.rows(parts_only=True, largest=12)
        show_rows([{key.replace("_", " "): value for key, value in row.items()} for row in rows])
        say(f"All indices are in {out / INDICES}, with plots in {out / 'plots'}.")


def _prepare(
    kind: Any,
    given: dict[str, Any],
    result: Path,
    model: str,
    correct: str | None,
    known: list[str] | None,
    prior: Path | None,
    device: str | None,
    network: str | None,
) -> dict[str, Any]:
    """Check the settings and the folder, and return the arguments of the command's function."""
    from dinokit.data.support.files import require_own_folder, require_writable

    own, rest = kind.split(given)
    kind(**own)
    require_own_folder(result.parent, result.name, result.stem)
    # A problem may have an argument with the name of a setting, unless that setting is given.
    reserved = kind.model_fields if correct is None and Path(model).exists() else own
    pair = models.load_models(
        model, correct, rest, reserved, device=device, network=network, prior=prior
    )
    own |= {"model": pair.operator or pair.truth, "prior": pair.prior}
    own |= {"known": models.read_known(known, pair.description)}
    own |= {} if correct is None else {"correct": pair.truth}
    require_writable(result.parent)
    return own


def _read_bounds(texts: list[str]) -> Any:
    from dinokit.data import InputError

    pairs = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
        try:
            lower, upper = map(float, ends.strip("[]() ").replace(":", ",").split(","))
        except ValueError:
            raise InputError(
                f"Write --bounds {text} as -1,1 or, for one part, PART=-1,1."
            ) from None
        pairs[name.strip() or None] = lower, upper
    return dict(sorted(pairs.items(), key=lambda item: item[0] is not None))
