"""`dinokit infer` and `propagate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dinokit.cli import models, options
from dinokit.cli.output.display import progress_display, say, show_record


def infer(
    model: models.ModelOrProblem,
    observations: Annotated[
        Path, Option(metavar="FILE", help="The measured values: a column, a row or a table.")
    ],
    out: options.Out,
    noise: Annotated[
        str | None,
        Option(
            metavar="SIGMA",
            help="The noise's standard deviation: a number, a share such as 2%, or a list or file "
            "with one for each value. A file may also hold a covariance matrix.",
            show_default="the column sigma of FILE",
        ),
    ] = None,
    method: Annotated[
        str | None, Option(help="map, laplace or mcmc.", show_default="laplace")
    ] = None,
    correct: models.Correct = None,
    sampler: Annotated[
        str | None, Option(help="hmc, which the Hessian informs, or pcn.", show_default="hmc")
    ] = None,
    chains: Annotated[int | None, Option(help="How many chains to run at once.")] = None,
    draws: Annotated[int | None, Option(help="The length of each chain.")] = None,
    samples: Annotated[
        int | None, Option(help="How many posterior fields to keep.", show_default="100")
    ] = None,
    solves: Annotated[
        int | None,
        Option(help="With mcmc and --correct, the most solves that train the operator on."),
    ] = None,
    sensors: Annotated[
        Path | None,
        Option(metavar="FILE", help="The coordinates of the sensors that the observations name."),
    ] = None,
    known: models.Known = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a posterior of other inputs in --out.")
    ] = False,
    column: Annotated[
        str | None, Option(help="The column or array of FILE that has the observations.")
    ] = None,
    prior: models.Prior = None,
    seed: options.Seed = None,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Find the parameter that explains observations, and its uncertainty."""
    from dinokit.cli.output import inference_files as files
    from dinokit.data.readers.observations import read_observations
    from dinokit.data.support.files import require_own_folder, require_writable
    from dinokit.operators import InferenceSettings, Inversion
    from dinokit.operators.inference.likelihood import likelihood_of

    flags = {"method": method, "sampler": sampler, "chains": chains, "draws": draws}
    flags |= {"samples": samples, "solves": solves, "seed": seed, "device": device}
    own, rest = InferenceSettings.split(options.read_settings(config, set_, **flags))
    (settings := InferenceSettings(**own)).require_used()
    require_own_folder(out, files.POSTERIOR, "posterior")
    choices: dict[str, Any] = {"device": settings.device, "network": network}
    choices |= {"prior": prior, "known": known}
    pair = models.load_models(model, correct, rest, InferenceSettings.model_fields, **choices)
    inversion, outputs = Inversion(pair), pair.outputs()
    data = read_observations(observations, outputs, noise=noise, sensors=sensors, column=column)
    what = rest | settings.model_dump(exclude={"device"})
    inputs = files.inputs_digest(pair, likelihood_of(data, None, outputs, None), what)
    if not overwrite:
        files.require_same_inputs(out, inputs)
    require_writable(out)
    with progress_display() as progress:
        posterior = inversion.solve(data, progress=progress, **own)
    if not overwrite:  # Another run may have finished meanwhile.
        files.require_same_inputs(out, inputs)
    files.write_posterior(out, posterior, inputs)
    show_record(posterior.summary, as_json=as_json)
    if not as_json:
        say(f"The posterior is in {out / files.POSTERIOR}, with plots in {out / 'plots'}.")
        if posterior.operator is not None:
            say(f"{out} also holds the improved operator, and can be given as MODEL.")


def propagate(
    model: models.ModelOrProblem,
    out: options.Out,
    correct: models.Correct = None,
    samples: Annotated[
        int | None, Option(help="Draws for the operator.", show_default="20000")
    ] = None,
    solves: Annotated[
        int | None, Option(help="Draws for the true problem.", show_default="200")
    ] = None,
    quantile: Annotated[
        list[float] | None,
        Option(help="A level between 0 and 1. May be repeated.", show_default="0.05, 0.5, 0.95"),
    ] = None,
    known: models.Known = None,
    prior: models.Prior = None,
    seed: options.Seed = None,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Estimate the means, variances and quantiles of the outputs under the prior."""
    from dinokit import operators
    from dinokit.cli.output.inference_files import STATISTICS, write_statistics
    from dinokit.data import InputError
    from dinokit.data.support.files import require_own_folder, require_writable

    flags = {"samples": samples, "solves": solves, "quantiles": quantile or None, "seed": seed}
    kind = operators.PropagationSettings
    own, rest = kind.split(options.read_settings(config, set_, **flags))
    kind(**own)
    require_own_folder(out, STATISTICS, "propagation")
    pair = models.load_models(
        model,
        correct,
        rest,
        kind.model_fields,
        device=device,
        network=network,
        prior=prior,
        known=known,
    )
    if "solves" in own and pair.truth is None:
        raise InputError("--solves counts true solves. Name the problem with --correct.")
    require_writable(out)
    with progress_display() as progress:
        found = operators.propagate(pair, progress=progress, **own)
    write_statistics(out, found)
    show_record(found.summary, as_json=as_json)
    if not as_json:
        say(f"The statistics are in {out / STATISTICS}, with a plot in {out / 'plots'}.")
