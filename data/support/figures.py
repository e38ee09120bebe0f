"""Laying out and writing the figures that commands leave."""

import io
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dinokit.data.support.files import write_atomically


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Any]]:
    """Return a figure and its axes, row by row. Fixed margins are quicker than a layout engine."""
    figure = Figure(figsize=(4.8 * columns, 3.9 * rows))
    margins = {"left": 0.17 / columns, "right": 1 - 0.08 / columns, "wspace": 0.3}
    margins |= {"bottom": 0.14 / rows, "top": 1 - 0.09 / rows, "hspace": 0.33}
    return figure, list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins).flat)


def finish(axes: Any, **properties: Any) -> None:
    """Set titles and scales, and add a grid and, if anything has a label, a legend."""
    axes.set(**properties)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", markerscale=1.5).set_zorder(20)


def write_figure(figure: Figure, path: Path) -> None:
    """Write a figure as a PNG file."""
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    write_atomically(path, image.getbuffer())
