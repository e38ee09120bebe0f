"""How well chains have mixed."""

from dataclasses import dataclass
from typing import Any

import numpy as np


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


def diagnose(traces: dict[str, np.ndarray], acceptance: float, seconds: float) -> Diagnostics:
    """Measure the traces, each (chains, draws)."""
    from arviz_stats.base import array_stats

    sizes, ratios = {}, {}
    for name, trace in traces.items():
        # ArviZ compares two chains or more, and takes a constant for perfectly mixed.
        several = trace if len(trace) > 1 else trace[0, trace.size % 2 :].reshape(2, -1)
        with np.errstate(all="ignore"):
            moved = np.ptp(trace, axis=1).any()
            sizes[name] = float(array_stats.ess(trace, method="bulk")) if moved else np.nan
            ratios[name] = float(array_stats.rhat(several)) if moved else np.nan
    return Diagnostics(traces, sizes, ratios, acceptance, seconds)
