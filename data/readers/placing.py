"""Finding the entry of a space that each reading belongs to."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from dinokit.data.description import Description
from dinokit.data.readers import units
from dinokit.data.readers.headings import LABELS
from dinokit.data.readers.matching import label_numbers, nearest, positions
from dinokit.data.readers.points import require_same_unit
from dinokit.data.readers.readings import Readings
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError

logger = logging.getLogger(__name__)
_AXES = {letter: axis for letters in ("xyz", "uvw") for axis, letter in enumerate(letters)}

type _Pair = tuple[np.ndarray, np.ndarray]
"""A number for each reading and for each entry, which is the same where they belong together."""


def place(groups: Sequence[Readings], space: Space, *, spread: bool = False) -> _Pair:
    """Return the value of each entry, or NaN, and its unit.

    What a file leaves unsaid follows the model's order, and must then be complete. With `spread`,
    one value may also stand for all the entries that it fits.
    """
    values, named = np.full(space.size, np.nan), np.full(space.size, "", dtype=object)
    lines = np.zeros(space.size, dtype=np.int64)
    for readings in groups:
        try:
            rows, entries = _Entries(readings, space).assign(spread)
        except InputError:
            # A row may have an empty cell for a part that has no sensor there.
            filled = np.flatnonzero(~np.isnan(readings.values))
            if len(filled) == len(readings.values) or not readings.keys.keys() & {
                "point",
                *LABELS[:2],
            }:
                raise
            if not len(filled):
                continue
            readings = readings.only(filled, readings.part)
            rows, entries = _Entries(readings, space).assign(spread)
        if (twice := np.flatnonzero(lines[entries])).size:
            raise readings.error(
                rows[twice[0]], "two columns give the same output. Choose one with --column."
            )
        values[entries], named[entries] = readings.values[rows], readings.units[rows]
        lines[entries] = readings.lines[rows]
    return values, named


def undivided(space: Space) -> Space:
    """Join the parts that training has made of one unnamed quantity, which a file cannot know."""
    if not space.is_anonymous or len(space.parts) == 1:
        return space
    return Description(output_coordinates=space.coordinates).sized(1, space.size).outputs


def at_named_points(readings: Readings, points: Mapping[str, np.ndarray]) -> Readings:
    """Give the readings of named sensors the coordinates that another file lists."""
    labels = next((readings.keys[role] for role in LABELS[:2] if role in readings.keys), None)
    if labels is None or "point" in readings.keys:
        return readings
    rows = np.array(list(points.values()))[_named(readings, labels, list(points))]
    return replace(readings, keys=readings.keys | {"point": rows}, axes=[*range(rows.shape[1])])


def at_given_points(
    groups: Sequence[Readings], space: Space
) -> tuple[Space, scipy.sparse.csr_array | None]:
    """Return the space of the readings, and the matrix to it if they lie anywhere in a field."""
    parts, blocks, identity = [], [], scipy.sparse.eye_array(space.size, format="csr")
    is_interpolated = False
    for part in space:
        own = [readings for readings in groups if readings.part is part]
        if (points := _free_points(own, part)) is not None:
            try:
                blocks.append(part.interpolation(points) @ identity[part.entries])
            except InputError as error:
                raise InputError(f"{own[0].path}: {error}") from None
            frames: dict[str, Any] = {"times": part.times, "experiments": part.experiments}
            components, is_interpolated = (part.nodal or part).components, True
            parts.append(Part(part.name, blocks[-1].shape[0], points, components, **frames))
        elif own or any(readings.part is None for readings in groups):
            parts.append(replace(part, entries=None))  # type: ignore[arg-type]
            blocks.append(identity[part.entries])
    if not is_interpolated:
        return space, None
    return Space(parts, space.is_anonymous), scipy.sparse.vstack(blocks, format="csr")


def _free_points(groups: Sequence[Readings], part: Part) -> np.ndarray | None:
    """Return the distinct points in the file's order, unless they are just the field's nodes."""
    field = part.nodal or part
    if not groups or field.mesh is None or field.points is None:
        return None
    if any(len(readings.axes) < field.points.shape[1] for readings in groups):
        return None
    given = np.concatenate([readings.keys["point"] for readings in groups])
    points = given[np.sort(np.unique(given, axis=0, return_index=True)[1])]
    unit = groups[0].key_units.get("point", "")
    for factor in _factors(unit) if part.nodal is None else ():
        found, wanted = nearest(factor * points, field.points)
        if np.array_equal(np.sort(found), np.arange(wanted.max() + 1)):
            return None
    if field.nodes_of_cells is None:
        return None
    require_same_unit(points, unit, field.points, groups[0].path)
    return points


class _Entries:
    """The entries that some readings may belong to, in the order of the flat vector."""

    def __init__(self, readings: Readings, space: Space) -> None:
        self._readings, self._keys = readings, readings.keys
        self._parts = list(space) if readings.part is None else [space[readings.part.name]]
        entries = np.concatenate([part.entries for part in self._parts])
        self._order = np.argsort(entries)
        self._entries = entries[self._order]
        self._counters = {k: self._each([_counter(p, k) for p in self._parts]) for k in _COUNTERS}

    def assign(self, spread: bool) -> _Pair:
        """Return which reading goes to which entry of the space."""
        readings, size = self._readings, len(self._entries)
        keys = self._times(), *map(self._counted, ("step", "experiment", "component"))
        pairs = [pair for pair in keys if pair is not None]
        pairs += [where] if (where := self._points() or self._labels(bool(pairs))) else []
        count = len(readings.values)
        if not pairs and count not in (size, 1 if spread else size):
            return self._by_lines(spread)
        joined = np.column_stack([*map(np.concatenate, pairs), np.zeros(count + size, np.int64)])
        given, wanted = np.split(np.unique(joined, axis=0, return_inverse=True)[1], [count])
        have, need = (np.bincount(n, minlength=count + size) for n in (given, wanted))
        wrong = (have != need) & (have > spread) | (need == 0)
        if (rows := np.flatnonzero(wrong[given])).size:
            raise self._miscounted(np.flatnonzero(given == given[rows[0]]), need[given[rows[0]]])
        by_group, entries = np.argsort(given, kind="stable"), np.argsort(wanted, kind="stable")
        group = wanted[entries]
        ranks = np.minimum(np.arange(size) - (np.cumsum(need) - need)[group], have[group] - 1)
        chosen = ranks >= 0
        rows = by_group[((np.cumsum(have) - have)[group] + ranks)[chosen]]
        self._require_one_time(rows, group[chosen])
        return rows, self._entries[entries[chosen]]

    def _by_lines(self, is_noise: bool) -> _Pair:
        """A lone column shows its empty cells as empty lines."""
        lines, size = self._readings.lines, len(self._entries)
        if lines[-1] - lines[0] + 1 == size and 2 * len(lines) > size + 1 and np.diff(lines).all():
            return np.arange(len(lines)), self._entries[lines - lines[0]]
        raise InputError(
            f"There are {len(lines)} {'noise values' if is_noise else 'observations'} in "
            f"{self._readings.path}, and the model has {size} outputs. Give one value for each, "
            "in the model's order, or add columns with the sensors' coordinates."
        )

    def _miscounted(self, rows: np.ndarray, need: int) -> InputError:
        if not need:
            return self._readings.error(rows[0], "the model has no such output. Remove the row.")
        remedy = "Give one value for each output, and average repeated measurements"
        if need > 1:
            counted = (key for key in _COUNTERS if key != "sensor" and self._counters[key].any())
            keys = ["part"] * (len(self._parts) > 1) + [k.replace("step", "time") for k in counted]
            lacking = " and ".join(key for key in keys if key not in self._keys) or "sensor"
            remedy = f"Add a column for the {lacking}, or give all in the model's order"
        lines = ", ".join(map(str, dict.fromkeys(self._readings.lines[rows[:4]].tolist())))
        return InputError(
            f"{self._readings.path} has {len(rows)} value(s) at a place where the model has "
            f"{need} (line {lines}). {remedy}."
        )

    def _require_one_time(self, rows: np.ndarray, group: np.ndarray) -> None:
        times = self._keys.get("time")
        if times is not None and all(part.times is None for part in self._parts):
            differ = (np.diff(group) == 0) & (times[rows][1:] != times[rows][:-1])
            if differ.any() and len(set(group)) > 1:
                row = rows[1 + np.argmax(differ)]
                raise self._readings.error(row, "a second time, and the model has only one.")

    def _each(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays)[self._order]

    def _times(self) -> _Pair | None:
        known = [part.times for part in self._parts if part.times is not None]
        if "time" not in self._keys or not known:
            return None
        times = [np.full(1, np.nan) if p.times is None else p.times for p in self._parts]
        each = self._each([t[_counter(p, "step")] for t, p in zip(times, self._parts, strict=True)])
        timed, numbers = np.isfinite(each), np.full(len(each), -1)
        found, numbers[timed] = self._matched(
            "time", self._keys["time"][:, None], each[timed, None]
        )
        return found, numbers

    def _points(self) -> _Pair | None:
        if "point" not in self._keys:
            return None
        if any(part.points is None for part in self._parts):
            if len(self._parts) > 1 and any(part.points is not None for part in self._parts):
                raise InputError(f"{self._readings.path} does not say {self._which_part}")
            if len(self._entries) > self._parts[0].frames:
                logger.warning(
                    "The model has no coordinates to match those in %s.", self._readings.path
                )
            return None
        axes = self._readings.axes
        points = self._each([np.asarray(part.coordinates)[:, axes] for part in self._parts])
        return self._matched("point", self._keys["point"], points)

    @property
    def _which_part(self) -> str:
        names = ", ".join(part.name for part in self._parts)
        return f"which output its values are. Call each column of values one of: {names}."

    def _matched(self, key: str, given: np.ndarray, wanted: np.ndarray) -> _Pair:
        """Match the numbers as they stand, or else in SI units."""
        readings, unit = self._readings, self._readings.key_units.get(key, "")
        tried = [nearest(factor * given, wanted) for factor in _factors(unit)]
        fits = [pair for pair in tried if pair[0].min() >= 0]
        fits = [pair for pair in fits if len(set(pair[0])) == max(len(set(f)) for f, _ in fits)]
        if len(fits) > 1 and not np.array_equal(fits[0][0], fits[1][0]):
            raise InputError(
                f"The {key}s in {readings.path} fit the model's both in {unit} and in SI units. "
                "Give them in the model's unit, without naming it."
            )
        if fits:
            return fits[0]
        row = int(np.argmin(max((found for found, _ in tried), key=lambda f: (f >= 0).sum())))
        closest = wanted[np.square(wanted - given[row]).sum(axis=1).argmin()]
        ours, theirs = (", ".join(f"{x:.10g}" for x in at) for at in (given[row], closest))
        if key == "time":
            cause = f"the model has no output at the time {ours}. The nearest is {theirs}."
        else:
            cause = f"these are not the model's sensors. The nearest to ({ours}) is ({theirs})."
        if len(self._parts) > 1 and any(part.is_field for part in self._parts):
            raise readings.error(row, f"{cause} For other points, say {self._which_part}")
        raise readings.error(row, f"{cause} Correct the row or remove it.")

    def _counted(self, key: str) -> _Pair | None:
        if key not in self._keys or (key == "step" and "time" in self._keys):
            return None
        labels, counter = np.char.lower(self._keys[key].astype(str)), self._counters[key]
        if not counter.any():
            return None
        if key == "component" and set(labels) <= _AXES.keys():
            axes = np.array([_AXES[label] for label in labels])
            if len(set(axes)) == counter.max() + 1:  # A vertical section may have x and z.
                axes = np.unique(axes, return_inverse=True)[1]
            return axes, counter
        return positions(labels, counter.max() + 1, f"{key}s", str(self._readings.path)), counter

    def _by_names(self, given: list[tuple[str, np.ndarray]]) -> _Pair | None:
        """Place by the model's own names of its sensors, or by the numbers in those names."""
        names = list(dict.fromkeys(name for part in self._parts for name in part.labels or ()))
        place_of = {name: number for number, name in enumerate(names)}
        places = [np.array([place_of[name] for name in p.labels or ()]) for p in self._parts]
        each = self._each(
            [own[_counter(p, "sensor")] for own, p in zip(places, self._parts, strict=True)]
        )
        known, numbers = (
            {name.lower() for name in names},
            label_numbers(np.array([re.sub(r"^\D+", "", name) for name in names])),
        )
        telling = [
            (own, label_numbers(own))
            for role, own in given
            if role != "index" or not own[0].isdecimal()
        ]
        for labels, _ in telling:
            if not known.isdisjoint(np.char.lower(labels).tolist()):
                return _named(self._readings, labels, names), each
        for _, own in telling:
            if (
                own is not None
                and numbers is not None
                and len(set(numbers)) == len(names)
                and np.isin(own, numbers).all()
            ):
                return (own[:, None] == numbers).argmax(axis=1), each
        if telling and all(own is None for _, own in telling):
            return _named(self._readings, telling[0][0], names), each
        return None

    def _labels(self, has_other_keys: bool) -> _Pair | None:
        """Place by the names that the model knows, or else by numbers, or else by other names."""
        given = [(role, self._keys[role]) for role in LABELS if role in self._keys]
        sensors, flat = self._counters["sensor"], np.arange(len(self._entries))
        if all(part.labels for part in self._parts) and (named := self._by_names(given)):
            return named
        given.sort(key=lambda pair: label_numbers(pair[1]) is None)
        for role, labels in given:
            distinct = len(set(labels))
            is_flat = not has_other_keys and (distinct == len(flat) or len(self._parts) > 1)
            counter = flat if is_flat else sensors
            if role == "index" and distinct != counter.max() + 1:
                continue  # It numbers the rows that are left.
            if role == "name" and len(labels) == distinct > counter.max() + 1:
                continue
            if not all(labels):
                raise self._readings.error(int(np.argmin(labels != "")), "the sensor has no name.")
            if len(self._parts) > 1 and not is_flat:
                raise InputError(f"{self._readings.path} does not say {self._which_part}")
            return positions(
                labels, counter.max() + 1, "sensors", str(self._readings.path)
            ), counter
        return None


_COUNTERS = "experiment", "step", "sensor", "component"


def _shape(part: Part) -> tuple[int, int, int, int]:
    steps = part.frames // part.experiments
    return part.experiments, steps, part.size // part.frames // part.components, part.components


def _counter(part: Part, key: str) -> np.ndarray:
    return np.indices(_shape(part))[_COUNTERS.index(key)].ravel()


def _factors(unit: str) -> list[float]:
    return list(dict.fromkeys([1.0, units.factor(unit) or 1.0]))


def _named(readings: Readings, labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the place of each label among `names`, in any letter case."""
    places = {name.lower(): n for n, name in enumerate(names)} | {m: n for n, m in enumerate(names)}
    found = np.array([places.get(name, places.get(name.lower(), -1)) for name in labels.tolist()])
    if found.min() < 0:
        listed = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
        row = int(np.argmin(found))
        raise readings.error(row, f"there is no sensor {str(labels[row])!r}. There are: {listed}.")
    return found
