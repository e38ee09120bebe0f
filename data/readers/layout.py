"""Which columns of a table of observations hold values, noise, or what places them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from dinokit.data.readers import units
from dinokit.data.readers.cells import read_number
from dinokit.data.readers.headings import (
    LABELS,
    NOISE,
    VALUE_NAMES,
    split_number,
    words,
)
from dinokit.data.readers.matching import label_numbers
from dinokit.data.readers.points import coordinate_columns, coordinates, matching_columns
from dinokit.data.readers.readings import RELATIVE, Keys, Readings, keys_in
from dinokit.data.readers.tables import Column, Table
from dinokit.data.space import Space
from dinokit.data.support.errors import InputError

_OF_NOISE = re.compile(
    rf"(?<![a-z])(?:{NOISE}|rel(?:ative)?|abs(?:olute)?)(?![a-w])", re.IGNORECASE
)
_FRAMES = {"time", "step", "experiment"}


class Layout:
    """Which columns of a table place its rows, and which hold values or their noise."""

    def __init__(
        self, table: Table, space: Space, *, column: str | None = None, names: Collection[str] = ()
    ) -> None:
        self._table, self._space = table, space
        self._names = {
            name.lower() for name in (*names, *(n for p in space for n in p.labels or ()))
        }
        self._has_times = any(part.times is not None for part in space)
        chosen = [] if column is None else self._chosen(column)
        for own in table.columns:
            is_own = own in chosen or (own.text.lower() in self._names and own.role not in LABELS)
            if is_own or (not space.is_anonymous and own.bare in space.names):
                own.role = "chosen" if own in chosen else ""
        self._axes = self._find_axes()
        self._rows = self._row_keys()
        self._values = {own: self._keys_of(own.bare) for own in chosen or self._value_columns()}

    def values(self) -> list[Readings]:
        """Return the observations."""
        if not self._values:
            raise self._no_column("value", "Choose one with --column")
        return self._melted(self._complete(self._values), is_noise=False)

    def noise(self, *, alone: bool) -> list[Readings]:
        """Return the standard deviations, which need no name in a file that has them `alone`."""
        columns = self._table.having("noise")
        found: dict[Column, Keys] = {}
        stems = {own: " ".join(_OF_NOISE.sub(" ", own.bare).strip("_ ").split()) for own in columns}
        bare = [own for own in columns if not words(stems[own])]
        values = self._complete(self._values) if self._values and not (alone and columns) else {}
        shared = [keys.items() for keys in values.values()]
        common = {k: v for k, v in shared[0] if all((k, v) in s for s in shared)} if shared else {}
        for own in columns:
            before = self._table.columns[self._table.columns.index(own) - 1]
            same = [c for c in self._table.columns if c.name == words(stems[own]) and c.name]
            same = [c for c in same if c.role in ("", "chosen", "value")]
            if same := same or [before] * (own in bare and len(bare) > 1 and not alone):
                found |= {own: values[same[0]]} if same[0] in values else {}
            elif (keys := self._keys_of(stems[own])).keys() - {"word"} or len(columns) == 1:
                found[own] = common | {k: v for k, v in keys.items() if k != "word"}
                self._require_plain_unit(own, stems[own] if "word" in keys else "")
            elif own in bare:
                found[own] = common
        if not columns and self._table.having("variance"):
            raise InputError(
                f"{self._table.path} has variances. Give their square roots, in a column noise."
            )
        found = values if alone and not columns else self._complete(found) if found else {}
        return self._melted(found, is_noise=True)

    def _require_plain_unit(self, noise: Column, stem: str) -> None:
        """Refuse a heading such as `sigma_ppb`, unless the values' ends in the same way."""
        last, theirs = re.split(r"[ _]", stem)[-1], [words(own.text) for own in self._values]
        is_shared = any(f" {words(stem)} " in f" {name} " for name in theirs)
        if last.isalpha() and not (noise.unit or is_shared) and units.factor(last) is not None:
            raise InputError(
                f"The heading {noise.text!r} in {self._table.path} seems to name a unit. Put it "
                "in brackets, as in 'sigma (mm)', and do the same for the values."
            )

    def no_noise(self) -> InputError:
        """Return the error for a table that should have had standard deviations."""
        return self._no_column("noise", "Call one noise")

    def _chosen(self, name: str) -> list[Column]:
        columns = self._table.columns
        found = [c for c in columns if c.text == name.strip()]
        found = found or [c for c in columns if words(name) in (c.name, words(c.text))]
        if len(found) != 1:
            raise self._no_column(name, "Choose one with --column")
        return found

    def _no_column(self, name: str, remedy: str) -> InputError:
        table = self._table
        names = ", ".join(repr(column.text) for column in table.columns[:12])
        if not table.has_header and name == "value":
            return InputError(
                f"{table.path} has {len(table)} rows of {len(table.columns)} cells, and must have "
                "one value for each sensor. Give one column or one row, with a point for "
                "decimals, or a header that calls one column value."
            )
        found = f"Its columns are {names}" if table.has_header else "It names no columns"
        return InputError(f"{table.path} has no single column named {name!r}. {found}. {remedy}.")

    def _find_axes(self) -> dict[int, Column]:
        table = self._table
        known = [p for part in self._space if (p := (part.nodal or part).points) is not None]
        dimension = known[0].shape[1] if known else 3
        if not table.has_header:
            first, *others = table.columns
            for column in table.columns:
                column.role = "" if column.has_numbers else "remark"
            if others and (not first.has_numbers or _numbers_rows(first, self._space, len(others))):
                first.role = "sensor"
        axes = coordinate_columns(table, dimension)
        rest = [c for c in table.having("", "value", "chosen") if c not in axes.values()]
        spare = [c for c in table.having("time", "y", "z", "index") if c not in axes.values()]
        if not any(c.has_numbers for c in rest):  # Then a lone letter may name the values.
            letters = "yzni" + "t" * (not self._has_times or not table.having("noise"))
            last = [
                c for c in spare if c.name in [*letters] and len(set(c.cells)) > (c.name == "z")
            ][-1:]
            for column in last or [c for c in axes.values() if not c.role][-1:]:
                column.role = "value"
            axes = {axis: column for axis, column in axes.items() if column.role != "value"}
        if known and len(axes) < dimension and len(table) > 1:
            free = [c for c in table.columns if c in axes.values() or not c.role]
            free = free if table.having("value", "chosen") or not axes else free[:-1]
            if len(free) > dimension or table.having("value", "chosen", "noise"):
                points = np.concatenate([p for p in known if p.shape[1] == dimension])
                axes = matching_columns(table, free, points) or axes
        return axes

    def _row_keys(self) -> dict[str, Column]:
        keys: dict[str, Column] = {}
        for role in ("time", "step", "experiment", "component", "part", "unit", *LABELS):
            own = [c for c in self._table.having(role) if c not in self._axes.values()]
            if role == "time" and len(own) > 1:  # T is a temperature beside a time.
                own.sort(key=lambda column: column.bare == "T")
                own[-1].role = "" if own[-1].bare == "T" else role
            if role in LABELS:  # Of two, such as "well name" and "well no", take the numbers.
                own = [c for c in own if all(c.cells)] or own * (role != "index")
                own.sort(key=lambda c: c.cells[0].lower() not in self._names and not c.has_numbers)
            keys |= {role: own[0]} if own else {}
        if "sensor" not in keys and self._names:
            named = (c for c in self._table.having("") if c.cells[0].lower() in self._names)
            keys |= next(({"sensor": column} for column in named), {})
        return keys

    def _value_columns(self) -> list[Column]:
        table = self._table
        named = sorted(table.having("value"), key=lambda c: (*VALUE_NAMES, c.name).index(c.name))
        placing = [*self._axes.values(), *self._rows.values()]
        rest = [column for column in table.having("") if column not in placing]
        if named:
            return named[:1] if [c.name for c in named].count(named[0].name) == 1 else []
        numeric = [c for c in rest if c.has_numbers or not any(c.cells)]
        if len(numeric) < 2:
            return numeric
        keys = {column: self._keys_of(column.bare) for column in numeric}
        keyed = [column for column in numeric if keys[column].keys() - {"word"}]
        if keyed and len(keyed) < len(numeric) and len(table) > 1:
            parts = {keys[column].get("part") for column in keyed}
            if None not in parts and len(parts) < len(self._space.parts):
                unknown = next(column.text for column in numeric if column not in keyed)
                raise InputError(
                    f"The column {unknown!r} of {table.path} is none of the model's outputs "
                    f"({', '.join(self._space.names)}). Rename it or remove it."
                )
        is_by_sensor = not self._has_places and (len(table) == 1 or self._rows.keys() & _FRAMES)
        if is_by_sensor and not any("part" in keys[column] for column in keyed):
            return keyed if len(keyed) == self._space.size else numeric
        return keyed

    @property
    def _has_places(self) -> bool:
        return bool(self._axes or self._rows.keys() & {"sensor", "name"}) and len(self._table) > 1

    def _keys_of(self, heading: str) -> Keys:
        return keys_in(heading, self._space, self._names)

    def _complete(self, found: dict[Column, Keys]) -> dict[Column, Keys]:
        """Decide what the numbers and words in several headings count: what nothing else does."""
        done, counted = {}, [re.search(r"(?<![a-z])t_?(\d+)$", c.bare.lower()) for c in found]
        steps = sorted({int(step[1]) for step in counted if step})
        times = [part.times for part in self._space if part.times is not None]
        if any(steps in ([*range(len(t))], [*range(1, len(t) + 1)]) for t in times):
            for keys, step in zip(found.values(), counted, strict=True):  # As in t1, t2, t3.
                if step and keys.pop("time", None):
                    keys["step"] = step[1]
        for column, given in found.items():
            done[column] = keys = dict(given)
            number, word = keys.pop("number", None), keys.pop("word", None)
            known = keys.keys() | self._rows.keys()
            parts = [p for p in self._space if keys.get("part", p.name) == p.name]
            has_time = any(p.times is not None for p in parts) and not known & {"time", "step"}
            is_plain = number is not None and read_number(number) is not None
            if len(found) == 1 and not (is_plain and has_time and column.text != "0"):
                continue
            is_time = has_time and is_plain and (self._has_places or not split_number(number))
            if is_time:
                keys["time"] = read_number(number), column.unit
            elif not self._has_places and "sensor" not in keys and (number or word):
                keys["sensor"] = number or word
            elif number:
                open_keys = ["step"] * has_time
                open_keys += ["component"] * any(p.components > 1 for p in parts)
                open_keys += ["experiment"] * any(p.experiments > 1 for p in parts)
                if not (open_keys := [key for key in open_keys if key not in known]):
                    raise self._no_column("value", "Choose one with --column")
                keys[open_keys[0]] = number
        return done

    def _melted(self, found: dict[Column, Keys], *, is_noise: bool) -> list[Readings]:
        """Return the cells row by row, with the columns that say the same things together."""
        groups: dict[Any, dict[Column, Keys]] = defaultdict(dict)
        for column, keys in found.items():
            groups[keys.get("part"), frozenset(keys)][column] = keys
        together = (self._together(group, is_noise) for group in groups.values())
        return [own for readings in together for own in self._by_part(readings)]

    def _together(self, group: dict[Column, Keys], is_noise: bool) -> Readings:
        table, columns = self._table, list(group)
        keys = {role: np.array(column.cells) for role, column in self._rows.items()}
        key_units = {}
        if "time" in keys and self._has_times:
            time = self._rows["time"]
            keys["time"] = time.numbers()
            key_units["time"] = time.unit or time.name * bool(re.fullmatch(units.TIME, time.name))
        if self._axes:
            keys["point"], key_units["point"] = coordinates(table, list(self._axes.values()))
        keys = {role: cells.repeat(len(columns), axis=0) for role, cells in keys.items()}
        for role in group[columns[0]]:
            cells = [own[role] for own in group.values()]
            if role == "time":
                key_units[role] = unit = cells[0][1]
                cells = [time * (units.factor(own or unit, unit) or 1) for time, own in cells]
            keys[role] = np.tile(cells, len(table))
        values, named = zip(*(_values(column, is_noise) for column in columns), strict=True)
        each = np.column_stack(named).ravel()
        if (by_row := keys.pop("unit", None)) is not None and not is_noise:
            each = np.where(each == "", by_row, each)
        lines, flat = table.lines.repeat(len(columns)), np.column_stack(values).ravel()
        return Readings(table.path, None, flat, lines, each, keys, list(self._axes), key_units)

    def _by_part(self, readings: Readings) -> Iterator[Readings]:
        space, names = self._space, readings.keys.get("part")
        if names is None or (len(space.parts) == 1 and len(set(names)) == 1):
            part = space.parts[0] if len(space.parts) == 1 else None
            yield readings.only(np.arange(len(readings.values)), part)
            return
        for name in dict.fromkeys(names.tolist()):
            own = [p for p in space if p.name == name]
            if not (own := own or [p for p in space if words(p.name) == words(name)]):
                raise readings.error(
                    int(np.argmax(names == name)),
                    f"{name!r} is none of the model's outputs ({', '.join(space.names)}).",
                )
            yield readings.only(np.flatnonzero(names == name), own[0])


def _numbers_rows(column: Column, space: Space, others: int) -> bool:
    """Whether a column without a heading holds the sensors' numbers, in any order."""
    numbers = label_numbers(np.array(column.cells))
    if numbers is None or len(numbers) * (others + 1) == space.size or len(numbers) < 3:
        return False
    is_whole = not any("." in cell for cell in column.cells) or others == 1
    return is_whole and numbers.min() < 2 and bool((np.diff(np.sort(numbers)) == 1).all())


def _values(column: Column, is_noise: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers and the unit of each. Relative noise has the unit "% of the value"."""
    named = np.full(len(column.cells), column.unit, dtype=object)
    if not is_noise:
        return column.numbers(gaps=True), named
    signs = [cell.endswith("%") for cell in column.cells]
    cells = [cell.removesuffix("%").lstrip("± ").strip() for cell in column.cells]
    values = Column(column.table, column.text, cells).numbers(gaps=True)
    named[signs] = RELATIVE
    if re.search(r"\brel(ative)?\b", column.name):
        values = np.where(named == "", 100 * values, values)
        named[:] = RELATIVE
    return values, named
