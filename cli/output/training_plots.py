"""The pictures that `train` and `run` leave."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from matplotlib.figure import Figure

from dinokit.data import Dataset, Description
from dinokit.data.support.figures import finish, panels, write_figure
from dinokit.operators import Operator, TrainingResult

_POINTS_SHOWN = 5000


def plot_training(folder: Path, data: Dataset, results: Mapping[str, TrainingResult]) -> None:
    """Draw a sample, the first result's spectra, and every result's curves and predictions."""
    first = next(iter(results.values()))
    write_figure(sample_figure(data), folder / "sample.png")
    write_figure(spectrum_figure(first.operator), folder / "spectrum.png")
    write_figure(learning_figure(results), folder / "learning.png")
    if first.test is not None:
        test = data.subset(np.isin(data.indices, first.test.indices))
        write_figure(prediction_figure(test, results), folder / "predictions.png")


def draw_field(axes: Any, values: np.ndarray, nodes: np.ndarray | None, mesh: Description) -> None:
    """Draw nodal values, or a vector's length at each node. In 3D, draw a slab across z."""
    if nodes is None or nodes.shape[1] == 1:
        place = np.arange(len(values)) if nodes is None else nodes[:, 0]
        axes.plot(place, values, ".", markersize=3)
        axes.set_xlabel("entry" if nodes is None else "x")
        return
    points, node = np.unique(nodes, axis=0, return_inverse=True)
    is_scalar = len(points) == len(nodes)
    values = np.bincount(node, values) if is_scalar else np.sqrt(np.bincount(node, values**2))
    if mesh.mesh_points is not None and mesh.mesh_cells is not None and points.shape[1] == 2:
        cells = mesh.mesh_cells
        triangles = cells if cells.shape[1] == 3 else np.vstack([cells[:, :3], cells[:, 1:]])
        at_vertices = values[scipy.spatial.KDTree(points).query(mesh.mesh_points)[1]]
        picture = axes.tripcolor(*mesh.mesh_points.T, triangles, at_vertices, shading="gouraud")
    else:
        depth = np.abs(points[:, 2:] - np.median(points[:, 2:], axis=0)).sum(axis=1)
        slab = depth <= np.quantile(depth, 0.2)
        picture = axes.scatter(*points[slab, :2].T, c=values[slab], s=25)
    axes.set(aspect="equal", xlabel="x", ylabel="y", xmargin=0, ymargin=0)
    axes.figure.colorbar(picture, ax=axes, label=None if is_scalar else "magnitude")


def sample_figure(data: Dataset) -> Figure:
    """One parameter, and its state with the sensors, or its outputs if no state was kept."""
    figure, (left, right) = panels(2)
    about, example = data.description, data.header.example
    parameter = data.parameters[0] if example is None else example.parameter
    draw_field(left, parameter, about.parameter_coordinates, about)
    left.set_title("A parameter m")
    if example is None or about.state_coordinates is None:
        draw_field(right, data.outputs[0], None, about)
        right.set_title("The outputs q of the first sample")
        return figure
    draw_field(right, example.state, about.state_coordinates, about)
    sensors = about.output_coordinates if about.output_mass is None else None
    if sensors is not None and sensors.shape[1] > 1:
        right.scatter(*sensors[:, :2].T, s=12, c="white", edgecolors="black", linewidths=0.6)
        right.set_title("Its state u, and the sensors")
    else:
        right.set_title("Its state u")
    return figure


def spectrum_figure(operator: Operator) -> Figure:
    """The eigenvalues of the directions that the two bases keep."""
    figure, (axes,) = panels(1)
    for label, basis in (("input", operator.input_basis), ("output", operator.output_basis)):
        values = basis.eigenvalues[basis.eigenvalues > 0]
        if len(values):
            axes.semilogy(np.arange(1, len(values) + 1), values / values[0], label=f"{label} basis")
    axes.set(title="Spectra", xlabel="direction", ylabel="eigenvalue / largest")
    finish(axes)
    return figure


def learning_figure(results: Mapping[str, TrainingResult]) -> Figure:
    """Each column of the history that has values, against the epoch."""
    titles = {
        "loss": "Training loss",
        "validation_output_error": "Output error on validation samples",
        "validation_jacobian_error": "Jacobian error on validation samples",
    }
    histories = {label: result.history for label, result in results.items()}
    keys = [key for key in titles if any(rows[-1][key] is not None for rows in histories.values())]
    figure, row = panels(len(keys))
    for axes, key in zip(row, keys, strict=True):
        for label, rows in histories.items():
            points = np.array([(line["epoch"], line[key]) for line in rows if line[key]])
            axes.semilogy(*points.reshape(-1, 2).T, ".-", markersize=4, label=label)
        axes.set(title=titles[key], xlabel="epoch")
        finish(axes)
    return figure


def prediction_figure(test: Dataset, results: Mapping[str, TrainingResult]) -> Figure:
    """Predicted against true outputs of held-out samples, and their differences."""
    figure, (left, right) = panels(2)
    some = test.subset(slice(100))
    true = some.outputs[:].ravel()
    shown = np.random.default_rng(0).permutation(len(true))[:_POINTS_SHOWN]
    for number, (label, result) in enumerate(results.items()):
        with torch.no_grad():
            predicted = result.operator(some.parameters[:]).cpu().numpy().ravel()[shown]
        style = {"markersize": 2, "label": label, "zorder": 10 - number}
        left.plot(true[shown], predicted, ".", **style)
        right.plot(true[shown], predicted - true[shown], ".", **style)
    left.set(title="Held-out outputs", xlabel="true", ylabel="predicted")
    right.set(title="Their errors", xlabel="true", ylabel="predicted - true")
    finish(left)
    finish(right)
    return figure
