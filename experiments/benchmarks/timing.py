"""Timing that treats dinokit and its peers alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Row = dict[str, str | int | float]
"""One line of a benchmark's table: column title to value."""


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int,
    warmup: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return each contender's median time per call.

    The contenders take turns, so that a drift in the machine's speed touches all of them.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, call in contenders.items():
            start = clock()
            call()
            times[name].append(clock() - start)
    return {name: statistics.median(seconds[warmup:]) for name, seconds in times.items()}
