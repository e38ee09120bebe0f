"""Turning hippyflow's folders and plain array files into datasets."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dinokit.data.description import Description
from dinokit.data.readers.arrays import Arrays, given_arrays, open_arrays
from dinokit.data.readers.hippyflow import hippyflow_source
from dinokit.data.readers.sources import Source, finite, shaped
from dinokit.data.store.dataset import Dataset, open_dataset
from dinokit.data.store.header import HEADER_NAME, Header, write_header
from dinokit.data.store.lazy import row_slices
from dinokit.data.store.shards import ShardWriter
from dinokit.data.support.errors import InputError
from dinokit.data.support.files import PARTIAL, require_own_folder
from dinokit.data.support.progress import Progress, no_progress
from dinokit.data.support.settings import Settings


class ImportSettings(Settings):
    """The names of the arrays in a plain file, and how to store the Jacobians."""

    parameters: str = "parameters"
    outputs: str = "outputs"
    jacobians: str = "jacobians"
    """Need not exist under its default name."""
    parameter_coordinates: str = "parameter_coordinates"
    """Need not exist under its default name."""
    jacobian_dtype: Literal["float32", "float64"] = "float32"


def import_dataset(
    source: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    settings: ImportSettings | None = None,
    progress: Progress = no_progress,
) -> Dataset:
    """Copy samples into a new dataset, which appears whole or not at all.

    `source` is a folder that hippyflow wrote, an `.npz` or HDF5 file, or a mapping of arrays.
    Plain arrays are (N, dM), (N, dQ) and, if present, (N, dQ, dM).
    """
    settings, out = settings or ImportSettings(), Path(out)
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
    def get(key: str, *shape: int | str, read: Any = shaped) -> Any:
        remedy = f"Name the right one with --set {key}=NAME."
        return read(arrays, getattr(settings, key), *shape, remedy=remedy)

    def is_given(key: str) -> bool:
        return getattr(settings, key) != key or arrays.find(key) is not None

    parameters = get("parameters", "N", "dM")
    count, size = parameters.shape
    outputs = get("outputs", count, "dQ")
    jacobians, nodes = None, None
    if is_given("jacobians"):
        jacobians = get("jacobians", count, outputs.shape[1], size)
    elif unused := [name for name, shape in arrays.shapes.items() if len(shape) == 3]:
        raise InputError(
            f"{arrays.path} has no array named 'jacobians'. If {unused[0]!r} holds them, add "
            f"--set jacobians={unused[0]}. If not, save the file without it."
        )
    if is_given("parameter_coordinates"):
        nodes = get("parameter_coordinates", size, "dimension", read=finite)
    return Source(parameters, outputs, jacobians, Description(nodes))
