"""The header and the columns of a user's table. Every reader of tables starts here."""

import itertools
import math
import re
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from dinokit.data.readers import units
from dinokit.data.readers.cells import SPREADSHEET_ERROR, Row, is_missing, read_number, read_rows
from dinokit.data.readers.headings import LABELS, Heading, words
from dinokit.data.support.errors import InputError

_SUMMARIES: dict[str, Callable[[np.ndarray], float]] = {
    r"(grand |sub ?)?(totals?|sum|summe)": np.sum,
    r"(mean|average|avg)": np.mean,
    r"median": np.median,
    r"min(imum)?": np.min,
    r"max(imum)?": np.max,
    r"count": len,
    r"(std?( ?dev)?|standard deviation)": lambda values: values.std(ddof=len(values) > 1),
}
_SUMMARY = re.compile(rf"\W*({'|'.join(_SUMMARIES)})\W*", re.IGNORECASE)
_HEAD = 200  # The header is among so many rows.


class Column(Heading):
    """A heading and its `cells`, one for each row of the table."""

    def __init__(self, table: Table, text: str, cells: Sequence[str]) -> None:
        super().__init__(text)
        self.table, self.cells = table, cells

    @property
    def has_numbers(self) -> bool:
        """Whether any cell is a number."""
        return any(_is_number(cell.removesuffix("%")) for cell in self.cells)

    def numbers(self, *, gaps: bool = False) -> np.ndarray:
        """Return the cells as finite numbers. With `gaps`, one that holds no value becomes NaN."""
        values = np.empty(len(self.cells))
        for row, cell in enumerate(self.cells):
            if gaps and is_missing(cell) and (self.table.has_header or cell.lower() != "nan"):
                values[row] = np.nan
                continue
            if (number := read_number(cell)) is None or not math.isfinite(number):
                cause = f"{cell!r} is not a finite number" if cell else "a cell is empty"
                column = f" in the column {self.text}" if self.text else ""
                remedy = " Where nothing was measured, leave the cell empty." * gaps
                raise self.table.error(row, f"{cause}{column}.{remedy}")
            if cell[-4:-3] in ",." and re.fullmatch(r"[-+]?[1-9]\d{0,2}[,.]\d{3}", cell):
                self.table.require_decimal(row, cell)
            values[row] = number
        return values


class Table:
    """The `columns` of a table, without its titles, comments, empty rows and rows of totals."""

    def __init__(self, path: Path, header: Sequence[str], rows: Sequence[Row]) -> None:
        self.path, self.has_header = path, bool(header)
        self.lines = np.array([row.line for row in rows])
        cells = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
        pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
        used = [n for n, (text, own) in enumerate(pairs) if text or any(own)]
        # Only in a lone row is an empty column a value that is missing.
        used = list(range(len(pairs))) if len(rows) == 1 and not header else used
        self.columns = [Column(self, pairs[n][0], pairs[n][1] or [""] * len(rows)) for n in used]

    @classmethod
    def read(cls, path: Path, sheet: str = "") -> Self:
        """Read text, split at tabs, semicolons, bars, commas or spaces, or an `.xlsx` file."""
        header, rows = _header_and_body(path, read_rows(path, sheet))
        return cls(path, header, _without_totals(path, header, rows))

    def __len__(self) -> int:
        return len(self.lines)

    def having(self, *roles: str) -> list[Column]:
        """Return the columns with these roles, those of the first role first."""
        return [column for role in roles for column in self.columns if column.role == role]

    def numbers(self, columns: Sequence[Column] | None = None) -> np.ndarray:
        """Return some or all columns as an array (rows, columns)."""
        return np.column_stack([column.numbers() for column in columns or self.columns])

    def error(self, row: int, text: str) -> InputError:
        """Return an error about one row."""
        return InputError(f"{self.path}, line {self.lines[row]}: {text}")

    def require_decimal(self, row: int, cell: str) -> None:
        """Refuse 1,234 or 1.234 unless the other cells show that its mark is the decimal one."""
        if self._decimal_marks != {cell[-4]} and (cell[-4] == "," or self._decimal_marks == {","}):
            mark = "comma" if cell[-4] == "," else "point"
            raise self.error(
                row,
                f"{cell!r} may have a decimal or a thousands {mark}. Write all numbers with a "
                "decimal point, and nothing between the thousands.",
            )

    @cached_property
    def _decimal_marks(self) -> set[str]:
        sure = re.compile(r"[-+]?(?![1-9]\d{0,2}[,.]\d{3}$)[\d,.]*([,.])\d+(?:[eE].*)?")
        cells = (cell for column in self.columns for cell in column.cells)
        return {found[1] for cell in cells if (found := sure.fullmatch(cell)) and _is_number(cell)}


def _header_and_body(path: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    data = [row for row in rows if any(map(_is_number, row.cells))]
    sample = [row.cells for row in [r for r in data if not r.is_comment or _is_named(r)][-50:]]
    if not sample:
        raise InputError(f"{path} has no rows of numbers.")
    width = statistics.mode(map(len, reversed(sample)))
    places = itertools.islice(itertools.zip_longest(*sample, fillvalue=""), 100)
    numeric = [n for n, cells in enumerate(places) if _holds_numbers(cells)]
    header, start = _find_header(path, rows, width, numeric)
    body = [
        row
        for row in rows[start:]
        if row.cells != header and (not row.is_comment or _is_sensor(path, row, header, numeric))
    ]
    while len(body) > 1 and _is_footnote(body[-1], body[-2], numeric):
        body.pop()
    if not body:
        raise InputError(f"{path} has no rows of numbers.")
    width = len(header or body[0].cells)
    if not header and 0 not in numeric:  # Rows with names may lack their last values.
        width = max(width, *map(len, sample))
    for row in body:
        if len(row.cells) > width:
            raise InputError(
                f"{path}, line {row.line}: {len(row.cells)} cells where the table has {width}. "
                "Use one separator, a point for decimals, and a heading for each column."
            )
    return header, body


def _find_header(
    path: Path, rows: list[Row], width: int, numeric: list[int]
) -> tuple[list[str], int]:
    """Return the header, which may be nothing, and the place of the first row after it."""
    texts = [_is_text(row.cells, numeric) for row in rows[:_HEAD]]
    data = [n for n, text in enumerate(texts) if not (text or rows[n].is_comment)]
    data = data or [n for n, text in enumerate(texts) if not text] or [len(texts)]
    full = [n for n in data if len(rows[n].cells) >= width] or data
    found: dict[tuple[str, ...], tuple[int, bool, int]] = {}
    for n, row in enumerate(rows[: full[-1]]):
        cells = _uncommented(row.cells) if row.is_comment else row.cells
        # A comment may be any sentence, so it must fit exactly.
        fits = len(cells) == width or (len(cells) > width and not row.is_comment)
        if fits and (texts[n] or n == full[0]) and not _is_units(cells):
            known = len({role for cell in cells[:50] if cell and (role := Heading(cell).role)})
            if len(cells) > width == 1 and not known:
                continue
            is_pandas = cells == ["", *map(str, range(len(cells) - 1))]
            if is_pandas or (known > row.is_comment * (n > full[0])) or (texts[n] and n < full[0]):
                found.setdefault(
                    tuple(cells), (known + is_pandas, len(set(cells)) == len(cells), n)
                )
    if not found:
        return [], min([data[0], *(n for n, row in enumerate(rows[:_HEAD]) if _is_named(row))])
    header, (*_, at) = max(found.items(), key=lambda pair: pair[1])
    above = [n for n in full if n < at]
    if len(above) > 1 and (len(found) > 1 or all(map(_is_number, rows[above[0]].cells))):
        raise InputError(f"{path}, line {rows[at].line}: a second table starts. Keep only one.")
    if _is_units(below := rows[at + 1].cells):
        pairs = itertools.zip_longest(
            header, (cell.strip("()[]# ") for cell in below), fillvalue=""
        )
        return [f"{name} ({unit})" if unit else name for name, unit in pairs], at + 2
    while width == 1 and texts[at + 1]:
        at += 1
    return list(header), at + 1


def _is_number(cell: str) -> bool:
    return read_number(cell) is not None


def _holds_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(_is_number, filled)) >= max(1, len(filled))


def _is_text(cells: list[str], numeric: list[int]) -> bool:
    """A row with as many numbers as words is data, so a typing slip is never taken for a title."""
    own = [cells[n] for n in numeric if n < len(cells) and cells[n]]
    if not own:
        return len(cells) == 1 and (" " in cells[0] or cells[0].startswith("#"))
    plain = [cell for cell in own if not (_is_number(cell) or is_missing(cell))]
    slips = (SPREADSHEET_ERROR.match(c) or re.fullmatch(r"[-+.(<>]?\d\S*", c) for c in plain)
    return 2 * len(plain) > len(own) and not any(slips)


def _is_units(cells: list[str]) -> bool:
    own = [cell for cell in cells if cell.strip("-# ")]
    unit = rf"[(\[](?![\d.,]{{2}}).*[)\]]|{units.COMMON}(/\w+)?"
    return len(cells) > 1 and all(re.fullmatch(unit, cell) for cell in own)


def _uncommented(cells: list[str]) -> list[str]:
    first = cells[0].lstrip("# ")
    return [first, *cells[1:]] if first else cells[1:]


def _is_named(row: Row) -> bool:
    return row.is_comment and len(row.cells) > 1 and bool(re.fullmatch(r"#\d+", row.cells[0]))


def _is_sensor(path: Path, row: Row, header: list[str], numeric: list[int]) -> bool:
    """Whether a row that starts with `#` is a sensor named like `#2`, and not a comment."""
    own = [row.cells[n] for n in numeric if 0 < n < len(row.cells)]
    is_label = 0 not in numeric or (bool(header) and Heading(header[0]).role in LABELS)
    if not (is_label and any(map(_is_number, own)) and re.match(r"#[^#\s]", row.cells[0])):
        return False
    if not _is_named(row) or 0 in numeric:
        raise InputError(
            f"{path}, line {row.line}: {row.cells[0]!r} may be a name or start a comment. Put a "
            "name in quotation marks, or a space after the # of a comment."
        )
    return True


def _is_footnote(row: Row, before: Row, numeric: list[int]) -> bool:
    is_apart = row.line > before.line + 1 or (len(row.cells) == 1 and " " in row.cells[0])
    return is_apart and _is_text(row.cells, numeric) and not any(map(_is_number, row.cells))


def _without_totals(path: Path, header: list[str], rows: list[Row]) -> list[Row]:
    """Drop the rows that sum up the others, and refuse those that only seem to."""
    parts = [n for n, text in enumerate(header[:3]) if Heading(text).role == "part"]
    labels = {
        row.line: cell
        for row in rows
        for n, cell in enumerate(row.cells[:3])
        if cell[-1:] > "9" and n not in parts and _SUMMARY.fullmatch(cell)
    }
    if len(rows) > 2 and not rows[-1].cells[0] and all(row.cells[0] for row in rows[:-1]):
        labels.setdefault(rows[-1].line, "")
    others = [row for row in rows if row.line not in labels]
    for row in (row for row in rows if row.line in labels):
        label = labels[row.line]
        kinds = [f for name, f in _SUMMARIES.items() if re.fullmatch(name, words(label))]
        if not any(_sums_up(row, others, kind) for kind in kinds or (np.sum, np.mean)):
            if not label:
                return [row for row in rows if not labels.get(row.line)]
            raise InputError(
                f"{path}, line {row.line}: {label!r} looks like a row of totals, but it does not "
                "sum up the other rows. Remove it, or give it another name."
            )
    return others


def _sums_up(total: Row, rows: list[Row], summary: Callable[[np.ndarray], float]) -> bool:
    """Whether any of its numbers is the summary of its column, as far as it is rounded."""
    for n, cell in enumerate(total.cells):
        above = (read_number(row.cells[n]) for row in rows if n < len(row.cells))
        values = np.array([x for x in above if x is not None and math.isfinite(x)])
        if (number := read_number(cell)) is not None and len(values):
            digits = len(re.sub(r".*[.,]|^[^.,]*$", "", cell))
            slack = max(1e-3 * abs(number), 0.51 * 10.0**-digits * ("e" not in cell.lower()))
            if abs(summary(values) - number) <= slack:
                return True
    return not any(map(_is_number, total.cells))
