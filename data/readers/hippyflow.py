"""The samples in a folder that hippyflow wrote, whose Jacobians come in one of three forms."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from dinokit.data.basis import Basis
from dinokit.data.readers.arrays import Arrays, open_arrays
from dinokit.data.readers.sources import Source, finite, shaped
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError


def hippyflow_source(folder: Path, stack: ExitStack) -> Source:
    """Open the folder's files on `stack`, and check their shapes."""
    if not (folder / "mq_data.npz").is_file():
        raise InputError(
            f"{folder} has no mq_data.npz. Give a folder that hippyflow wrote, or an .npz or "
            "HDF5 file."
        )
    values = stack.enter_context(open_arrays(folder / "mq_data.npz"))
    m = shaped(values, "m_data", "N", "dM")
    source = Source(m, shaped(values, "q_data", len(m), "dQ"))
    for name, add_jacobians in _FORMS.items():
        if (folder / name).is_file():
            return add_jacobians(source, stack.enter_context(open_arrays(folder / name)))
    return source


def _in_output_basis(source: Source, arrays: Arrays) -> Source:
    (count, size), outputs = source.parameters.shape, source.outputs.shape[1]
    transposed = shaped(arrays, "JstarPhi_data", count, size, "r")
    rank = transposed.shape[2]

    def of_pod(name: str, file: str, *shape: int) -> np.ndarray | None:
        if name in arrays.shapes:
            return finite(arrays, name, *shape)
        if not (path := arrays.path.parent / "POD" / file).is_file():
            return None
        with open_arrays(path) as pod:
            return finite(pod, "", *shape)

    def times(left: np.ndarray) -> LazyArray:
        shape = (count, len(left), size)
        return LazyArray(shape, left.dtype, lambda rows: left @ transposed[rows].swapaxes(1, 2))

    if (phi := of_pod("Phi", "POD_decoder.npy", outputs, rank)) is None:
        raise InputError(
            f"{arrays.path} has no numeric array named 'Phi', and there is no POD/POD_decoder.npy "
            "beside it. Copy the whole folder that hippyflow wrote."
        )
    if rank >= outputs:
        return replace(source, jacobians=times(phi))
    # hippyflow stores no mass matrix, so the basis is made orthonormal in the Euclidean norm.
    vectors, triangle = np.linalg.qr(phi)
    if (shift := of_pod("shift", "POD_shift.npy", outputs)) is None:
        shift = np.asarray(sum(rows.sum(axis=0) for rows in source.outputs.blocks())) / count
    basis = Basis(vectors, vectors, shift, np.ones(rank))
    return replace(source, jacobians=times(triangle), output_basis=basis)


def _by_singular_values(source: Source, arrays: Arrays) -> Source:
    (count, size), outputs = source.parameters.shape, source.outputs.shape[1]
    sigma = shaped(arrays, "sigma_data", count, "r")
    u = shaped(arrays, "U_data", count, outputs, sigma.shape[1])
    v = shaped(arrays, "V_data", count, size, sigma.shape[1])

    def multiply(rows: np.ndarray) -> np.ndarray:
        return (u[rows] * sigma[rows][:, None]) @ v[rows].swapaxes(1, 2)

    return replace(source, jacobians=LazyArray((count, outputs, size), u.dtype, multiply))


def _in_input_basis(source: Source, arrays: Arrays) -> Source:
    (count, size), outputs = source.parameters.shape, source.outputs.shape[1]
    j_psi = shaped(arrays, "JPsi_data", count, outputs, "r")
    psi = finite(arrays, "Psi", size, j_psi.shape[2])
    known = "input_encoder" in arrays.shapes
    encoder = finite(arrays, "input_encoder", *psi.shape) if known else np.linalg.pinv(psi).T
    basis = Basis(encoder, psi, np.zeros(size), np.ones(psi.shape[1]))
    return replace(source, jacobians=j_psi, input_basis=basis)


_FORMS: dict[str, Callable[[Source, Arrays], Source]] = {
    "JstarPhi_data.npz": _in_output_basis,
    "Jsvd_data.npz": _by_singular_values,
    "JPsi_data.npz": _in_input_basis,
}
