"""The arrays, or pieces of arrays, that an import's settings choose."""

import itertools
import math
import re
from dataclasses import dataclass

import numpy as np

from dinokit.data.readers.arrays import Arrays
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError

_SELECTION = re.compile(r"\s*([^,\[]*?)\s*(?:\[([^\]]*)\])?\s*(?:,|$)")


@dataclass(frozen=True)
class Selection:
    """An array or a piece of it, as in `tensor[:, 0, ::4]`, with its samples along one axis."""

    name: str
    whole: LazyArray
    cuts: tuple[slice, ...]
    """One for each axis of `whole`."""
    letters: str = ""
    """What each axis after the samples' is: c, t, x, y, z, p for listed points, or "-"."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """The shape of a sample before it is cut."""
        return self.whole.shape[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape after the cuts, with the samples first."""
        return tuple(len(range(n)[c]) for n, c in zip(self.whole.shape, self.cuts, strict=True))

    @property
    def points(self) -> int:
        """How many listed points the array has before it is cut, or 0."""
        own = [n for n, letter in zip(self.lengths, self.letters, strict=False) if letter == "p"]
        return math.prod(own) if own else 0

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return some samples as flat rows."""
        samples = np.arange(len(self.whole))[self.cuts[0]][rows]
        # One by one, since a sample may be far larger than its piece.
        if self.shape[1:] != self.lengths:
            return np.array([self.whole[int(n)][self.cuts[1:]].ravel() for n in samples])
        return self.whole[samples].reshape(len(rows), -1)


def selections(arrays: Arrays, text: str, letters: str | None, key: str) -> list[Selection]:
    """Open the arrays that the setting `key` lists, whose axes `letters` may spell."""
    found = []
    pairs = [(text, "")] if text in arrays.shapes else _SELECTION.findall(text)[:-1] or [("", "")]
    spelt = (letters or "").lower().replace(" ", "").split(",")
    if len(spelt) not in (1, len(pairs)):
        raise InputError(f"Give the axes once, or for each of the {len(pairs)} arrays of {key}.")
    for (name, index), own in zip(pairs, itertools.cycle(spelt)):
        name = arrays.name_of(name, remedy=f"Name the right one with --set {key}=NAME.")
        shape = arrays.shapes.get(name) or arrays.pick(name).shape
        if own:
            own = _checked(own if "n" in own else "n" + own, name, shape)
        cuts, first = _cuts(index, name, shape), max(0, own.find("n"))
        cuts.insert(0, cuts.pop(first))
        found.append(Selection(name, arrays.pick(name, axis=first), (*cuts,), own.replace("n", "")))
        if 0 in found[-1].shape or math.prod(found[-1].lengths) > 2**31:
            raise InputError(
                f"{name} in {arrays.path} has the shape {found[-1].shape}. It must not be empty, "
                "and the limit for a sample is 2^31 numbers."
            )
    return found


def _checked(letters: str, name: str, shape: tuple[int, ...]) -> str:
    """Return a letter for each axis. Those of length 1 may be left out."""
    if len(letters) < len(shape) and len(letters) == 1 + sum(n > 1 for n in shape[1:]):
        rest = iter(letters[1:])
        letters = letters[0] + "".join(next(rest) if n > 1 else "-" for n in shape[1:])
    own = letters.replace("-", "")
    if len(letters) != len(shape) or len(set(own)) < len(own) or not set(own) <= set("nctxyz"):
        raise InputError(
            f"The axes {letters!r} do not fit {name}, whose shape is {shape}. Give a letter for "
            "each: n for samples, c for channels, t for time, and x, y and z."
        )
    return letters


def _cuts(index: str, name: str, shape: tuple[int, ...]) -> list[slice]:
    pieces = [piece.strip() for piece in index.split(",") if piece.strip()]
    at = pieces.index("...") if "..." in pieces else len(pieces)
    pieces[at : at + 1] = [":"] * (len(shape) - len(pieces) + ("..." in pieces))
    try:
        cuts = []
        for piece, length in zip(pieces, shape, strict=True):
            if ":" in piece:
                cuts.append(slice(*(int(n) if n.strip() else None for n in piece.split(":"))))
                range(length)[cuts[-1]]
            else:
                cuts.append(slice(start := range(length)[int(piece)], start + 1))
    except ValueError, IndexError, TypeError:
        raise InputError(
            f"[{index}] is no piece of {name}, whose shape is {shape}. Write it as in numpy, such "
            f"as {name}[:, 0] or {name}[:, ::2]."
        ) from None
    return cuts
