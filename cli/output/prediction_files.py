"""The files that `predict` leaves."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dinokit.cli.output.display import file_size
from dinokit.data import Description, InputError
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.files import PARTIAL, all_or_none, discard, publishing, writing
from dinokit.data.support.progress import Progress
from dinokit.operators.pairing import description_of
from dinokit.operators.prediction import Prediction, predict_in_batches

PREDICTIONS = "predictions.h5"
FILE_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy", ".csv")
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
    about, suffix = description_of(model), out.suffix.lower()
    is_folder = suffix not in FILE_SUFFIXES
    if jacobians and suffix in (".npy", ".csv"):
        raise InputError(f"A {suffix} file holds only the outputs. For Jacobians give .h5 or .npz.")
    if fields and not is_folder:
        raise InputError("ParaView's files need a folder as --out.")
    if fields and about.parameter_coordinates is None and about.output_coordinates is None:
        raise InputError("This model has no coordinates, so ParaView could not draw its fields.")
    is_field = about.output_mass is not None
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
                    _convert(file, out / "outputs.csv")
                if is_field if fields is None else fields:
                    _write_fields(out, rows, file["outputs"], about, progress)
        with publishing(out / PREDICTIONS if is_folder else out) as partial:
            shutil.move(whole, partial)


def _store(
    path: Path, batches: Iterator[Prediction], count: int, about: Description, progress: Progress
) -> None:
    # Through Python's file, since HDF5's own driver cannot close a file after a failed write.
    with path.open("wb+") as stream, h5py.File(stream, "w") as file:
        done = 0
        for batch in batches:
            arrays = {name: part for name, part in batch._asdict().items() if part is not None}
            if done == 0:
                _require_room(path, count * sum(part[0].nbytes for part in arrays.values()))
            for name, part in arrays.items():
                whole = file.require_dataset(name, (count, *part.shape[1:]), part.dtype)
                whole[done : done + len(part)] = part
            progress("Predicting", done := done + len(batch.outputs), count)
        for name in ("parameter_coordinates", "output_coordinates"):
            if (points := getattr(about, name)) is not None:
                file[name] = points


def _require_room(path: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"The results need {file_size(size)}, and the disk has {file_size(free)} free. Give "
            "fewer parameters, or leave the Jacobians out."
        )


def _convert(file: h5py.File, path: Path) -> None:
    with publishing(path) as partial, partial.open("wb") as target:
        if path.suffix.lower() == ".npz":
            arrays: dict[str, Any] = {name: _mapped(array) for name, array in file.items()}
            np.savez(target, **arrays)
        elif path.suffix.lower() == ".npy":
            np.save(target, _mapped(file["outputs"]))
        else:
            outputs = _mapped(file["outputs"])
            header = ",".join(f"q{number}" for number in range(outputs.shape[1]))
            digits = "%.9g" if outputs.dtype == np.float32 else "%.17g"
            np.savetxt(target, outputs, digits, ",", header=header, comments="")


def _mapped(array: h5py.Dataset) -> np.ndarray:
    return np.memmap(array.file.filename, array.dtype, "r", array.id.get_offset(), array.shape)


def _remove_earlier(out: Path) -> None:
    discard(out / "outputs.csv")
    for name in _FIELD_FILES:
        for path in (out / f"{name}.pvd", *out.glob(f"fields/{name}-*.vtu")):
            discard(path)


def _write_fields(
    out: Path, parameters: Any, outputs: Any, about: Description, progress: Progress
) -> None:
    from dinokit.data.store.paraview import FieldWriter, write_series

    sides = ("m", parameters, about.parameter_coordinates), ("q", outputs, about.output_coordinates)
    for name, (symbol, rows, nodes) in zip(_FIELD_FILES, sides, strict=True):
        if nodes is not None:
            writer = FieldWriter(nodes, about)
            files = [out / "fields" / f"{name}-{row:06}.vtu" for row in range(len(rows))]
            for row, file in enumerate(files):
                writer.write(file, {symbol: rows[row]})
                progress(f"Writing {name}", row + 1, len(files))
            write_series(out / f"{name}.pvd", files)
