"""Running chains, and keeping their moments, some fields and the traces that diagnose them."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dinokit.data.support.progress import Progress
from dinokit.operators.inference.mcmc.chains import Chains

_TRACED = 8
_LONGEST_TRACE = 2000


@dataclass(frozen=True)
class Diagnostics:
    """How well the chains mixed, by ArviZ's rank-normalised statistics of each traced quantity."""

    traces: dict[str, np.ndarray]
    """(chains, kept draws) of the misfit, of the best-informed directions and of some entries."""
    effective_samples: dict[str, float]
    r_hat: dict[str, float]
    acceptance: float
    seconds: float
    """The time of the draws, without the warm-up."""

    def summary(self) -> dict[str, Any]:
        """Return the worst figures. A quantity that never moved has none, and counts as unmixed."""
        sizes = np.nan_to_num(list(self.effective_samples.values()))
        r_hat = float(np.max(list(self.r_hat.values())))
        return {
            "acceptance": self.acceptance,
            "smallest_effective_samples": float(sizes.min()),
            "median_effective_samples": float(np.median(sizes)),
            "largest_r_hat": r_hat if np.isfinite(r_hat) else None,
        }


class Draws(NamedTuple):
    """What is kept of the chains. Moments are taken over every draw."""

    mean: np.ndarray
    variance: np.ndarray
    samples: np.ndarray
    diagnostics: Diagnostics


def warm_up(chains: Chains, steps: int, progress: Progress, stage: str = "Warming up") -> None:
    """Tune the chains. Nothing is tuned afterwards, so the draws are those of a fixed kernel."""
    for number in range(steps):
        chains.tune(number, steps)
        progress(stage, number + 1, steps)


def draw(
    chains: Chains,
    directions: np.ndarray,
    *,
    draws: int,
    samples: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Draws:
    """Move the chains `draws` times, and keep `samples` fields from all over them."""
    space, start = chains.space, time.perf_counter()
    count, probes = len(chains.position()[0]), _probes(chains, directions)
    matrix, shifts = (np.array(part) for part in zip(*probes.values(), strict=True))
    samples = min(samples, draws * count)
    kept_at = draws - 1 - np.arange(samples) * draws // max(samples, 1)
    total, second_moment, acceptance, kept, rows = np.zeros(space.size), np.zeros(()), 0.0, [], []
    for number in range(draws):
        acceptance += float(chains.step().mean()) / draws
        x, misfit = chains.position()
        total, second_moment = total + x.sum(axis=0), second_moment + space.second_moment(x)
        kept.append(x[np.flatnonzero(kept_at == number) % count])
        if number % -(-draws // _LONGEST_TRACE) == 0:
            rows.append(np.column_stack([misfit, x @ matrix.T + shifts]))
        progress("Sampling", number + 1, draws)
    seconds, mean = time.perf_counter() - start, total / (draws * count)
    traces = dict(zip(["misfit", *probes], np.transpose(rows, (2, 1, 0)), strict=True))
    fields = (
        space.complete(np.vstack(kept), rng) if samples else np.empty((0, len(space.prior.mean)))
    )
    return Draws(
        space.parameters(mean),
        space.variance(mean, second_moment / (draws * count)),
        fields,
        Diagnostics(traces, *_statistics(traces), acceptance, seconds),
    )


def _probes(chains: Chains, directions: np.ndarray) -> dict[str, tuple[np.ndarray, float]]:
    """Return the traced quantities as affine functions of x."""
    probes = {f"direction_{i}": (row, 0.0) for i, row in enumerate(directions[:_TRACED])}
    mean = chains.space.prior.mean
    for entry in np.unique(((np.arange(_TRACED) + 0.5) / _TRACED * len(mean)).astype(int)):
        row = chains.space.pull_back((np.arange(len(mean)) == entry).astype(np.float64))
        if row.any():
            probes[f"entry_{entry}"] = row, mean[entry]
    return probes


def _statistics(traces: dict[str, np.ndarray]) -> tuple[dict[str, float], dict[str, float]]:
    from arviz_stats.base import array_stats

    sizes, ratios = {}, {}
    for name, trace in traces.items():
        # ArviZ compares two chains or more, and takes a constant for perfectly mixed.
        several = trace if len(trace) > 1 else trace[0, trace.size % 2 :].reshape(2, -1)
        with np.errstate(all="ignore"):
            moved = np.ptp(trace, axis=1).any()
            sizes[name] = float(array_stats.ess(trace, method="bulk")) if moved else np.nan
            ratios[name] = float(array_stats.rhat(several)) if moved else np.nan
    return sizes, ratios
