"""The pictures that `infer` and `propagate` leave."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from dinokit.cli.output.part_plots import draw_part, parts_figure, shown_parts
from dinokit.data import Part, Space
from dinokit.data.support.figures import panels
from dinokit.operators import OutputStatistics, Posterior

_CHAINS_SHOWN = _MODES_SHOWN = 4


def estimate_figure(posterior: Posterior) -> Figure:
    """The MAP point and, where the method gives them, the mean and the standard deviation."""
    fields = {"MAP point": posterior.map}
    if posterior.diagnostics is not None and posterior.mean is not None:
        fields["Posterior mean"] = posterior.mean
    if posterior.variance is not None:
        fields["Posterior standard deviation"] = np.sqrt(posterior.variance)
    return parts_figure(fields, posterior.description.parameters, posterior.observed)


def modes_figure(posterior: Posterior) -> Figure | None:
    """The heaviest modes, if there are several."""
    if len(weights := posterior.mode_weights) == 1:
        return None
    heaviest = np.sort(np.argsort(-weights)[:_MODES_SHOWN])
    fields = {f"Mode {n + 1}, weight {weights[n]:.2g}": posterior.modes[n] for n in heaviest}
    return parts_figure(fields, posterior.description.parameters, posterior.observed)


def samples_figure(posterior: Posterior) -> Figure | None:
    """Three draws from the posterior."""
    if posterior.samples is None or len(posterior.samples) == 0:
        return None
    some = posterior.samples[:: max(1, len(posterior.samples) // 3)][:3]
    fields = {f"Posterior sample {number}": sample for number, sample in enumerate(some, 1)}
    return parts_figure(fields, posterior.description.parameters, posterior.observed)


def fit_figure(posterior: Posterior) -> Figure:
    """Each part's observations beside the fit at the MAP point, and how much they all inform."""
    space = posterior.observed or Space([Part("q", len(posterior.observations))])
    data, fitted = posterior.observations, posterior.fitted
    parts = [part for part in shown_parts(space) if not np.isnan(data[part.entries]).all()]
    count = len(parts) + 1 + (posterior.laplace is not None)
    figure, every = panels(min(count, 3), -(-count // 3))
    for axes, part in zip(every, parts, strict=False):
        axes.plot(data[part.entries], "o", markersize=4, fillstyle="none", label="observed")
        axes.plot(fitted[part.entries], ".", markersize=3, label="at the MAP point")
        title = "Outputs" if len(space.parts) == 1 else f"Outputs: {part.name}"
        axes.set(title=title, xlabel="observation", ymargin=0.15)
        axes.legend(ncols=2, loc="upper center", fontsize="small")
    (axes := every[len(parts)]).axhspan(-2, 2, color="0.9")
    axes.plot((data - fitted) / posterior.total_noise, ".")
    axes.set(title="Residuals", xlabel="observation", ylabel="(observed - fitted) / total noise")
    if posterior.laplace is not None:
        values, axes = posterior.laplace.eigenvalues, every[count - 1]
        axes.semilogy(np.arange(1, len(values) + 1), values, ".")
        axes.axhline(1, color="0.5", label="data and prior weigh the same")
        axes.set(title="Hessian of the misfit", xlabel="direction", ylabel="eigenvalue")
        axes.legend()
    for axes in every[count:]:
        axes.remove()
    return figure


def chains_figure(posterior: Posterior) -> Figure | None:
    """The first chains' traces of the misfit and of the quantity that mixed worst."""
    if (found := posterior.diagnostics) is None:
        return None
    sizes = {name: np.nan_to_num(size) for name, size in found.effective_samples.items()}
    worst = min(sorted(sizes.keys() - {"misfit"}), key=sizes.__getitem__, default="misfit")
    figure, row = panels(2)
    for axes, name in zip(row, ("misfit", worst), strict=True):
        axes.plot(found.traces[name][:_CHAINS_SHOWN].T, linewidth=0.6)
        title = f"{sizes[name]:.0f} effective samples, R-hat {found.r_hat[name]:.2f}"
        axes.set(title=title, xlabel="kept draw", ylabel=name.replace("_", " "))
    return figure


POSTERIOR_FIGURES: dict[str, Callable[[Posterior], Figure | None]] = {
    "posterior": estimate_figure,
    "modes": modes_figure,
    "fit": fit_figure,
    "samples": samples_figure,
    "chains": chains_figure,
}


def statistics_figure(found: OutputStatistics) -> Figure:
    """A row for each part: a field's mean and deviation, or each reading's mean and quantiles."""
    space = found.description.sized(1, len(found.mean)).outputs
    figure, every = panels(2, len(parts := shown_parts(space)))
    for part, left, right in zip(parts, every[::2], every[1::2], strict=True):
        name, mean = f": {part.name}" * (len(space.parts) > 1), found.mean[part.entries]
        deviation, quantiles = (
            np.sqrt(found.variance[part.entries]),
            found.quantiles[:, part.entries],
        )
        if part.is_field:
            draw_part(left, part, mean, f"Mean{name}")
            draw_part(right, part, deviation, f"Standard deviation{name}")
            continue
        left.plot(mean, "k.", label="mean", zorder=3)
        if len(found.levels) > 1:
            ends = quantiles.min(axis=0), quantiles.max(axis=0)
            left.vlines(np.arange(part.size), *ends, color="0.8", linewidth=1)
        for level, row in zip(found.levels, quantiles, strict=True):
            left.plot(row, "_", label=f"{100 * level:g}%")
        left.set(title=f"Outputs under the prior{name}", xlabel="reading", ymargin=0.2)
        left.legend(ncols=4, loc="upper center", fontsize="small", columnspacing=0.8)
        right.plot(deviation, ".")
        right.set(title=f"Standard deviation{name}", xlabel="reading", ylim=(0, None))
    return figure
