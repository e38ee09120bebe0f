"""The cells of a text file or a spreadsheet, as people and programs write them."""

import codecs
import csv
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from dinokit.data.support.errors import InputError
from dinokit.data.support.files import reading

SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#{2,}$|#+[,;\t]\s*[-+.\d]")
_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "missing", "-", "--", "?"}
_MISSING |= {"\N{EN DASH}", "\N{EM DASH}"}
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # From full-width forms.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\xa0\u202f])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")


class Row(NamedTuple):
    """The cells of one line, up to the last that is not empty."""

    line: int
    cells: list[str]
    is_comment: bool = False
    """Whether the line starts with `#`, which its first cell keeps."""


def read_rows(path: Path, sheet: str = "") -> list[Row]:
    """Return the rows that have any cell. `sheet` chooses among several sheets with numbers."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".parquet"):
        raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    with reading(path):
        rows = _of_workbook(path, sheet) if suffix in (".xlsx", ".xlsm") else _of_text(path)
    for row in rows:
        row.cells[:] = [cell if cell.isascii() else cell.translate(_NARROW) for cell in row.cells]
        while row.cells and not row.cells[-1]:
            row.cells.pop()
    return [row for row in rows if row.cells and not row.cells[0].startswith("```")]


def read_number(cell: str) -> float | None:
    """Read a number. A comma that was not the separator is a decimal comma."""
    try:
        return None if "_" in cell else float(cell)
    except ValueError:
        cell = cell.replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+|[dD][-+]\d+)?", cell):
        return None
    return float(cell.lower().replace(",", ".").replace("d", "e"))


def is_missing(cell: str) -> bool:
    """Whether a cell says that there is no value."""
    return cell.lower() in _MISSING


def _of_text(path: Path) -> list[Row]:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as CSV (UTF-8) or .xlsx.")
    lines = text.removesuffix("\x1a").splitlines()
    numeric = [line for line in lines if re.search(r"\d", line)]
    sample = ([line for line in numeric if not _is_comment(line)] or numeric)[-100:]
    sample = [line.strip(" ") for line in sample]
    common = (mark for mark in "\t;|, " if 2 * sum(mark in line for line in sample) > len(sample))
    if (separator := next(common, ",")) == " ":
        lines = [" ".join(line.split()) for line in lines]
    longest = csv.field_size_limit()
    if any(max(map(len, line.split(separator))) > longest for line in lines if len(line) > longest):
        raise InputError(f"{path} is not a table: it has a cell of over {longest} characters.")
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start = [], 0
    for cells in reader:
        if reader.line_num > start + 1 and text.count('"') % 2:
            raise InputError(f"{path}, line {start + 1}: a quotation mark is never closed.")
        if separator == " " and ("(" in lines[start] or "[" in lines[start]):
            cells = re.sub(r"\0(?=[(\[])", " ", "\0".join(cells)).split("\0")  # As in "x (m)".
        rows.append(Row(start + 1, [cell.strip() for cell in cells], _is_comment(lines[start])))
        start = reader.line_num
    return rows


def _is_comment(line: str) -> bool:
    return (start := line.lstrip()).startswith("#") and not SPREADSHEET_ERROR.match(start)


def _of_workbook(path: Path, wanted: str) -> list[Row]:
    sheets = {
        name: rows
        for name, rows in _sheets(path, data_only=True).items()
        if any(read_number(_spelt(cell)) is not None for row in rows for cell in row)
    }
    names = [name for name in sheets if name.strip().lower() == wanted] or list(sheets)
    if len(names) > 1:
        raise InputError(
            f"{path} has numbers on the sheets {', '.join(map(repr, names))}. Call the one to "
            f"read {wanted!r}, or save it alone."
        )
    if not names:
        return []
    if any(cell.value is None for row in sheets[names[0]] for cell in row):
        for row, typed in zip(*(s[names[0]] for s in (sheets, _sheets(path))), strict=True):
            for cell, formula in zip(row, typed, strict=True):
                if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                    raise InputError(
                        f"The formula in {formula.coordinate} of {path} was never calculated. "
                        "Open the file in a spreadsheet program, and save it."
                    )
    return [Row(n, list(map(_spelt, row))) for n, row in enumerate(sheets[names[0]], 1)]


def _sheets(path: Path, **options: bool) -> dict[str, list[tuple[Any, ...]]]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # They are on styles.
        book = openpyxl.load_workbook(file, read_only=True, **options)
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in shown:
            sheet.reset_dimensions()  # Some programs write wrong ones.
        return {sheet.title: list(sheet.iter_rows()) for sheet in shown}


def _spelt(cell: Any) -> str:
    """Return a cell as text, in which a stored number cannot be taken for one with thousands."""
    if cell.value is None:
        return ""
    if isinstance(cell.value, int | float) and "%" in re.sub(r'".*?"', "", cell.number_format):
        return f"{100 * cell.value:.15g}%"
    text = str(cell.value).strip()
    return text + "0" * (isinstance(cell.value, float) and bool(re.fullmatch(r".*\.\d{3}", text)))
