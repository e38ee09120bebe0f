"""Turning hippyflow's folders and plain array files into datasets."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dinokit.data.arrays import open_arrays, pick_array
from dinokit.data.basis import Basis
from dinokit.data.dataset import Dataset, open_dataset
from dinokit.data.description import Description
from dinokit.data.errors import InputError
from dinokit.data.files import PARTIAL, require_own_folder
from dinokit.data.header import HEADER_NAME, Header, write_header
from dinokit.data.progress import Progress, no_progress
from dinokit.data.settings import Settings
from dinokit.data.shards import ShardWriter


class ImportSettings(Settings):
    """The names of the arrays in a plain file, and how to store the Jacobians."""

    parameters: str = "parameters"
    outputs: str = "outputs"
    jacobians: str = "jacobians"
    """Need not exist under its default name."""
    parameter_coordinates: str = "parameter_coordinates"
    """Need not exist under its default name."""
    jacobian_dtype: Literal["float32", "float64"] = "float32"


@dataclass(frozen=True)
class _Source:
    parameters: Any
    outputs: Any
    jacobian: Callable[[int], np.ndarray] | None = None
    """Gives the Jacobian of one sample as it is to be stored."""
    description: Description = field(default_factory=Description)
    input_basis: Basis | None = None
    output_basis: Basis | None = None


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
            found = _plain(source, path, settings)
        elif path.is_dir():
            found = _hippyflow(path, lambda file: stack.enter_context(open_arrays(file)))
        else:
            found = _plain(stack.enter_context(open_arrays(path)), path, settings)
        origin = {"imported_from": path.name, "jacobian_dtype": settings.jacobian_dtype}
        header = Header(origin, found.description, found.input_basis, found.output_basis)
        out.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".import", suffix=PARTIAL, dir=out))
        stack.callback(shutil.rmtree, staging)
        _copy_samples(found, path, staging, header, settings.jacobian_dtype, progress)
        for shard in staging.iterdir():
            shard.rename(out / shard.name)
        write_header(out, header)
    return open_dataset(out)


def _copy_samples(
    source: _Source, path: Path, folder: Path, header: Header, dtype: str, progress: Progress
) -> None:
    count = len(source.parameters)
    with ShardWriter(folder, header.fingerprint) as writer:
        for index in range(count):
            try:
                sample = {
                    "parameters": np.array(source.parameters[index], dtype=np.float64),
                    "outputs": np.array(source.outputs[index], dtype=np.float64),
                }
                if source.jacobian is not None:
                    sample["jacobians"] = np.array(source.jacobian(index), dtype=dtype)
            except OSError as error:
                raise InputError(f"Cannot read sample {index} of {path}: {error}.") from error
            for name, array in sample.items():
                if not np.isfinite(array).all():
                    raise InputError(
                        f"The {name} of sample {index} in {path} hold NaN or infinity. "
                        "Remove that sample."
                    )
            writer.add(index, sample)
            progress("Importing", index + 1, count)


def _require_shape(name: str, array: Any, path: Path, *shape: int | str) -> Any:
    """Return an array that is not empty and has this shape, in which a name is any length."""
    if len(array.shape) != len(shape) or any(
        have == 0 or (isinstance(want, int) and have != want)
        for have, want in zip(array.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise InputError(f"{name} in {path} has the shape {array.shape}, and must be ({wanted}).")
    if np.prod(array.shape[1:], dtype=object) > 2**31:
        raise InputError(f"A row of {name} in {path} has over 2^31 numbers, which is the limit.")
    return array


def _plain(arrays: Mapping[str, Any], path: Path, settings: ImportSettings) -> _Source:
    def get(key: str, *shape: int | str, needed: bool = True) -> Any:
        name = getattr(settings, key)
        try:
            array = pick_array(arrays, path, name)
        except InputError as error:
            if needed or name != key:
                raise InputError(f"{error} Name the right one with --set {key}=NAME.") from None
            return None
        return _require_shape(name, array, path, *shape)

    parameters = get("parameters", "N", "dM")
    count, size = parameters.shape
    outputs = get("outputs", count, "dQ")
    jacobians = get("jacobians", count, outputs.shape[1], size, needed=False)
    if jacobians is None and (unused := [k for k, a in arrays.items() if len(a.shape) == 3]):
        raise InputError(
            f"{path} has no array named 'jacobians'. If {unused[0]!r} holds them, add "
            f"--set jacobians={unused[0]}. If not, save the file without it."
        )
    nodes = get("parameter_coordinates", size, "dimension", needed=False)
    description = Description(None if nodes is None else np.array(nodes, dtype=np.float64))
    jacobian = None if jacobians is None else jacobians.__getitem__
    return _Source(parameters, outputs, jacobian, description)


def _hippyflow(folder: Path, open_file: Callable[[Path], Mapping[str, Any]]) -> _Source:
    if not (folder / "mq_data.npz").is_file():
        raise InputError(
            f"{folder} has no mq_data.npz. Give a folder that hippyflow wrote, or an .npz or "
            "HDF5 file."
        )
    forms = ["JstarPhi_data.npz", "Jsvd_data.npz", "JPsi_data.npz"]
    form = next((name for name in forms if (folder / name).is_file()), None)
    arrays = {**open_file(folder / "mq_data.npz"), **(open_file(folder / form) if form else {})}

    def get(name: str, *shape: int | str) -> Any:
        return _require_shape(name, pick_array(arrays, folder, name), folder, *shape)

    def get_basis(name: str, *shape: int | str) -> np.ndarray:
        vectors = np.array(get(name, *shape), dtype=np.float64)
        if not np.isfinite(vectors).all():
            raise InputError(f"{name} in {folder} holds NaN or infinity.")
        return vectors

    m = get("m_data", "N", "dM")
    count, size = m.shape
    q = get("q_data", count, "dQ")
    outputs = q.shape[1]
    if form is None:
        return _Source(m, q)
    if form == "Jsvd_data.npz":
        sigma = get("sigma_data", count, "r")
        u, v = (
            get(key, count, n, sigma.shape[1]) for key, n in (("U_data", outputs), ("V_data", size))
        )
        return _Source(m, q, lambda i: (u[i] * sigma[i]) @ v[i].T)
    if form == "JPsi_data.npz":
        j_psi = get("JPsi_data", count, outputs, "r")
        psi = get_basis("Psi", size, j_psi.shape[2])
        known = "input_encoder" in arrays
        encoder = get_basis("input_encoder", *psi.shape) if known else np.linalg.pinv(psi).T
        basis = Basis(encoder, psi, np.zeros(size), np.ones(psi.shape[1]))
        return _Source(m, q, j_psi.__getitem__, input_basis=basis)

    transposed = get("JstarPhi_data", count, size, "r")
    rank = transposed.shape[2]
    for key, name in (("Phi", "POD_decoder.npy"), ("shift", "POD_shift.npy")):
        if key not in arrays and (folder / "POD" / name).is_file():
            (arrays[key],) = open_file(folder / "POD" / name).values()
    phi = get_basis("Phi", outputs, rank)
    if rank >= outputs:
        return _Source(m, q, lambda i: phi @ transposed[i].T)
    # hippyflow stores no mass matrix, so the basis is made orthonormal in the Euclidean norm.
    vectors, triangle = np.linalg.qr(phi)
    shift = get_basis("shift", outputs) if "shift" in arrays else np.mean(q, axis=0)
    basis = Basis(vectors, vectors, shift, np.ones(rank))
    return _Source(m, q, lambda i: triangle @ transposed[i].T, output_basis=basis)
