"""What the misfit of a hIPPYlib model observes."""

from dataclasses import dataclass
from typing import Any

import dolfin
import numpy as np
from hippylib import ContinuousStateObservation
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.adapters.hippylib_arrays import csr, frames_of


@dataclass(frozen=True, eq=False)
class Observed:
    """The outputs are `matrix` times the state's entries, time by time."""

    matrix: sparse.csr_array
    frame: sparse.csr_array | None
    """The observation of each of the `times`, if it is the same at all of them."""
    times: np.ndarray | None
    is_field: bool


def observed_by(misfit: Any, state: Any) -> Observed:
    """Read a misfit of vectors like `state`."""
    size = frames_of(state)[0].size()
    if isinstance(state, dolfin.GenericVector):
        return Observed(matrix := _matrix(misfit, size), matrix, None, _is_field(misfit))
    if hasattr(misfit, "sim_times"):
        misfits, times = list(misfit.misfits), list(misfit.sim_times)[: len(misfit.misfits)]
    elif hasattr(misfit, "observation_times"):
        misfits, times = [misfit] * len(misfit.observation_times), list(misfit.observation_times)
    else:
        raise InputError(
            f"Cannot tell at which times a {type(misfit).__name__} observes. Use a MisfitTD, or a "
            "misfit with a matrix B and `observation_times`."
        )
    frames = [_matrix(one, size) for one in misfits]
    steps, rows = np.asarray(state.times), []
    for time, frame in zip(times, frames, strict=True):
        if abs(steps[step := int(np.abs(steps - time).argmin())] - time) > state.tol:
            raise InputError(f"The misfit observes at t = {time:.10g}, where no time step ends.")
        rows.append(sparse.kron(sparse.eye_array(1, len(steps), k=step), frame))
    is_alike = all(f.shape == frames[0].shape and (f != frames[0]).nnz == 0 for f in frames)
    matrix, at = sparse.csr_array(sparse.vstack(rows)), np.array(times, dtype=np.float64)
    return Observed(matrix, frames[0] if is_alike else None, at, all(map(_is_field, misfits)))


def _is_field(misfit: Any) -> bool:
    return isinstance(misfit, ContinuousStateObservation)


def _matrix(misfit: Any, size: int) -> sparse.csr_array:
    if _is_field(misfit):
        return sparse.eye_array(size, format="csr")
    if hasattr(misfit, "misfits"):
        return sparse.vstack([_matrix(part, size) for part in misfit.misfits], format="csr")
    if not isinstance(getattr(misfit, "B", None), dolfin.cpp.la.GenericMatrix):
        raise InputError(
            f"Cannot tell what a {type(misfit).__name__} observes. Use a misfit with a matrix B, "
            "such as DiscreteStateObservation, or a ContinuousStateObservation."
        )
    return csr(misfit.B)
