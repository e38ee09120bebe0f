"""What the columns of a user's table are called, and which of them only label its rows."""

import re
import statistics
from collections import defaultdict

import numpy as np

from dinokit.data.readers.tables import Table, plain_name, read_number

AXES = ("x", "y", "z")
_LABEL = re.compile(
    r"(sensor|sample|node|row|point|station)?[ _-]?(id|index|idx|name|label|number|no\.?|nr)?"
    r"|[#in]|unnamed: \d+"
)


def is_label(name: str) -> bool:
    """Whether a column of this name numbers or names the rows."""
    return _LABEL.fullmatch(name) is not None


def is_remark(name: str) -> bool:
    """Whether a column of this name holds free text."""
    return name.removesuffix("s") in ("note", "comment", "remark", "description")


def column_names(table: Table) -> list[str]:
    """Return the header of a table as `Table.numbers` spells it, or nothing."""
    rows = table.rows
    data = [at for at, (line, cells) in enumerate(rows) if line > 0 and _has_number(cells)]
    if not data:
        return []
    if (width := statistics.mode(len(rows[at][1]) for at in reversed(data))) == 1:
        # A lone column needs no name, unless that says that it holds no values.
        above = [cells[0].lower() for line, cells in rows[: data[0]] if line > 0][-1:]
        return [name for name in above if name in ("sensor", "id", "index")]
    start = next(at for at in data if len(rows[at][1]) >= width)
    if rows[start][1] == ["", *map(str, range(width - 1))]:
        return rows[start][1]  # As pandas writes columns without names.
    # A comment is the header only if it fits exactly, since it may be any sentence.
    headers = [c for line, c in rows[:start] if len(c) == width or (len(c) > width and line > 0)]
    headers = [cells for cells in headers if len(set(cells)) == len(cells)] or headers
    return [plain_name(cell) for cell in headers[-1]] if headers else []


def numbered(names: list[str], size: int | None) -> list[str]:
    """Return the `size` names such as m0, m1, m2 by their numbers, or else `names` as they are."""
    series = defaultdict(list)
    for name in names:
        if found := re.fullmatch(r"(\D*)(\d+)", name):
            series[found[1]].append((int(found[2]), name))
    whole = [pairs for pairs in series.values() if len(pairs) == size]
    return [name for _, name in sorted(whole[0])] if len(whole) == 1 else names


def counts_rows(values: np.ndarray) -> bool:
    """Whether these are the numbers 0, 1, 2, ... or 1, 2, 3, ..., in this order."""
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _has_number(cells: list[str]) -> bool:
    return any(read_number(cell) is not None for cell in cells)
