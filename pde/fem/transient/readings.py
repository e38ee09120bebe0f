"""Observing a run at given times, which may lie between its steps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data import InputError, Part
from dinokit.data.support.limits import require_memory
from dinokit.pde.fem.discretized import Discretized
from dinokit.pde.fem.transient.checkpoints import Window
from dinokit.pde.fem.transient.run import Run, combination
from dinokit.pde.fem.transient.schemes import SAME_TIME, finite_times


@dataclass(frozen=True, eq=False)
class Reading:
    """One observation at one time. It sees a step's new and old state, in these `shares`."""

    observation: Discretized
    rows: slice
    shares: tuple[float, float]


class Readings:
    """All outputs of a run: observation by observation, and within each time by time."""

    def __init__(
        self, observed: Mapping[str | None, Discretized], at: Any, times: np.ndarray
    ) -> None:
        if isinstance(at, Mapping) and set(at) != set(observed):
            names = ", ".join(name or "one without a name" for name in observed)
            raise InputError(f"`observe_at` must give times for each observation: {names}.")
        self.of_step: dict[int, list[Reading]] = defaultdict(list)
        self.parts: list[Part] = []
        self.size, steps = 0, []
        for name, observation in observed.items():
            wanted = at[name] if isinstance(at, Mapping) else at
            wanted = times[-1:] if wanted is None else finite_times(wanted, "`observe_at`")
            frame = observation.size
            size = frame * len(wanted)
            require_memory(80 * size, f"{size:,} outputs", "Observe less, or at fewer times.")
            starts = self.size + frame * np.arange(len(wanted))
            ends, shares = _places(wanted, times)
            for start, n, share in zip(starts.tolist(), ends.tolist(), shares, strict=True):
                rows = slice(start, start + frame)
                self.of_step[n].append(Reading(observation, rows, (share, 1 - share)))
            self.parts += [_in_time(part, wanted, starts) for part in observation.parts]
            self.size += size
            steps.append(np.repeat(ends, frame))
        self.are_linear = all(type(one) is Discretized for one in observed.values())
        self.step_of_row = np.concatenate(steps)

    def read(self, n: int, window: Window, m: np.ndarray, q: np.ndarray) -> None:
        """Fill in the outputs that fall into step n."""
        for reading in self.of_step.get(n, ()):
            q[reading.rows] = reading.observation.value(combination(reading.shares, window), m)

    def derivatives(
        self, n: int, window: Window, run: Run
    ) -> Iterator[tuple[Reading, sparse.csr_array, sparse.csr_array | None]]:
        """Yield each reading of step n, with its derivatives by the unknowns and by m."""
        for reading in self.of_step.get(n, ()):
            u = combination(reading.shares, window)
            by_state, direct = reading.observation.derivatives(u, run.m)
            if (moved := combination(reading.shares, map(run.by_m, (n, n - 1)))) is not None:
                direct = combination((1, 1), (direct, by_state @ moved))
            yield reading, by_state @ run.setup.equations.prolongation, direct


def _places(wanted: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the step that each time falls into, and the share of that step that lies before it."""
    if (np.diff(wanted) <= 0).any():
        raise InputError("The times of `observe_at` must rise, with none given twice.")
    lengths = np.diff(times)
    slack = SAME_TIME * lengths + 4 * np.spacing(np.abs(times).max())
    if (outside := (wanted < times[0] - slack[0]) | (wanted > times[-1] + slack[-1])).any():
        raise InputError(
            f"The time {wanted[outside][0]:.10g} of `observe_at` lies outside the run, which goes "
            f"from {times[0]:.10g} to {times[-1]:.10g}. Change it, or make the run longer."
        )
    steps = np.searchsorted(times[1:] + slack, wanted)
    shares = ((wanted - times[steps]) / lengths[steps]).clip(0, 1)
    return steps + 1, np.where(wanted >= times[steps + 1] - slack[steps], 1.0, shares)


def _in_time(part: Part, times: np.ndarray, starts: np.ndarray) -> Part:
    entries = part.entries.reshape(part.experiments, 1, -1) + starts[:, None]
    return replace(part, size=entries.size, times=times, entries=entries.ravel())
