"""Turning hippyflow's folders and plain array files into datasets."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dinokit.data.description import Description
from dinokit.data.readers.arrays import Arrays, given_arrays, open_arrays
from dinokit.data.readers.grids import Grids
from dinokit.data.readers.hippyflow import hippyflow_source
from dinokit.data.readers.selections import Selection, selections
from dinokit.data.readers.sources import Source, finite, shaped
from dinokit.data.space import Space
from dinokit.data.store.dataset import Dataset, open_dataset
from dinokit.data.store.header import HEADER_NAME, Header, write_header
from dinokit.data.store.lazy import LazyArray, row_slices
from dinokit.data.store.shards import ShardWriter
from dinokit.data.support.errors import InputError
from dinokit.data.support.files import PARTIAL, require_own_folder
from dinokit.data.support.limits import LARGEST, require_at_most
from dinokit.data.support.progress import Progress, no_progress
from dinokit.data.support.settings import Settings


class ImportSettings(Settings):
    """The names of the arrays in a plain file, what their axes are, and how to store Jacobians.

    >>> ImportSettings(parameters="u[:, 0]", outputs="u[:, 1:]", output_axes="ntx").jacobians
    'jacobians'
    """

    parameters: str = "parameters"
    """An array, a piece such as `u[:, 0]`, or several with commas between them."""
    outputs: str = "outputs"
    """The same for the outputs."""
    jacobians: str = "jacobians"
    """Need not exist under its default name. "none" reads none."""
    parameter_coordinates: str = "parameter_coordinates"
    """The array of nodes (dM, dimension). Need not exist under its default name."""
    output_coordinates: str = "output_coordinates"
    """The same for the outputs' nodes or sensors."""
    parameter_axes: str | None = None
    """A letter for each axis of the arrays, as in "ncxy": n for samples, c for channels, t for
    time, x, y and z, and "-" for plain numbers. Left out, the coordinates and shapes tell."""
    output_axes: str | None = None
    """The same for the outputs."""
    jacobian_dtype: Literal["float32", "float64"] = "float32"
    """The precision in which Jacobians are stored."""


def import_dataset(
    source: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    settings: ImportSettings | None = None,
    progress: Progress = no_progress,
    **changes: Any,
) -> Dataset:
    """Copy samples into a new dataset, which appears whole or not at all.

    Arrays are flat, (N, dM) and (N, dQ), or grids such as (N, H, W) and (N, C, H, W), which become
    parts with coordinates. Jacobians, if there are any, are (N, dQ, dM).

    - `source`: a folder that hippyflow wrote, an `.npz`, HDF5 or MATLAB file, or a mapping.
    - `out`: a new or empty folder.
    - `settings`: the names and axes of the arrays.
    - `progress`: called with a label, the samples done and their total.
    - `changes`: any of the settings, as keywords.

        >>> a = np.random.default_rng(0).random((10, 16, 16))
        >>> data = import_dataset({"a": a, "u": a.cumsum(1)}, "grids", parameters="a", outputs="u")
        >>> len(data), data.description.outputs
        (10, Space([<Part u: a field of 256 values>]))
    """
    settings, out = (settings or ImportSettings()).replace(**changes), Path(out)
    require_own_folder(out, HEADER_NAME, "dataset")
    if (out / HEADER_NAME).exists():
        raise InputError(f"{out} already holds a dataset. Give a new or empty folder.")
    with contextlib.ExitStack() as stack:
        path = Path("arrays" if isinstance(source, Mapping) else source)
        if isinstance(source, Mapping):
            found = _plain(given_arrays(source), settings)
        elif path.is_dir():
            found = hippyflow_source(path, stack)
        else:
            found = _plain(stack.enter_context(open_arrays(path)), settings)
        origin = {"imported_from": path.name, "jacobian_dtype": settings.jacobian_dtype}
        header = Header(origin, found.description, found.input_basis, found.output_basis)
        out.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in out.glob(f".import*{PARTIAL}"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=".import", suffix=PARTIAL, dir=out))
        stack.callback(shutil.rmtree, staging)
        try:
            with ShardWriter(staging, header.fingerprint) as writer:
                _copy_samples(found, path, writer, settings.jacobian_dtype, progress)
        except MemoryError as error:
            raise InputError(
                f"A sample of {path} takes more memory than this job has ({error}). Check the "
                "shapes of its arrays, or give the job more."
            ) from error
        for shard in staging.iterdir():
            shard.rename(out / shard.name)
        write_header(out, header)
    return open_dataset(out)


def _copy_samples(
    source: Source, path: Path, writer: ShardWriter, jacobian_dtype: str, progress: Progress
) -> None:
    arrays = {"parameters": source.parameters, "outputs": source.outputs}
    arrays |= {} if source.jacobians is None else {"jacobians": source.jacobians}
    count = len(source.parameters)
    for rows in row_slices(count, sum(array.row_bytes for array in arrays.values())):
        with np.errstate(over="ignore", invalid="ignore"):  # The checks below name the sample.
            blocks = {name: array[rows] for name, array in arrays.items()}
            for name, block in blocks.items():
                if (place := _first_not_finite(block)) is not None:
                    raise InputError(
                        f"The {name} of sample {rows.start + place} in {path} hold NaN or "
                        "infinity. Remove that sample."
                    )
            if "jacobians" in blocks:
                blocks["jacobians"] = blocks["jacobians"].astype(jacobian_dtype, copy=False)
                if (place := _first_not_finite(blocks["jacobians"])) is not None:
                    raise InputError(
                        f"The jacobians of sample {rows.start + place} in {path} are too large "
                        "for float32. Add --set jacobian_dtype=float64."
                    )
        for place, index in enumerate(range(count)[rows]):
            writer.add(index, {name: block[place] for name, block in blocks.items()})
        progress("Importing", min(rows.stop, count), count)


def _first_not_finite(block: np.ndarray) -> int | None:
    good = np.isfinite(block).all(axis=tuple(range(1, block.ndim)))
    return None if good.all() else int(np.argmin(good))


def _plain(arrays: Arrays, settings: ImportSettings) -> Source:
    sides = {
        side: selections(
            arrays, getattr(settings, f"{side}s"), getattr(settings, f"{side}_axes"), f"{side}s"
        )
        for side in ("parameter", "output")
    }
    used = [*sides["parameter"], *sides["output"]]
    grids, count = Grids(arrays, used), used[0].shape[0]
    for own in used:
        if own.shape[0] != count:
            raise InputError(
                f"{own.name} in {arrays.path} has the shape {own.shape}, and must be ({count}, "
                f"dQ) or another with {count} samples, as {used[0].name} has. If the samples lie "
                "along another axis, say so as in --set parameter_axes=xyn --set output_axes=xyn."
            )
    require_at_most(count, LARGEST.samples, "samples")
    inputs, outputs = (_space(arrays, settings, side, own, grids) for side, own in sides.items())
    m, q = (_joined(chosen, count) for chosen in sides.values())
    about = Description(parameters=inputs, outputs=outputs)
    return Source(m, q, _jacobians(arrays, settings, used, m, q), about)


def _space(
    arrays: Arrays,
    settings: ImportSettings,
    side: str,
    chosen: list[Selection],
    grids: Grids,
) -> Space | None:
    """Return what a side's entries are. One flat array stays unnamed: it may mix units."""
    key, size = f"{side}_coordinates", sum(math.prod(own.shape[1:]) for own in chosen)
    name, points = getattr(settings, key), None
    if name != key or arrays.find(key) is not None:
        shape = arrays.pick(name, remedy=f"Name the right one with --set {key}=NAME.").shape
        points = finite(arrays, name, *shape)
        points = points.reshape(-1, 1 if points.ndim == 1 or shape == (1, size) else shape[-1])
    if (
        points is not None
        and len(points) == size
        and len(chosen) == 1
        and not chosen[0].letters.strip("-")
    ):
        return getattr(Description(points, output_coordinates=points), f"{side}s")
    count = None if points is None else len(points)
    named = [grids.named(own, count, f"{side}_axes") for own in chosen]
    if points is not None and count not in [own.points for own in named]:
        raise InputError(
            f"{name} in {arrays.path} has the shape {shape}, and must be ({size}, dimension)."
        )
    is_flat = len(named) == 1 and not named[0].letters.strip("-")
    return None if is_flat else grids.space(named, points)


def _joined(chosen: list[Selection], count: int) -> LazyArray:
    size = sum(math.prod(own.shape[1:]) for own in chosen)
    return LazyArray(
        (count, size),
        np.dtype(np.float64),
        lambda rows: np.hstack([own.read(rows) for own in chosen]),
    )


def _jacobians(
    arrays: Arrays, settings: ImportSettings, used: list[Selection], m: LazyArray, q: LazyArray
) -> LazyArray | None:
    shape = (len(m), q.shape[1], m.shape[1])
    if settings.jacobians == "none":
        return None
    if settings.jacobians != "jacobians" or arrays.find("jacobians") is not None:
        remedy = "Name the right one with --set jacobians=NAME."
        stored = arrays.pick(settings.jacobians, remedy=remedy)
        if len(used) == 2 and stored.shape == used[1].shape + used[0].shape[1:]:
            return LazyArray(shape, stored.dtype, lambda rows: stored[rows].reshape(-1, *shape[1:]))
        return shaped(arrays, settings.jacobians, *shape)
    are_flat = all(len(own.lengths) == 1 and "x" not in own.letters for own in used)
    for name, own in arrays.shapes.items():
        is_like = (are_flat and len(own) == 3) or (
            len(own) > 2 and math.prod(own) == math.prod(shape)
        )
        if is_like and name not in [selection.name for selection in used]:
            raise InputError(
                f"{arrays.path} has no array named 'jacobians'. If {name!r} holds them, add "
                f"--set jacobians={name}. If not, add --set jacobians=none."
            )
    return None
