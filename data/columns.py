"""What the columns of a user's table are called, and which of them only label its rows."""

import re
import statistics
from pathlib import Path

import numpy as np

from dinokit.data.tables import _UNIT, _number, _split

AXES = ("x", "y", "z")
_LABEL = re.compile(
    r"(sensor|sample|node|row|point|station)?[ _-]?(id|index|idx|name|label|number|no\.?|nr)?"
    r"|[#in]|unnamed: \d+"
)


def is_table(path: Path) -> bool:
    """Whether a file is meant as text, and not as named arrays."""
    binary = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".mat")
    return path.is_file() and path.suffix.lower() not in binary


def is_label(name: str) -> bool:
    """Whether a column of this name numbers or names the rows."""
    return _LABEL.fullmatch(name) is not None


def column_names(path: Path) -> list[str]:
    """Return the header of a table of several columns as `read_table` spells it, or nothing."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    rows = [] if "\0" in text else _split(text)
    data = [at for at, (line, cells) in enumerate(rows) if line > 0 and _has_number(cells)]
    if not data or (width := statistics.mode(len(rows[at][1]) for at in reversed(data))) < 2:
        return []
    start = next(at for at in data if len(rows[at][1]) >= width)
    if rows[start][1] == ["", *map(str, range(width - 1))]:
        return rows[start][1]  # As pandas writes columns without names.
    # A comment is the header only if it fits exactly, since it may be any sentence.
    headers = [c for line, c in rows[:start] if len(c) == width or (len(c) > width and line > 0)]
    return [_UNIT.sub("", cell).lower() for cell in headers[-1]] if headers else []


def counts_rows(values: np.ndarray) -> bool:
    """Whether these are the numbers 0, 1, 2, ... or 1, 2, 3, ..., in this order."""
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _has_number(cells: list[str]) -> bool:
    return any(_number(cell) is not None for cell in cells)
