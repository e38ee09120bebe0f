"""Telling the axes of a sample apart: space, time and channels."""

import itertools
import math
from collections.abc import Mapping, Sequence

_FEW = 8  # So many channels at most are told from a grid by their number alone.

type _Lengths = tuple[int, ...]


def find_letters(
    shape: _Lengths, lines: Mapping[str, int], others: Sequence[_Lengths], points: int | None
) -> str | None:
    """Return a letter for each axis as `Selection.letters` has them, or None if it is not clear.

    The evidence, from the strongest, is a list of so many `points`, the lengths of the file's
    `lines` of coordinates, the shapes of the `others` among its arrays, and the shape itself.
    """
    lengths, *rest = (tuple(n for n in own if n > 1) for own in (shape, *others))
    finder = _Finder(lengths, lines)
    found = finder.by_points(points) or finder.by_lines() or finder.by_others(rest)
    if (found := found or finder.alone()) is None:
        return None
    # An axis of length 1 is that of a lone channel, so the other is a grid's.
    letters = iter("x" if found == "-" and len(shape) > 1 and lengths[0] > _FEW else found)
    return "".join(next(letters) if length > 1 else "-" for length in shape)


def fits_times(length: int, times: int) -> bool:
    """Whether an axis may be that of so many times. PDEBench lists one more than it has steps."""
    return times - length in (0, 1)


class _Finder:
    def __init__(self, lengths: _Lengths, lines: Mapping[str, int]) -> None:
        self._lengths, self._lines = lengths, lines

    def by_points(self, count: int | None) -> str | None:
        for start, stop in itertools.combinations(range(len(self._lengths) + 1), 2):
            if math.prod(self._lengths[start:stop]) == count:
                return self._around(start, "p" * (stop - start))
        return None

    def by_lines(self) -> str | None:
        letters = [letter for letter in self._lines if letter != "t"]
        for order in itertools.permutations(letters) if letters else ():
            if found := self._containing(tuple(self._lines[n] for n in order), "".join(order)):
                return found
        return None

    def by_others(self, others: list[_Lengths]) -> str | None:
        """An array with one axis more than another's grid lies on that grid."""
        for other in others:
            if _is_line_of(self._lengths, other):
                return "x"
            letters = "x" if _is_line_of(other, self._lengths) else None
            letters = letters or _Finder(other, self._lines).alone() or "-" * len(other)
            grid = tuple(n for n, letter in zip(other, letters, strict=True) if letter in "xyz")
            if 0 < len(grid) < len(self._lengths) and (found := self._containing(grid)):
                return found
        return None

    def alone(self) -> str | None:
        """Take the fewest axes for the grid that leave only a known time and a few channels."""
        lengths = self._lengths
        if len(lengths) < 2:
            return "".join("t" if self._is_time(length) else "-" for length in lengths)
        for count in range(1, 4):
            for start in range(len(lengths) - count, -1, -1):
                grid, rest = lengths[start : start + count], self._beside(start, count)
                few = min(_FEW // 2, min(grid) // 2) if count == 1 else min(_FEW, min(grid) // 2)
                few = min(_FEW, grid[0] - 1) if count > 1 and len(set(grid)) == 1 else few
                left = [length for length in rest if length > few]
                is_timed = len(left) == 1 and self._is_time(left[0]) and left[0] not in grid
                # A short axis among three may as well be a time or many channels.
                if (is_timed or not left) and (count < 3 or 2 * min(grid) > max(grid)):
                    return self._around(start, "xyz"[:count])
        return None

    def _containing(self, grid: _Lengths, letters: str = "xyz") -> str | None:
        starts = range(len(self._lengths) - len(grid), -1, -1)
        fitting = [n for n in starts if self._lengths[n : n + len(grid)] == grid]
        return self._around(fitting[0], letters[: len(grid)]) if fitting else None

    def _around(self, start: int, letters: str) -> str | None:
        """Name the axes beside those of space: a time and channels at most."""
        if len(rest := self._beside(start, len(letters))) > 2:
            return None
        time = next((n for n, length in enumerate(rest) if self._is_time(length)), None)
        if time is None and rest and (len(rest) == 2 or rest[0] > _FEW):
            time = rest.index(max(rest))
        names = "".join("t" if n == time else "c" for n in range(len(rest)))
        return names[:start] + letters + names[start:]

    def _beside(self, start: int, count: int) -> _Lengths:
        return self._lengths[:start] + self._lengths[start + count :]

    def _is_time(self, length: int) -> bool:
        return fits_times(length, self._lines.get("t", 0))


def _is_line_of(line: _Lengths, other: _Lengths) -> bool:
    return len(line) == 1 and len(other) == 2 and other.count(line[0]) == 1 and line[0] > _FEW
