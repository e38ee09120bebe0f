"""The files that `infer` and `propagate` leave. They replace those of an earlier run."""

from pathlib import Path

import numpy as np

from dinokit.cli.output import inference_plots
from dinokit.data import Space
from dinokit.data.store.paraview import remove_parts, write_parts
from dinokit.data.store.results import write_columns
from dinokit.data.support.figures import write_figure
from dinokit.data.support.files import all_or_none, discard
from dinokit.operators import OutputStatistics, Posterior

POSTERIOR, STATISTICS = "posterior.h5", "statistics.h5"
_SAMPLES_FOR_PARAVIEW = 4


@all_or_none()
def write_posterior(out: Path, posterior: Posterior) -> None:
    """Write the arrays, the fields for ParaView and the plots."""
    posterior.save(out / POSTERIOR)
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
