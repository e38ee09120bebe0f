"""The pictures that `infer` and `propagate` leave."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from dinokit.cli.output.part_plots import parts_figure
from dinokit.data.support.figures import panels
from dinokit.operators import OutputStatistics, Posterior

_CHAINS_SHOWN = 4


def estimate_figure(posterior: Posterior) -> Figure:
    """The MAP point and, where the method gives them, the mean and the standard deviation."""
    fields = {"MAP point": posterior.map}
    if posterior.diagnostics is not None and posterior.mean is not None:
        fields["Posterior mean"] = posterior.mean
    if posterior.variance is not None:
        fields["Posterior standard deviation"] = np.sqrt(posterior.variance)
    return parts_figure(fields, posterior.description.parameters, posterior.description.outputs)


def samples_figure(posterior: Posterior) -> Figure | None:
    """Three draws from the posterior."""
    if posterior.samples is None or len(posterior.samples) == 0:
        return None
    some = posterior.samples[:: max(1, len(posterior.samples) // 3)][:3]
    fields = {f"Posterior sample {number}": sample for number, sample in enumerate(some, 1)}
    return parts_figure(fields, posterior.description.parameters, posterior.description.outputs)


def fit_figure(posterior: Posterior) -> Figure:
    """The observations beside the outputs at the MAP point, and how much they inform."""
    figure, row = panels(2 if posterior.laplace is None else 3)
    data, fitted = posterior.observations, posterior.outputs_at_map
    row[0].plot(data, "o", markersize=4, fillstyle="none", label="observed")
    row[0].plot(fitted, ".", markersize=3, label="at the MAP point")
    row[0].set(title="Outputs", xlabel="sensor", ymargin=0.15)
    row[0].legend(ncols=2, loc="upper center", fontsize="small")
    row[1].axhspan(-2, 2, color="0.9")
    row[1].plot((data - fitted) / posterior.noise, ".")
    row[1].set(title="Residuals", xlabel="sensor", ylabel="(observed - fitted) / noise")
    if posterior.laplace is not None:
        values = posterior.laplace.eigenvalues
        row[2].semilogy(np.arange(1, len(values) + 1), values, ".")
        row[2].axhline(1, color="0.5", label="data and prior weigh the same")
        row[2].set(title="Hessian of the misfit", xlabel="direction", ylabel="eigenvalue")
        row[2].legend()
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
    "fit": fit_figure,
    "samples": samples_figure,
    "chains": chains_figure,
}


def statistics_figure(found: OutputStatistics) -> Figure:
    """The mean and the standard deviation of a field, or each sensor's mean and quantiles."""
    about = found.description
    if about.output_mass is not None:
        fields = {"Mean": found.mean, "Standard deviation": np.sqrt(found.variance)}
        return parts_figure(fields, about.outputs)
    figure, (left, right) = panels(2)
    left.plot(found.mean, "k.", label="mean", zorder=3)
    if len(found.levels) > 1:
        ends = found.quantiles.min(axis=0), found.quantiles.max(axis=0)
        left.vlines(np.arange(len(found.mean)), *ends, color="0.8", linewidth=1)
    for level, row in zip(found.levels, found.quantiles, strict=True):
        left.plot(row, "_", label=f"{100 * level:g}%")
    left.set(title="Outputs under the prior", xlabel="sensor", ymargin=0.2)
    left.legend(ncols=4, loc="upper center", fontsize="small", columnspacing=0.8)
    right.plot(np.sqrt(found.variance), ".")
    right.set(title="Standard deviation", xlabel="sensor", ylim=(0, None))
    return figure
