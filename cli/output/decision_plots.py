"""The pictures that `optimize`, `design` and `sensitivity` leave."""

import itertools
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dinokit.cli.output.part_plots import draw_part, shown_parts
from dinokit.data.support.figures import finish, panels
from dinokit.operators import Design, Optimum, Sensitivity
from dinokit.operators.decisions.sensitivity import has_map

_PANELS, _INPUTS_SHOWN, _SENSORS_NUMBERED = 4, 12, 30


def risk_figure(found: Optimum) -> Figure:
    """The optimizer's progress, and the objective's distribution at its result."""
    figure, (left, right) = panels(2)
    left.plot(found.history)
    is_wide = 0 < 10 * found.history.min() < found.history.max()
    scale = "log" if is_wide else "linear"
    finish(left, title="The optimizer's samples", xlabel="iteration", ylabel="risk", yscale=scale)
    left.locator_params("x", integer=True)
    values = np.sort(found.values)
    right.step(values, 1 - np.arange(len(values)) / len(values))
    label = f"{found.summary['measure']} = {found.risk:.3g} ± {found.standard_error:.1g}"
    right.axvline(found.risk, color="C1", label=label)
    labels = {"xlabel": "objective", "ylabel": "share of samples above"}
    finish(right, title="Fresh samples at the optimum", yscale="log", **labels)
    right.locator_params("x", nbins=5)
    return figure


def control_figure(found: Optimum) -> Figure:
    """Each control, and the bounds of those that are numbers."""
    parts = shown_parts(found.space)
    figure, every = panels(1, len(parts))
    for axes, part in zip(every, parts, strict=True):
        draw_part(axes, part, found.control[part.entries], f"Optimal {part.name}")
        if part.points is None and not part.is_field and part.times is None:
            axes.lines[0].set_markersize(7)
            for end, label in zip(found.bounds[:, part.entries], ("bounds", None), strict=True):
                axes.plot(end, "_", color="0.5", label=label)
            finish(axes, ymargin=0.2)
    return figure


def design_figure(found: Design) -> Figure:
    """The sensors among the candidates, and what each further one gains."""
    figure, (places, *curves) = panels(3)
    candidates, sensors = _in_the_plane(found.candidates), _in_the_plane(found.sensors)
    size = 2 if len(candidates) > 100 else 8
    old, new = sensors[: found.existing], sensors[found.existing :]
    places.plot(*candidates.T, ".", color="0.75", markersize=size, label="candidates")
    places.margins(0.08)
    if len(old):
        places.plot(*old.T, "s", color="C0", label="existing")
    places.plot(*new.T, "o", color="C3", label="chosen")
    for number, point in enumerate(new[:_SENSORS_NUMBERED], 1):
        places.annotate(str(number), point, xytext=(4, 4), textcoords="offset points")
    if found.sensors.ndim == 2 and found.sensors.shape[1] > 1:
        places.set(xlabel="x", ylabel="y", aspect="equal")
    else:
        places.set(xlabel="output" if found.sensors.ndim == 1 else "x", yticks=[])
    places.legend(ncols=3, fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1))
    gains = {"information": found.information, "variance": found.variance_removed}
    titles = "Expected information gain (nats)", "Share of the prior's variance removed"
    for axes, title, (name, gain) in zip(curves, titles, gains.items(), strict=True):
        error = 2 * found.standard_error if name == found.summary["criterion"] else None
        axes.errorbar(np.arange(len(gain)), gain, error, marker=".")
        finish(axes, title=title, xlabel="new sensors")
        axes.locator_params("x", integer=True)
    return figure


def indices_figure(found: Sensitivity) -> Figure:
    """The inputs with the largest indices, for each part of the output."""
    names = found.output_parts[:_PANELS]
    figure, every = panels(len(names))
    room = min(0.6, 0.06 + 0.018 * max(map(len, found.inputs)))  # For the names, in each panel.
    for number, axes in enumerate(every):
        axes.set_position([(number + room) / len(names), 0.14, (0.96 - room) / len(names), 0.77])
    for column, (axes, name) in enumerate(zip(every, names, strict=True)):
        rows = np.argsort(-found.total[:, column], kind="stable")[:_INPUTS_SHOWN]
        for shift, kind in ((-0.2, "first_order"), (0.2, "total")):
            sizes, margins = (getattr(found, kind + end)[rows, column] for end in ("", "_margin"))
            label = kind.replace("_", " ")
            axes.barh(np.arange(len(rows)) + shift, sizes, 0.4, xerr=margins, label=label)
        axes.set_yticks(range(len(rows)), [found.inputs[row] for row in rows])
        limits = {"ylim": (len(rows) + 0.2, -0.7)}
        finish(axes, title=f"Sobol indices of {name}", xlabel="share of the variance", **limits)
    return figure


def maps_figure(found: Sensitivity) -> Figure:
    """A row for each field of the parameter, and a column for each part of the output."""
    names, fields = list(found.maps)[:_PANELS], [*filter(has_map, found.parameters)][:_PANELS]
    cells = list(itertools.product(fields, names))
    figure, every = panels(len(names), len(cells) // len(names))
    for axes, (part, name) in zip(every, cells, strict=True):
        draw_part(axes, part, found.maps[name][part.entries], f"Effect of {part.name} on {name}")
    return figure


def _in_the_plane(places: np.ndarray) -> Any:
    columns = places.reshape(len(places), -1)
    return np.pad(columns, [(0, 0), (0, 1)])[:, :2]
