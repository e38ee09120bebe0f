"""Between the vectors and matrices of legacy FEniCS and those of numpy."""

from typing import Any

import dolfin
import numpy as np
from scipy import sparse


def frames_of(vector: Any) -> list[Any]:
    """Return the vector of each time, of which a steady one has only itself."""
    return [vector] if isinstance(vector, dolfin.GenericVector) else list(vector.data)


def values_of(vector: Any) -> np.ndarray:
    """Return a vector's entries, time by time."""
    return np.concatenate([frame.get_local() for frame in frames_of(vector)])


def fill(vector: Any, values: np.ndarray) -> Any:
    """Undo `values_of`, and return the vector."""
    frames = frames_of(vector)
    for frame, own in zip(frames, np.split(values, len(frames)), strict=True):
        frame.set_local(np.ascontiguousarray(own))
        frame.apply("")
    return vector


def csr(matrix: Any) -> sparse.csr_array:
    """Return a copy of an assembled matrix."""
    petsc = dolfin.as_backend_type(matrix).mat()
    indptr, indices, data = petsc.getValuesCSR()
    return sparse.csr_array((data, indices, indptr), shape=petsc.getSize())
