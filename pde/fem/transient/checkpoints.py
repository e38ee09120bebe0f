"""Visiting the steps of a run forwards or backwards, with few of its states in memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np

type Window = tuple[np.ndarray, ...]
"""The state after a step, and then as many earlier ones as that step used."""


class Checkpoints:
    """Keeps at most `room` states of a run, and makes the others again with `advance`.

    `advance(n, window)` takes step n from the window of step n - 1. If not all states fit, half of
    the room holds evenly spaced windows. The other half serves to go backwards between two of
    them, by Griewank's binomial schedule.
    """

    def __init__(
        self, advance: Callable[[int, Window], Window], steps: int, width: int, room: int
    ) -> None:
        self._advance, self._steps = advance, steps
        self._spare = max(1, room // (2 * width))
        self._stride = 1 if steps < room else math.ceil((steps + 1) / self._spare)
        self._kept: dict[int, Window] = {}

    def record(self, start: Window) -> Iterator[tuple[int, Window]]:
        """Make the run from the window of its start, and yield each step."""
        self._kept = {0: (window := start)}
        for n in range(1, self._steps + 1):
            window = self._advance(n, window)
            if n % self._stride == 0:
                self._kept[n] = window
            yield n, window

    def forwards(self, last: int) -> Iterator[tuple[int, Window]]:
        """Yield the steps 0 to `last`."""
        window = self._kept[0]
        for n in range(last + 1):
            window = self._kept.get(n) or self._advance(n, window)
            yield n, window

    def backwards(self, last: int) -> Iterator[tuple[int, Window]]:
        """Yield the steps `last` down to 1."""
        stack: list[tuple[int, Window]] = []
        for wanted in range(last, 0, -1):
            if not stack:
                first = wanted - wanted % self._stride
                stack.append((first, self._kept[first]))
            while (n := stack[-1][0]) < wanted:
                window = stack[-1][1]
                stop = n + _leap(wanted - n, self._spare - len(stack))
                for later in range(n + 1, stop + 1):
                    window = self._advance(later, window)
                stack.append((stop, window))
            yield stack.pop()


def _leap(distance: int, free: int) -> int:
    """Return how far to go before the next checkpoint, if `free` more may follow it."""
    if free <= 0:
        return distance
    repeats = 1
    while math.comb(free + 1 + repeats, repeats) <= distance:
        repeats += 1
    return max(1, distance + 1 - math.comb(free + repeats, repeats))
