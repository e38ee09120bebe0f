"""The parts of a space that imported arrays make, with the coordinates that their file has."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from dinokit.data.readers.arrays import Arrays
from dinokit.data.readers.axes import find_letters, fits_times
from dinokit.data.readers.headings import Heading
from dinokit.data.readers.selections import Selection
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError
from dinokit.data.support.limits import LARGEST, require_at_most

_LARGEST_COORDINATES = 2**25
_FILLER = re.compile(r".*/|[-_ ]?(coord(inate)?s?|grid|axis)[-_ ]?", re.IGNORECASE)


class Grids:
    """The coordinates that a file has for the axes of its arrays, such as `x` or `t-coordinate`."""

    def __init__(self, arrays: Arrays, used: Sequence[Selection]) -> None:
        self._path, self._used, found = arrays.path, used, {}
        for name, shape in arrays.shapes.items():
            role = Heading(_FILLER.sub("", name)).role
            is_free = (
                all(name != own.name for own in used)
                and 0 < math.prod(shape) < _LARGEST_COORDINATES
            )
            if is_free and role in ("x", "y", "z", "time") and role[0] not in found:
                values = np.atleast_1d(arrays.pick(name)[:].squeeze())
                # A matrix may repeat them, for each sample or as `meshgrid` does.
                axes = [n for n in range(values.ndim) if np.diff(values, axis=n).any()]
                if len(axes) == 1:
                    line = np.moveaxis(values, axes[0], -1)[(0,) * (values.ndim - 1)]
                    found[role[0]] = (axes[0] - values.ndim, role), line
        self._lines = {
            letter: found[letter][1] for letter in sorted(found, key=lambda n: found[n][0])
        }

    def named(self, selection: Selection, points: int | None, key: str) -> Selection:
        """Return the selection with its letters, which the setting `key` could have given."""
        lines = {letter: len(line) for letter, line in self._lines.items()}
        others = [own.lengths for own in self._used if own is not selection]
        letters = selection.letters or find_letters(selection.lengths, lines, others, points)
        if points is not None and letters:
            letters = re.sub("[xyz]", "p", letters)
        if letters is None:
            example = {3: "ntxy", 4: "ntxyc"}.get(len(selection.lengths), "ntxyzc")
            raise InputError(
                f"It is not clear what the axes of {selection.name} in {self._path} are, whose "
                f"shape is {selection.whole.shape}. Give a letter for each, as in --set "
                f"{key}={example}: n for samples, c for channels, t for time, and x, y and z."
            )
        return replace(selection, letters=letters)

    def space(self, chosen: Sequence[Selection], points: np.ndarray | None) -> Space:
        """Return a part for each channel of each array. Flat vectors keep the file's order."""
        parts: list[Part] = []
        for selection in chosen:
            start = sum(part.size for part in parts)
            entries = start + np.arange(math.prod(shape := selection.shape[1:])).reshape(shape)
            letters = selection.letters or "-" * len(shape)
            order = sorted(range(len(shape)), key=lambda n: "ctxyzp-".index(letters[n]))
            channels = shape[letters.index("c")] if "c" in letters else 1
            require_at_most(channels, 1024, f"channels of {selection.name}")
            name = re.sub(r"\W+", "_", selection.name.split("/")[-1])[:56] or "values"
            name += f"_{len(parts)}" * any(part.name in (name, f"{name}_0") for part in parts)
            part = self._part(selection, points)
            for number, own in enumerate(entries.transpose(order).reshape(channels, -1)):
                parts.append(replace(part, name=name + f"_{number}" * (channels > 1), entries=own))
        return Space(parts)

    def _part(self, selection: Selection, points: np.ndarray | None) -> Part:
        letters, lines = selection.letters, {}
        for letter, length, cut in zip(
            letters, selection.lengths, selection.cuts[1:], strict=False
        ):
            if letter in "txyz" and len(line := self._coordinates(letter, length)[cut]) > 1:
                lines[letter] = line
        times = lines.pop("t", None)
        size = math.prod(n for n, a in zip(selection.shape[1:], letters, strict=True) if a != "c")
        if points is not None and len(points) == selection.points:
            along = [n for n, letter in enumerate(letters) if letter == "p"]
            points = points.reshape(*(selection.lengths[n] for n in along), -1)
            points = points[tuple(selection.cuts[n + 1] for n in along)]
            return Part("p", size, points.reshape(-1, points.shape[-1]), times=times)
        if not lines:
            return Part("p", size, times=times)
        axes = [lines[letter] for letter in sorted(lines)]
        require_at_most(math.prod(map(len, axes)), LARGEST.cells, "points of a grid")
        return Part.grid("p", axes, times=times, mass=_weights(axes))

    def _coordinates(self, letter: str, length: int) -> np.ndarray:
        line = self._lines.get(letter, np.empty(0))
        if len(line) != length and not (letter == "t" and fits_times(length, len(line))):
            if letter == "t":
                return np.arange(float(length))
            return (
                np.linspace(line[0], line[-1], length) if len(line) else np.linspace(0, 1, length)
            )
        if not ((np.diff(line) > 0).all() or (np.diff(line) < 0).all()) or np.isinf(line).any():
            raise InputError(
                f"The coordinates of {letter} in {self._path} must rise or fall throughout."
            )
        return line[:length]


def _weights(axes: list[np.ndarray]) -> scipy.sparse.csr_array | None:
    """Return the volume around each point of a stretched grid. An even grid needs no weights."""
    steps = [np.abs(np.gradient(axis)) for axis in axes]
    if all(np.ptp(own) < 0.01 * own.mean() for own in steps):
        return None
    return scipy.sparse.diags_array(functools.reduce(np.kron, steps), format="csr")
