"""The files that `optimize`, `design` and `sensitivity` leave. They replace an earlier run's."""

from pathlib import Path

import numpy as np

from dinokit.cli.output import decision_plots
from dinokit.data.store.paraview import write_parts
from dinokit.data.store.results import write_columns
from dinokit.data.support.figures import write_figure
from dinokit.data.support.files import all_or_none, discard
from dinokit.operators import Design, Optimum, Sensitivity, save_operator

OPTIMUM, DESIGN, SENSITIVITY = "optimum.h5", "design.h5", "sensitivity.h5"
SENSORS, INDICES, REFINED = "sensors.csv", "indices.csv", "refined.safetensors"


@all_or_none()
def write_optimum(out: Path, found: Optimum) -> None:
    """Write the arrays, the controls as a table and for ParaView, any new operator, and plots."""
    found.save(out / OPTIMUM)
    space = found.space
    columns = {"part": np.repeat(space.names, [part.size for part in space])}
    columns |= {"entry": np.concatenate([np.arange(part.size) for part in space])}
    write_columns(out / "control.csv", space.coordinates, columns | {"control": found.control})
    _discard(out, "control*.vtu")
    if space.has_fields:
        write_parts(out / "control.vtu", space, {"control": found.control})
    if found.operator is not None:
        save_operator(found.operator, out / REFINED)
    write_figure(decision_plots.risk_figure(found), out / "plots" / "risk.png")
    write_figure(decision_plots.control_figure(found), out / "plots" / "control.png")


@all_or_none()
def write_design(out: Path, found: Design) -> None:
    """Write the arrays, the sensors, the gain against their number, and the plot."""
    found.save(out / DESIGN)
    found.save_sensors(out / SENSORS)
    curves = {name: getattr(found, name) for name in ("information", "variance_removed")}
    columns = {"new_sensors": np.arange(len(found.information))} | curves
    write_columns(out / "gains.csv", None, columns | {"standard_error": found.standard_error})
    write_figure(decision_plots.design_figure(found), out / "plots" / "design.png")


@all_or_none()
def write_sensitivity(out: Path, found: Sensitivity) -> None:
    """Write the arrays, the indices as a table, the maps for ParaView, and the plots."""
    found.save(out / SENSITIVITY)
    rows, picture = found.rows(), out / "plots" / "maps.png"
    write_columns(out / INDICES, None, {key: np.array([r[key] for r in rows]) for key in rows[0]})
    write_figure(decision_plots.indices_figure(found), out / "plots" / "indices.png")
    _discard(out, "maps*.vtu")
    if not found.maps:
        discard(picture)
        return
    write_parts(out / "maps.vtu", found.parameters, found.maps)
    write_figure(decision_plots.maps_figure(found), picture)


def _discard(out: Path, pattern: str) -> None:
    for path in out.glob(pattern):
        discard(path)
