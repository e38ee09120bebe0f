"""Observations and their noise, from a user's table or array file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data.description import Description
from dinokit.data.noise import Noise, spelt_noise
from dinokit.data.readers import units
from dinokit.data.readers.arrays import is_table
from dinokit.data.readers.layout import Layout
from dinokit.data.readers.observed_arrays import array_tables, covariance_in, flat_table
from dinokit.data.readers.placing import at_given_points, at_named_points, place, undivided
from dinokit.data.readers.points import read_points
from dinokit.data.readers.readings import RELATIVE, Readings
from dinokit.data.readers.tables import Table
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError

type _Path = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Observations:
    """What `read_observations` found. Where an array is wanted, it stands for its `values`.

    >>> _ = Path("heads.csv").write_text("sensor,value\\n2,7.5\\n1,8.1\\n")
    >>> np.asarray(read_observations("heads.csv", 2))
    array([8.1, 7.5])
    """

    values: np.ndarray
    """One for each entry of `space`, and NaN where nothing was observed."""
    noise: Noise | None
    """Their errors, if these were given or the file has them."""
    space: Space
    """The model's outputs or, for points anywhere in a field, its parts at those points."""
    matrix: scipy.sparse.csr_array | None = None
    """The map from the model's outputs to `space`, unless the two are the same."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)


def read_observations(
    path: _Path,
    outputs: Space | int,
    *,
    noise: ArrayLike | _Path | Mapping[str, Any] | None = None,
    sensors: ArrayLike | _Path | None = None,
    column: str | None = None,
) -> Observations:
    """Read measurements from CSV, `.xlsx`, `.npy`, `.npz`, HDF5 or MATLAB, in the model's order.

    Each value goes where its coordinates, sensor, time, experiment, component and part say. An
    empty cell or an omitted row is a missing observation.

    - `path`: the file.
    - `outputs`: the model's `description.outputs`, or their number.
    - `noise`: a standard deviation, one for each value, a covariance matrix, a percentage such as
      `"2%"`, one of these for each part by name, or a file. Left out, it is the file's own column
      `sigma`, if there is one.
    - `sensors`: a file with the sensors' names and coordinates, for observations that have only the
      names. If `outputs` is a number, it may be the coordinates of each.
    - `column`: the column or array with the values, where several could be.

        >>> heads = Space([Part("head", 3, points=np.array([[0.0], [1.0], [2.0]]))])
        >>> _ = Path("heads.csv").write_text("x,head (m),sigma (mm)\\n2,7.5,20\\n0,8.1,10\\n")
        >>> found = read_observations("heads.csv", heads)
        >>> found.values, found.noise.deviations
        (array([8.1, nan, 7.5]), array([0.01,  nan, 0.02]))
    """
    path = Path(path)
    outputs, names = _with_sensors(outputs, sensors)
    layouts = _layouts(path, outputs, names, column=column)
    groups = _at(names, [readings for layout in layouts for readings in layout.values()])
    space, matrix = at_given_points(groups, outputs)
    values, named = place(groups, space)
    if np.isnan(values).all():
        raise InputError(f"{path} has no values: all its cells for them are empty.")
    _require_one_unit(named, space, path)
    source = _noise_file(noise)
    if noise is not None and source is None:
        given = spelt_noise(noise, values, space)
    elif (given := covariance_in(source or path, space, alone=not _is_same(source, path))) is None:
        if source is not None and not source.samefile(path):
            layouts = _layouts(source, space, names, column=None, is_noise=True)
        alone = not _is_same(source, path)
        groups = _at(names, [own for layout in layouts for own in layout.noise(alone=alone)])
        if not groups and source is not None:
            raise layouts[0].no_noise()
        if groups:
            given = _converted(*place(groups, space, spread=True), values, named, source or path)
    known = None if given is None else Noise(given, space.size, missing=np.isnan(values))
    return Observations(values, known, space, matrix)


def _is_same(source: Path | None, path: Path) -> bool:
    return source is None or source.samefile(path)


def _with_sensors(outputs: Space | int, sensors: Any) -> tuple[Space, dict[str, np.ndarray]]:
    """Return the outputs as a space, and the point of each sensor that a file names."""
    space = undivided(outputs) if isinstance(outputs, Space) else Space([Part("q", outputs)], True)
    if isinstance(sensors, str | os.PathLike):
        known = [p.shape[1] for part in space if (p := (part.nodal or part).points) is not None]
        if not known:
            raise InputError(f"The model has no coordinates to match those in {sensors}.")
        places, names = read_points(sensors, known[0])
        if names is None:
            raise InputError(f"{sensors} names no sensors. Give each its own name, in a column.")
        return space, dict(zip(names, places, strict=True))
    if sensors is None or not space.is_anonymous:
        return space, {}
    if len(points := np.asarray(sensors, dtype=np.float64)) != space.size:
        raise InputError(f"There are {len(points)} sensors for {space.size} outputs.")
    return Description(output_coordinates=points).sized(1, 1).outputs, {}


def _layouts(
    path: Path, space: Space, names: Any, *, column: str | None, is_noise: bool = False
) -> list[Layout]:
    if is_table(path):
        table = Table.read(path, "noise" if is_noise else "observations")
        return [Layout(flat_table(table, space), space, column=column, names=names)]
    return [Layout(table, space) for table in array_tables(path, space, column, is_noise)]


def _at(names: dict[str, np.ndarray], groups: list[Readings]) -> list[Readings]:
    return [at_named_points(readings, names) for readings in groups] if names else groups


def _require_one_unit(named: np.ndarray, space: Space, path: Path) -> None:
    for part in space:
        first, *others = sorted(set(named[part.entries]) - {""}) or [""]
        if other := next((u for u in others if units.factor(u, first) not in (1, None)), None):
            raise InputError(
                f"{path} has values of one output in both {first} and {other}. Give all in the "
                "model's unit."
            )


def _noise_file(noise: Any) -> Path | None:
    is_named = isinstance(noise, os.PathLike) or (isinstance(noise, str) and os.path.isfile(noise))  # noqa: PTH113
    if is_named and not Path(noise).is_file():
        raise InputError(f"There is no file {noise}.")
    return Path(noise) if is_named else None


def _converted(
    sigma: np.ndarray, ours: np.ndarray, values: np.ndarray, theirs: np.ndarray, path: Path
) -> np.ndarray:
    """Return standard deviations in the units of their values."""
    observed = ~np.isnan(values)
    for unit, target in set(zip(ours[observed], theirs[observed], strict=True)):
        own = (ours == unit) & (theirs == target)
        if unit == RELATIVE or (unit in _PERCENT and target not in _PERCENT):
            sigma[own] *= np.abs(values[own]) / 100
        elif unit:
            if (factor := units.factor(unit, target)) is None or (not target and factor != 1):
                cause = f"its values in {target}" if target else "its values name no unit"
                raise InputError(
                    f"The noise in {path} is in {unit}, and {cause}. Give both in one unit, and "
                    f"name it in both headings or in neither."
                )
            sigma[own] *= factor
    return sigma


_PERCENT = ("%", "pct", "percent")
