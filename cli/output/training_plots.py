"""The pictures that `train` and `run` leave."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from dinokit.cli.output.part_plots import sample_figure, shown_parts
from dinokit.data import Dataset
from dinokit.data.support.figures import finish, panels, write_figure
from dinokit.operators import Operator, TrainingResult

_POINTS_SHOWN = 5000


def plot_training(folder: Path, data: Dataset, results: Mapping[str, TrainingResult]) -> None:
    """Draw a sample, the first result's spectra, and every result's curves and predictions."""
    first = next(iter(results.values()))
    write_figure(sample_figure(data), folder / "sample.png")
    if not first.operator.input_basis.is_sparse:
        write_figure(spectrum_figure(first.operator), folder / "spectrum.png")
    write_figure(learning_figure(results), folder / "learning.png")
    if first.test is not None:
        test = data.subset(np.isin(data.indices, first.test.indices))
        write_figure(prediction_figure(test, results), folder / "predictions.png")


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
    some, space = test.subset(slice(100)), next(iter(results.values())).operator.description.outputs
    with torch.no_grad():
        found = {k: v.operator(some.parameters[:]).cpu().numpy() for k, v in results.items()}
    parts, outputs = shown_parts(space), some.outputs[:]
    figure, every = panels(2, len(parts))
    for part, left, right in zip(parts, every[::2], every[1::2], strict=True):
        shown = np.random.default_rng(0).permutation(len(some) * part.size)[:_POINTS_SHOWN]
        true = outputs[:, part.entries].ravel()[shown]
        for number, (label, rows) in enumerate(found.items()):
            predicted = rows[:, part.entries].ravel()[shown]
            style = {"markersize": 2, "label": label, "zorder": 10 - number}
            left.plot(true, predicted, ".", **style)
            right.plot(true, predicted - true, ".", **style)
        left.set(title=f"Held-out outputs {part.name}", xlabel="true", ylabel="predicted")
        right.set(title="Their errors", xlabel="true", ylabel="predicted - true")
        finish(left)
        finish(right)
    return figure
