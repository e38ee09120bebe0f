"""Reading a table of numbers from a text file, as people and spreadsheets write them."""

import csv
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dinokit.data.support.errors import InputError

_Row = tuple[int, list[str]]
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#+[,;\t]\s*[-+.\d]")


def read_table(path: str | os.PathLike[str], columns: Sequence[str] = ()) -> np.ndarray:
    """Return the numbers of a CSV file, as `Table.numbers` does."""
    return Table(Path(path)).numbers(columns)


class Table:
    """The cells of a text file, split at tabs, semicolons, bars, commas or spaces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            if "\0" in text:
                raise InputError(f"{path} is not UTF-8 text. Save it as CSV (UTF-8).")
            self.rows = _split_rows(text)
            """The line number, negative for a comment, and the cells of each row that has any."""
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except csv.Error as error:
            raise InputError(f"{path} is not a table: {error}. Save it as CSV (UTF-8).") from error

    def numbers(self, columns: Sequence[str] = ()) -> np.ndarray:
        """Return a two-dimensional array, without empty rows, `#` comments, titles and a header.

        If the header names all of `columns`, in any order and letter case, only these are read.
        Otherwise every column must hold numbers.
        """
        header, rows, places = _find_columns(self.rows, columns)
        if not rows:
            raise InputError(f"{self.path} has no rows of numbers.")
        rows = [(line, cells) for line, cells in rows if cells != header]
        table = np.empty((len(rows), len(places)))
        for row, (line, cells) in enumerate(rows):
            width = len(header or rows[0][1])
            if len(cells) <= max(places) or any(cells[width:]):
                raise InputError(
                    f"{self.path}, line {line}: {len(cells)} cells where the table has {width}. "
                    "Use one separator, and a point for decimals."
                )
            for column, place in enumerate(places):
                number = read_number(cells[place])
                if number is None or not math.isfinite(number):
                    raise InputError(
                        f"{self.path}, line {line}: {cells[place]!r} is not a finite number."
                    )
                table[row, column] = number
        return table


def _split_rows(text: str) -> list[_Row]:
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    # `numpy.savetxt` writes its header as a comment.
    content = [line for _, line in lines if not _is_comment(line)]
    sample = [line for line in content if re.search(r"\d", line)][-100:]
    common = (mark for mark in "\t;|," if 2 * sum(mark in line for line in sample) > len(sample))
    separator = next(common, " ")
    rows = []
    for number, line in lines:
        if comment := _is_comment(line):
            line = line.lstrip(" #")
        line = " ".join(line.split()) if separator == " " else line
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader, [])]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((-number if comment else number, cells))
    return rows


def plain_name(cell: str) -> str:
    """Return a header's cell in lower case, without its unit."""
    return _UNIT.sub("", cell).lower()


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not _SPREADSHEET_ERROR.match(line.lstrip())


def _find_columns(
    rows: list[_Row], columns: Sequence[str]
) -> tuple[list[str], list[_Row], list[int]]:
    """Return the header that names `columns` (or nothing), the data rows and the cells to read."""
    for at, (_, cells) in enumerate(rows if columns else ()):
        names = [plain_name(cell) for cell in cells]
        counts = Counter(names)
        if all(counts[column] == 1 for column in columns):
            place_of = {name: place for place, name in enumerate(names)}
            body = [row for row in rows[at + 1 :] if row[0] > 0]
            return cells, body, [place_of[column] for column in columns]
    rows = [row for row in rows if row[0] > 0]
    # A row with as many numbers as words is data, so that a typing slip is never taken for a title.
    start = 0
    while start < len(rows) and _is_text(rows[start][1]):
        start += 1
    body = rows[start:]
    filled = [place for place, cell in enumerate(body[0][1]) if cell] if body else []
    if filled and not any(any(cells[: filled[0]]) for _, cells in body):
        return [], body, list(range(filled[0], filled[-1] + 1))
    return [], body, list(range(len(body[0][1]))) if body else []


def _is_text(cells: list[str]) -> bool:
    words = [cell for cell in cells if cell and read_number(cell) is None]
    looks_numeric = any(
        _SPREADSHEET_ERROR.match(word) or re.fullmatch(r"[-+.]?\d\S*", word) for word in words
    )
    return 2 * len(words) > sum(map(bool, cells)) and not looks_numeric


def read_number(cell: str) -> float | None:
    """Read a number. A comma that was not the separator is a decimal comma."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if "," in cell and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise InputError(
            f"{cell!r} may have a decimal or a thousands comma. Write it with a point."
        )
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None
