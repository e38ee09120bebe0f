"""Drawing the parts of a space, each in its own panel and its own unit."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
from matplotlib.figure import Figure

from dinokit.data import Dataset, Part, Space
from dinokit.data.support.figures import panels

_PARTS_SHOWN = 8


def shown_parts(space: Space) -> list[Part]:
    """Return as many parts as fit a page, the largest first if some must go."""
    largest = sorted(space, key=lambda part: -part.size)[:_PARTS_SHOWN]
    return [part for part in space if part in largest]


def parts_figure(
    vectors: Mapping[str, np.ndarray], space: Space | None, sensors: Space | None = None
) -> Figure:
    """Draw a column for each vector, under its title, and a row for each part."""
    space = space or Space([Part("m", len(next(iter(vectors.values()))))])
    cells = [(part, title) for part in shown_parts(space) for title in vectors]
    figure, every = panels(len(vectors), len(cells) // len(vectors))
    for axes, (part, title) in zip(every, cells, strict=True):
        heading = title if len(space.parts) == 1 else f"{title}: {part.name}"
        draw_part(axes, part, vectors[title][part.entries], heading, sensors)
    return figure


def sample_figure(data: Dataset) -> Figure:
    """Draw each part of one parameter, of its state if one was kept, and else of its outputs.

    Readings in time are drawn beside the state.
    """
    about, example = data.description, data.header.example
    m, state = data.parameters[0], None
    if (
        example is not None
        and about.state is not None
        and about.state.size == len(example["state"])
    ):
        m, state = example["parameter"], about.state.split(example["state"])
    shown: list[tuple[Part, np.ndarray, str, Space | None]]
    shown = [
        (p, m[p.entries], f"The parameter {p.name}", None) for p in shown_parts(about.parameters)
    ]
    if state is not None and about.state is not None:
        shown += [
            (p, state[p.name], f"The state {p.name}", about.outputs)
            for p in shown_parts(about.state)
        ]
    is_first = np.array_equal(m, data.parameters[0])
    for part in shown_parts(about.outputs):
        if state is None or (is_first and part.times is not None and not part.is_field):
            shown += [(part, data.outputs[0][part.entries], f"The output {part.name}", None)]
    figure, row = panels(min(len(shown), 4), math.ceil(len(shown) / 4))
    for axes in row[len(shown) :]:
        axes.remove()
    for axes, drawn in zip(row, shown, strict=False):
        draw_part(axes, *drawn)
    return figure


def draw_part(
    axes: Any, part: Part, values: np.ndarray, title: str, sensors: Space | None = None
) -> None:
    """Draw a part's values, and on a field the places of any `sensors`.

    A field is shown in its first experiment and at its last time, a vector by its length, and a
    solid by a slab across z. Readings in time become curves, and those of several experiments
    a table of colours.
    """
    field, frames = part.at_nodes(values)
    if not part.is_field and part.times is not None:
        axes.plot(part.times, np.moveaxis(frames, 1, 0).reshape(len(part.times), -1), ".-")
        axes.set(title=title, xlabel="time")
        return
    if not part.is_field and part.experiments > 1:
        _draw_experiments(axes, frames[:, 0], title)
        return
    if field.points is None:
        axes.plot(values, ".", markersize=3 if len(values) > 30 else 8)
        axes.set(title=title, xlabel="entry")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        return
    frame, points = frames[0, -1], field.points
    title += ", experiment 0" * (part.experiments > 1)
    axes.set_title(title + ("" if part.times is None else f" at t = {part.times[-1]:g}"))
    if points.shape[1] == 1:
        axes.plot(points[:, 0], frame, ".", markersize=3)
        axes.set_xlabel("x")
        return
    is_scalar = field.components == 1
    picture = _colour(axes, field, frame[:, 0] if is_scalar else np.linalg.norm(frame, axis=1))
    axes.set(aspect="equal", xlabel="x", ylabel="y")
    axes.figure.colorbar(picture, ax=axes, format="%g", label=None if is_scalar else "magnitude")
    for other in sensors or ():
        if not other.is_field and other.points is not None and other.points.shape[1] == 2:
            axes.scatter(*other.points.T, s=10, c="white", edgecolors="black", linewidths=0.5)


def _draw_experiments(axes: Any, readings: np.ndarray, title: str) -> None:
    """Draw readings (experiments, sensors, components)."""
    is_scalar = readings.shape[2] == 1
    table = readings[..., 0] if is_scalar else np.linalg.norm(readings, axis=2)
    if table.shape[1] == 1:
        axes.plot(readings[:, 0], ".-")
        axes.set(title=title, xlabel="experiment")
    else:
        picture = axes.imshow(table.T, aspect="auto", origin="lower", interpolation="nearest")
        axes.set(title=title, xlabel="experiment", ylabel="sensor")
        axes.locator_params("y", integer=True)
        axes.figure.colorbar(
            picture, ax=axes, format="%g", label=None if is_scalar else "magnitude"
        )
    axes.locator_params("x", integer=True)


def _colour(axes: Any, field: Part, values: np.ndarray) -> Any:
    mesh, points = field.mesh, field.points
    assert points is not None
    if mesh is None or mesh.dimension != 2 or points.shape[1] != 2:
        depth = np.abs(points[:, 2:] - np.median(points[:, 2:], axis=0)).sum(axis=1)
        slab = depth <= np.quantile(depth, 0.2)
        return axes.scatter(*points[slab, :2].T, c=values[slab], s=25)
    cells, nodes = mesh.cells, field.nodes_of_cells
    triangles = cells if cells.shape[1] == 3 else np.vstack([cells[:, :3], cells[:, 1:]])
    axes.margins(0)
    if nodes is not None and nodes.shape[1] == 1:
        colours = np.resize(values[nodes[:, 0]], len(triangles))
        return axes.tripcolor(*mesh.points.T, triangles, facecolors=colours)
    at_vertices = values[scipy.spatial.KDTree(points).query(mesh.points)[1]]
    return axes.tripcolor(*mesh.points.T, triangles, at_vertices, shading="gouraud")
