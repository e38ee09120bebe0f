"""Observations and their noise: one value for each sensor, from an array or a user's file."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data.readers.arrays import is_table, open_arrays
from dinokit.data.readers.columns import (
    AXES,
    column_names,
    counts_rows,
    is_label,
    is_remark,
    numbered,
)
from dinokit.data.readers.matching import match_points
from dinokit.data.readers.tables import Table
from dinokit.data.support.errors import InputError

_VALUE_NAMES = ("observations", "observation", "observed", "obs", "value", "values")
_VALUE_NAMES_TOO = ("measurement", "measured", "reading", "data", "outputs", "output")
_NOISE_NAMES = ("noise", "sigma", "std", "sd", "stddev", "noise_std", "uncertainty")
_OBSERVATION_NAMES = (*_VALUE_NAMES, *_VALUE_NAMES_TOO)


def checked_observations(values: ArrayLike, size: int | None, source: str = "") -> np.ndarray:
    """Return `size` finite observations as a vector. `source` says where they came from."""
    vector = _vector(values, f"observations{source}")
    if size is not None and len(vector) != size:
        raise InputError(
            f"There are {len(vector)} observations{source}, and the model has {size} outputs. "
            "Give one value for each sensor, in the model's order."
        )
    if not (finite := np.isfinite(vector)).all():
        place = int(np.argmin(finite))
        raise InputError(
            f"Observation {place + 1} of {len(vector)}{source} is {_spelt(vector[place])}, and "
            "must be finite. To pass over a sensor, give it any value and a very large noise."
        )
    return vector


def checked_noise(values: ArrayLike, size: int, source: str = "") -> np.ndarray:
    """Return `size` positive standard deviations, from one number or from that many."""
    vector = _vector(values, f"noise values{source}")
    if len(vector) not in (1, size):
        raise InputError(
            f"There are {len(vector)} noise values{source} for {size} observations. Give one "
            "standard deviation, with a decimal point, or one for each sensor."
        )
    if not (usable := np.isfinite(vector) & (vector > 0)).all():
        place = int(np.argmin(usable))
        which = f" of sensor {place + 1} of {size}" if len(vector) > 1 else ""
        raise InputError(
            f"The noise{which}{source} is {_spelt(vector[place])}. It is a standard deviation, "
            "and must be positive and finite."
        )
    return np.broadcast_to(vector, size).copy()


def read_observations(
    path: str | os.PathLike[str],
    size: int | None = None,
    *,
    sensors: np.ndarray | None = None,
    column: str | None = None,
) -> np.ndarray:
    """Read a bare column or row, a table with a header, or a `.npy`, `.npz` or HDF5 file.

    A table's rows may come in any order if it has the coordinates of `sensors` as x, y and z, or a
    column that numbers them. `column` names the column or array to read.
    """
    names = _OBSERVATION_NAMES if column is None else (column.strip().lower(),)
    values = _read(Path(path), names, size, sensors, guess=column is None)
    return checked_observations(values, size, f" in {path}")


def read_noise(
    path: str | os.PathLike[str],
    size: int,
    *,
    sensors: np.ndarray | None = None,
    beside_observations: bool = False,
) -> np.ndarray:
    """Read standard deviations as `read_observations` reads values.

    In the file of the observations they must have a name, such as noise or sigma.
    """
    values = _read(Path(path), _NOISE_NAMES, size, sensors, guess=not beside_observations)
    return checked_noise(values, size, f" in {path}")


def _read(
    path: Path, known: tuple[str, ...], size: int | None, sensors: np.ndarray | None, *, guess: bool
) -> np.ndarray:
    """Read what has one of the `known` names or else, with `guess`, the only values there are."""
    if not is_table(path):
        with open_arrays(path) as arrays:
            return arrays.pick(*known, *(arrays.lone_name() if guess else []))[:]
    names = column_names(text := Table(path))
    chosen = [name for name in known if name in names][:1]
    if not chosen and guess:
        is_line = sensors is not None and sensors.shape[1] == 1  # Then y may be the value.
        skipped = (*AXES[: 1 if is_line else 3], *(() if known is _NOISE_NAMES else _NOISE_NAMES))
        chosen = [n for n in names if not (is_label(n) or is_remark(n) or n in skipped)]
    if len(chosen) == 1 and names.count(chosen[0]) == 1:
        if chosen[0].startswith("var") and known is _NOISE_NAMES:
            raise InputError(f"{path} has variances. Give their square roots, in a column noise.")
        values = text.numbers(chosen)[:, 0]
        return values[_row_order(text, [n for n in names if n != chosen[0]], len(values), sensors)]
    if guess and not names:
        return _bare(path, text.numbers(), size)
    if guess and chosen and len(table := text.numbers(numbered(chosen, size))) == 1:
        return table[0]  # A column for each sensor.
    if not names and known is not _NOISE_NAMES and (table := text.numbers(known)).shape[1] == 1:
        return table[:, 0]
    remedy = "Call one noise" if known is _NOISE_NAMES else "Choose one with --column"
    found = f"Its columns are {', '.join(map(repr, names))}" if names else "It names no columns"
    raise InputError(f"{path} has no single column named {known[0]!r}. {found}. {remedy}.")


def _bare(path: Path, table: np.ndarray, size: int | None) -> np.ndarray:
    """Read one row or one column, which another that counts the sensors may go with."""
    for lines in (table, table.T):
        if len(lines) == 1:
            return lines[0]
        if len(lines) == 2 and counts_rows(lines[0]) and table.size != size:
            return lines[1]
    raise InputError(
        f"{path} has {len(table)} rows of {table.shape[1]} numbers, and must have one value for "
        "each sensor. Give one column or one row, with a point for decimals, or a header that "
        "calls one column value."
    )


def _row_order(
    text: Table, names: list[str], count: int, sensors: np.ndarray | None
) -> np.ndarray | slice:
    """Return the row of each sensor, by its coordinates or else by its number."""
    if sensors is not None and count == len(sensors):
        axes = list(AXES[: sensors.shape[1]])
        if all(names.count(axis) == 1 for axis in axes):
            if (order := match_points(text.numbers(axes), sensors)) is None:
                raise InputError(
                    f"The columns {', '.join(axes)} of {text.path} are not the model's sensors, "
                    f"of which the first is at {sensors[0].round(6).tolist()}. Correct them, or "
                    "leave them out and give the rows in the model's order."
                )
            return order
    for name in names:
        if is_label(name) and names.count(name) == 1:
            try:
                numbers = text.numbers([name])[:, 0]
            except InputError:
                continue  # The labels are words.
            if counts_rows(np.sort(numbers)):
                return np.argsort(numbers)
    return slice(None)


def _vector(values: ArrayLike, what: str) -> np.ndarray:
    try:
        array = np.asarray(np.ma.filled(np.ma.asarray(values).astype(np.float64), np.nan))
    except TypeError, ValueError:
        raise InputError(f"The {what} must be numbers, not {values!r:.60}.") from None
    if array.size == 0 or array.squeeze().ndim > 1:
        raise InputError(f"The {what} have the shape {array.shape}. Give one row or one column.")
    return array.ravel()


def _spelt(number: float) -> str:
    return "NaN" if np.isnan(number) else f"{number:g}"
