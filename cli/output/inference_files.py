"""The files that `infer` and `propagate` leave."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.cli.output import inference_plots
from dinokit.data import InputError, Space
from dinokit.data.store.hdf5 import open_unlocked, read_text
from dinokit.data.store.model_file import MODEL_NAME
from dinokit.data.store.paraview import remove_parts, write_parts
from dinokit.data.store.records import digest, pack
from dinokit.data.store.results import write_columns
from dinokit.data.support.figures import write_figure
from dinokit.data.support.files import all_or_none, discard
from dinokit.operators import OutputStatistics, Posterior, save_operator
from dinokit.operators.inference.likelihood import Likelihood
from dinokit.operators.pairing import Models, try_to_solve
from dinokit.operators.storage import operator_tree

POSTERIOR, STATISTICS = "posterior.h5", "statistics.h5"
_FOR_ARVIZ, _SAMPLES_FOR_PARAVIEW = "posterior.nc", 4


def inputs_digest(models: Models, data: Likelihood, settings: dict[str, Any]) -> str:
    """Return what tells one inverse problem from another. Maps are known by one of their values."""
    rng, prior = np.random.default_rng(0), models.require_prior()
    m = prior.from_white(rng.standard_normal(prior.size) / 2)
    weights = data.apply(rng.standard_normal(data.output_size))
    arrays = {"observations": data.observations, "weights": weights, "prior": m}
    if models.truth is not None and (at_m := try_to_solve(models.truth, m)) is not None:
        arrays["truth"] = at_m.value
    # Rounded, so that another number of threads gives the same.
    arrays = {
        name: np.array([np.round(np.frexp(a)[0], 6), np.frexp(a)[1]]) for name, a in arrays.items()
    }
    arrays |= pack(operator_tree(models.operator))[1] if models.operator is not None else {}
    return digest(json.dumps(settings, sort_keys=True, default=str), arrays)


def require_same_inputs(out: Path, inputs: str) -> None:
    """Refuse a folder that holds the posterior of another problem."""
    if (path := out / POSTERIOR).exists():
        try:
            with open_unlocked(path) as file:
                is_same = read_text(file, "inputs") == inputs
        except OSError, KeyError:
            is_same = False
        if not is_same:
            raise InputError(
                f"{out} holds a posterior of other observations, noise, models or settings. Give "
                "another --out, or add --overwrite."
            )


@all_or_none()
def write_posterior(out: Path, posterior: Posterior, inputs: str) -> None:
    """Write the arrays, the files for ArviZ and ParaView, the plots and any improved operator."""
    posterior.save(out / POSTERIOR, inputs=inputs)
    if posterior.samples is None or (posterior.chains is None and not len(posterior.samples)):
        discard(out / _FOR_ARVIZ)
    else:
        posterior.save_for_arviz(out / _FOR_ARVIZ)
    if posterior.operator is not None:
        save_operator(posterior.operator, out / MODEL_NAME)
    fields = {"map": posterior.map, "mean": posterior.mean, "variance": posterior.variance}
    fields["prior_variance"] = posterior.prior_variance
    for number, sample in enumerate(() if posterior.samples is None else posterior.samples):
        if number < _SAMPLES_FOR_PARAVIEW:
            fields[f"sample_{number}"] = sample
    known = {name: values for name, values in fields.items() if values is not None}
    _write_fields(out / "posterior.vtu", known, posterior.description.parameters)
    for name, draw in inference_plots.POSTERIOR_FIGURES.items():
        if (figure := draw(posterior)) is None:
            discard(out / "plots" / f"{name}.png")
        else:
            write_figure(figure, out / "plots" / f"{name}.png")


@all_or_none()
def write_statistics(out: Path, found: OutputStatistics) -> None:
    """Write the arrays, the same as a table and for ParaView, and the plot."""
    found.save(out / STATISTICS)
    columns = {name: getattr(found, name) for name in ("mean", "standard_error", "variance")}
    columns |= {
        f"quantile_{p:g}": row for p, row in zip(found.levels, found.quantiles, strict=True)
    }
    points = found.description.output_coordinates
    write_columns(out / "statistics.csv", points, columns)
    _write_fields(out / "statistics.vtu", columns, found.description.outputs)
    write_figure(inference_plots.statistics_figure(found), out / "plots" / "statistics.png")


def _write_fields(path: Path, fields: dict[str, np.ndarray], space: Space | None) -> None:
    if space is None or (space.is_anonymous and space.coordinates is None):
        remove_parts(path)
    else:
        write_parts(path, space, fields)
