"""The files that `predict` leaves."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dinokit.cli.output.display import file_size
from dinokit.data import Description, InputError, Part, Space
from dinokit.data.model import describe
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.files import PARTIAL, all_or_none, discard, publishing, writing
from dinokit.data.support.progress import Progress
from dinokit.operators.prediction import Prediction, predict_in_batches

PREDICTIONS = "predictions.h5"
FILE_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy", ".csv")
_TABLES = "outputs", "error_bars"
_FIELD_FILES = "parameters", "outputs"


@all_or_none()
def write_predictions(
    out: Path,
    model: Any,
    rows: LazyArray,
    *,
    jacobians: bool,
    fields: bool | None,
    progress: Progress,
) -> None:
    """Write one file or a folder. Results pass through the disk, so they may exceed memory."""
    about, suffix = describe(model), out.suffix.lower()
    is_folder = suffix not in FILE_SUFFIXES
    if jacobians and suffix in (".npy", ".csv"):
        raise InputError(f"A {suffix} file holds only the outputs. For Jacobians give .h5 or .npz.")
    if fields and not is_folder:
        raise InputError("ParaView's files need a folder as --out.")
    if fields and not (_placed(about.parameters) or _placed(about.outputs)):
        raise InputError("This model has no coordinates, so ParaView could not draw its fields.")
    is_field = about.outputs is not None and about.outputs.has_fields
    place = next(folder for folder in (out, *out.absolute().parents) if folder.is_dir())
    with writing(out), tempfile.TemporaryDirectory(PARTIAL, ".", place) as name:
        batches = predict_in_batches(model, rows, jacobians=jacobians)
        _store(whole := Path(name, PREDICTIONS), batches, len(rows), about, progress)
        with h5py.File(whole, "r", locking=False) as file:
            if suffix in (".npz", ".npy", ".csv"):
                _convert(file, out)
                return
            if is_folder:
                _remove_earlier(out)
                if not is_field:
                    for table in set(_TABLES) & set(file):
                        _convert(file, out / f"{table}.csv", table)
                if is_field if fields is None else fields:
                    _write_fields(out, rows, file, about, progress)
        with publishing(out / PREDICTIONS if is_folder else out) as partial:
            shutil.move(whole, partial)


def _store(
    path: Path, batches: Iterator[Prediction], count: int, about: Description, progress: Progress
) -> None:
    with _PatientFile(path, "w+") as stream, h5py.File(stream, "w") as file:
        done = 0
        for batch in batches:
            arrays = {name: part for name, part in batch._asdict().items() if part is not None}
            if done == 0:
                _require_room(path, count * sum(part[0].nbytes for part in arrays.values()))
            for name, part in arrays.items():
                whole = file.require_dataset(name, (count, *part.shape[1:]), part.dtype)
                whole[done : done + len(part)] = part
            if stream.error:
                break
            progress("Predicting", done := done + len(batch.outputs), count)
        for name in ("parameter_coordinates", "output_coordinates"):
            if (points := getattr(about, name)) is not None:
                file[name] = points
    if stream.error:
        raise stream.error


class _PatientFile(io.FileIO):
    """Keeps a failed write's `error` for later, since HDF5 cannot close a file after one."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error.with_traceback(None)
            return size or 0


def _require_room(path: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"The results need {file_size(size)}, and the disk has {file_size(free)} free. Give "
            "fewer parameters, or leave the Jacobians out."
        )


def _convert(file: h5py.File, path: Path, table: str = "outputs") -> None:
    with publishing(path) as partial, partial.open("wb") as target:
        if path.suffix.lower() == ".npz":
            arrays: dict[str, Any] = {name: _mapped(array) for name, array in file.items()}
            np.savez(target, **arrays)
        elif path.suffix.lower() == ".npy":
            np.save(target, _mapped(file["outputs"]))
        else:
            outputs = _mapped(file[table])
            header = ",".join(f"q{number}" for number in range(outputs.shape[1]))
            digits = "%.9g" if outputs.dtype == np.float32 else "%.17g"
            np.savetxt(target, outputs, digits, ",", header=header, comments="")


def _mapped(array: h5py.Dataset) -> np.ndarray:
    return np.memmap(array.file.filename, array.dtype, "r", array.id.get_offset(), array.shape)


def _remove_earlier(out: Path) -> None:
    for table in _TABLES:
        discard(out / f"{table}.csv")
    for name in _FIELD_FILES:
        patterns = f"{name}.pvd", f"{name}-*.pvd", f"fields/{name}-*.*", f"fields/{name}-*/*.vtu"
        for path in [path for pattern in patterns for path in out.glob(pattern)]:
            discard(path)


def _placed(space: Space | None) -> list[Part]:
    return [part for part in space or () if (part.nodal or part).points is not None]


def _write_fields(
    out: Path, parameters: Any, results: h5py.File, about: Description, progress: Progress
) -> None:
    """Write each part as a series over the samples or, if it has times, as a series for each."""
    from dinokit.data.store.paraview import PartWriter, part_path, write_series

    outputs = {"": results["outputs"]}
    outputs |= {"_error_bar": results["error_bars"]} if "error_bars" in results else {}
    sides = ({"": parameters}, about.parameters), (outputs, about.outputs)
    for name, (arrays, space) in zip(_FIELD_FILES, sides, strict=True):
        for part in _placed(space):
            assert space is not None
            writer, series = PartWriter(part), part_path(out / f"{name}.pvd", space, part)
            files = [
                out / "fields" / f"{series.stem}-{row:06}.vtu" for row in range(len(parameters))
            ]
            for row, file in enumerate(files):
                writer.write(
                    file, {part.name + end: a[row][part.entries] for end, a in arrays.items()}
                )
                progress(f"Writing {series.stem}", row + 1, len(files))
            if part.times is None:
                write_series(series, files)
