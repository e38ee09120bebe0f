"""Observed values, each with the keys that say where it belongs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data.readers import units
from dinokit.data.readers.cells import read_number
from dinokit.data.readers.headings import (
    EXPERIMENT,
    VALUE_NAMES,
    split_number,
)
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError

_NUMBER = r"(-?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
_TIME = re.compile(
    rf"(?:(?<![a-z])(?:time|t|at|(day|hour|year))|@)[\s_=:]*{_NUMBER}[ _]?({units.TIME}(?![a-z]))?"
    rf"|(?<![a-z\d.]){_NUMBER}[ _]?({units.TIME})(?![a-z])"
)
_COUNTED = {"step": "step", "experiment": EXPERIMENT, "component": "comp(?:onent)?"}
RELATIVE = "% of the value"
"""The unit of a relative noise."""

type Keys = dict[str, Any]


@dataclass
class Readings:
    """Values of one part, or of any if `part` is None. All arrays have a row for each value."""

    path: Path
    part: Part | None
    values: np.ndarray
    lines: np.ndarray
    units: np.ndarray
    keys: Keys
    """Any of the labels "step", "experiment", "component" and `LABELS`, and the numbers "time"
    and "point"."""
    axes: list[int] = field(default_factory=list)
    """The axes that the columns of "point" stand for."""
    key_units: dict[str, str] = field(default_factory=dict)

    def only(self, rows: np.ndarray, part: Part | None) -> Readings:
        """Return some of the values, as those of a part."""
        keys = {name: cells[rows] for name, cells in self.keys.items() if name != "part"}
        own = {name: getattr(self, name)[rows] for name in ("values", "lines", "units")}
        return replace(self, part=part, keys=keys, **own)

    def error(self, row: int, text: str) -> InputError:
        """Return an error about one value."""
        return InputError(f"{self.path}, line {self.lines[row]}: {text}")


def keys_in(heading: str, space: Space, names: Collection[str]) -> Keys:
    """Read a heading such as `pressure`, `u_x`, `t=0.5 s`, `flux W3` or `source 2`.

    `names` are those of the sensors, in lower case. What is left is a "number" or a "word".
    """
    keys: Keys = {}
    if heading.lower() in names:
        return {"sensor": heading}
    parts = [] if space.is_anonymous else sorted(space.names, key=len, reverse=True)
    for name, flags in [(name, flags) for flags in (0, re.IGNORECASE) for name in parts]:
        pattern = rf"(?<![^\W_]){name.replace('_', '[ _]')}(?=[xyz]?(?![^\W\d_]))(?!=)"
        if found := re.search(pattern, heading, flags):
            keys["part"], heading = name, heading.replace(found[0], " ", 1)
            break
    text = heading.lower()
    if (
        any(part.times is not None for part in space)
        and text.strip(" _") not in names
        and (at := _TIME.search(text))
    ):
        keys["time"] = read_number(at[2] or at[4]), at[1] or at[3] or at[5] or ""
        text = text.replace(at[0], " ", 1)
    for key, name in _COUNTED.items():
        if found := re.search(rf"(?<![a-z]){name}[\s_=:]*(\d+)", text):
            keys[key], text = found[1], text.replace(found[0], " ", 1)
    text = text.strip(" _-:,.()[]@/")
    vectors = [part for part in space if (part.nodal or part).components > 1]
    axis = re.fullmatch(r"(?:(.*)[ _:.(\[-]|([a-z])?)([xyz])|([uvw])", text)
    if text in ("re", "real", "im", "imag") and {p.components for p in vectors} == {2}:
        keys["component"], text = "x" if text[0] == "r" else "y", ""  # Of a complex number.
    elif vectors and axis and text not in names:
        keys["component"] = axis[3] or axis[4]
        text = prefix if (prefix := axis[1] or "") in names else ""
        keys |= {"part": vectors[0].name} if len(vectors) == 1 < len(parts) else {}
    if text in names:
        keys["sensor"] = text
    elif split_number(text) or read_number(text) is not None:
        keys["number"] = text
    elif len(short := [p for p in parts if text and p.lower().startswith(text)]) == 1:
        keys.setdefault("part", short[0])
    elif text and text not in VALUE_NAMES:
        keys["word"] = text
    return keys
