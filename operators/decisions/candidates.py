"""The places where a sensor may stand, and what it reads there."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from dinokit.data import InputError, Noise, Part, Space, read_observations
from dinokit.data.noise import spelt_noise
from dinokit.data.readers.points import read_points
from dinokit.data.readers.tables import Table


@dataclass(frozen=True, eq=False)
class Sites:
    """Sensors, each with equally many rows of `readings`. Zeros fill up those with fewer."""

    places: np.ndarray
    """A point in each row or, for outputs that have none, the output's number."""
    readings: scipy.sparse.csr_array
    """From the outputs to what the sensors read, in standard deviations of their noise."""

    def __len__(self) -> int:
        return len(self.places)

    def take(self, numbers: Sequence[int] | np.ndarray) -> Sites:
        """Return some of the sensors."""
        rows = np.arange(self.readings.shape[0]).reshape(len(self), -1)[numbers]
        return Sites(self.places[numbers], self.readings[rows.ravel()])


def find_sites(
    outputs: Space, names: Sequence[str] | None, noise: Any, candidates: Any, existing: Any
) -> tuple[Sites, int]:
    """Return the sensors that exist and then the other candidates, and the number that exist."""
    parts = _parts_read(outputs, names, has_candidates=candidates is not None)
    located = [part for part in parts if (part.nodal or part).points is not None]
    if 0 < len(located) < len(parts):
        raise InputError("Some of these `parts` lie at points and others do not. Name one kind.")
    if located:
        fixed = [part.points for part in parts if not _can_interpolate(part)]
        own = np.vstack(fixed or [(parts[0].nodal or parts[0]).points])  # type: ignore[arg-type]
    else:
        own = np.sort(np.concatenate([part.entries for part in parts]))[:, None]
    free = own if candidates is None else _read(candidates, "candidates", own, bool(located))
    taken = (
        own[:0] if existing is None else _read(existing, "sensors that exist", own, bool(located))
    )
    free = free[np.sort(np.unique(free, axis=0, return_index=True)[1])]
    places = np.vstack([taken, free[_find(free, taken, own) < 0]])
    deviations = _deviations(noise, outputs, parts)
    blocks = [_readings(part, places, deviations, outputs.size) for part in parts]
    sites = np.concatenate([np.arange(b.shape[0]) // (b.shape[0] // len(places)) for b in blocks])
    readings = scipy.sparse.vstack(blocks, format="csr")[np.argsort(sites, kind="stable")]
    if not (read := abs(readings).sum(axis=1).reshape(len(places), -1).any(axis=1)).all():
        raise InputError(
            f"The model has no output at {places[read.argmin()].tolist()}. Choose among its own "
            "sensors, or use a model whose output is the whole state."
        )
    return Sites(places if located else places[:, 0], readings), len(taken)


def _can_interpolate(part: Part) -> bool:
    return (part.nodal or part).nodes_of_cells is not None


def _parts_read(outputs: Space, names: Sequence[str] | None, *, has_candidates: bool) -> list[Part]:
    if names:
        return [outputs[name] for name in dict.fromkeys(names)]
    fields = [part for part in outputs if _can_interpolate(part)]
    sensors = [part for part in outputs if part.points is not None and part not in fields]
    return (fields or sensors if has_candidates else sensors or fields) or list(outputs)


def _read(given: Any, what: str, own: np.ndarray, are_points: bool) -> np.ndarray:
    if isinstance(given, str | os.PathLike):
        given = (
            read_points(given, own.shape[1], within=own)[0]
            if are_points
            else _numbers_in(Path(given))
        )
    try:
        rows = np.array(given, dtype=np.float64)
    except TypeError, ValueError:
        rows = np.empty(0)
    rows = rows[:, None] if rows.ndim == 1 and own.shape[1] == 1 else rows
    if rows.shape[1:] != own.shape[1:] or not rows.size or not np.isfinite(rows).all():
        form = f"rows of {own.shape[1]} coordinates" if are_points else "numbers of outputs"
        raise InputError(f"The {what} must be finite {form}, and have the shape {rows.shape}.")
    if not are_points and not (known := np.isin(rows, own)).all():
        raise InputError(f"There is no output {rows[~known][0]:g}, among the {what}. Count from 0.")
    return rows if are_points else rows.astype(int)


def _find(places: np.ndarray, among: np.ndarray, every: np.ndarray) -> np.ndarray:
    """Return the row of `among` at each place, or -1. Coordinates may be rounded to five digits."""
    if not len(among):
        return np.full(len(places), -1)
    extent = np.ptp(every, axis=0).max() or np.abs(every).max()
    distances, rows = scipy.spatial.KDTree(among).query(places)
    return np.where(distances <= (0 if every.dtype.kind == "i" else 1e-5 * extent), rows, -1)


def _readings(part: Part, places: np.ndarray, deviations: np.ndarray, size: int) -> Any:
    """Return the matrix to what each place reads of a part, place by place."""
    picks = scipy.sparse.eye_array(size, format="csr")[part.entries]
    if _can_interpolate(part):
        matrix = part.interpolation(places) @ picks
        # A sensor between nodes has the noise of those around it.
        sigma = (abs(matrix) @ deviations) / abs(matrix).sum(axis=1).clip(min=1e-300)
    else:
        own = part.entries[:, None] if part.points is None else part.points
        frames, components = (1, 1) if part.points is None else (part.frames, part.components)
        rows = _find(places, own, own)
        at = np.flatnonzero(rows >= 0)
        matrix = scipy.sparse.csr_array((np.ones(len(at)), (at, rows[at])), (len(places), len(own)))
        matrix = scipy.sparse.kron(matrix, scipy.sparse.eye_array(components))
        matrix = scipy.sparse.kron(scipy.sparse.eye_array(frames), matrix, format="csr") @ picks
        sigma = matrix @ deviations
    matrix = scipy.sparse.diags_array(1 / np.where(sigma > 0, sigma, 1.0)) @ matrix
    frames = 1 if (part.nodal or part).points is None else part.frames
    order = np.arange(matrix.shape[0]).reshape(frames, len(places), -1).transpose(1, 0, 2)
    return scipy.sparse.csr_array(matrix)[order.ravel()]


def _deviations(noise: Any, outputs: Space, parts: Sequence[Part]) -> np.ndarray:
    """Return the noise of each output, from one number, one for each, or one for each part."""
    if isinstance(noise, os.PathLike) or (isinstance(noise, str) and Path(noise).is_file()):
        noise = read_observations(noise, outputs).values
    elif isinstance(noise, str):
        if "%" in noise:
            raise InputError(
                "No values are known yet to take a share of. Give the noise as a number."
            )
        noise = spelt_noise(noise, np.ones(outputs.size), outputs)
    if isinstance(noise, Mapping):
        if missing := [part.name for part in parts if part.name not in noise]:
            raise InputError(f"The noise of the part {missing[0]} is not given. Give each part's.")
        noise = outputs.join(dict.fromkeys(outputs.names, 1.0) | dict(noise))
    if np.ndim(np.squeeze(noise)) == 2:
        raise InputError("Sensors are chosen under independent noise. Give standard deviations.")
    return Noise(noise, outputs.size).deviations


def _numbers_in(path: Path) -> np.ndarray:
    table = Table.read(path, "sensors")
    return table.numbers([c for c in table.columns if c.name == "output"] or table.columns)
