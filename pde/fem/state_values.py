"""A state that the user gives: an initial condition, or the first guess of Newton's method."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.fem.complex_numbers import real_affine
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.pieces import State
from dinokit.pde.fem.spaces import as_function, collapse

type Affine = tuple[np.ndarray, sparse.csr_array | None]
"""The c and P of c + P m, where P may be zero."""


def state_values(given: Any, state: State, parameters: Parameters) -> Affine:
    """Read a value that `assign` takes, a part's name, or a dictionary of such by subspace.

    What the dictionary leaves out is zero.
    """
    values, by_m = np.zeros(state.size, dtype=complex if state.is_complex else float), None
    for key, value in given.items() if isinstance(given, Mapping) else [(None, given)]:
        pieces, dofs = state.select(key)
        space = state.space if key is None else pieces[0].space
        space = collapse(state.space.sub(key))[0] if key is not None and pieces[1:] else space
        if isinstance(value, str):
            own = parameters.interpolation(value, space, np.arange(len(dofs)))
            matrix = sparse.csr_array(sparse.eye_array(state.size, format="csc")[:, dofs] @ own)
            by_m = matrix if by_m is None else by_m + matrix
        elif callable(value) and space.ufl_element().is_mixed and not hasattr(value, "x"):
            raise InputError(
                "A mixed state takes a function of points for each subspace, as in {0: f, 1: 0.0}."
            )
        else:
            values[dofs] = as_function(space, value, values.dtype).x.array
    if not np.isfinite(values).all():
        raise InputError("The initial state or guess holds NaN or infinity.")
    return real_affine(values, by_m) if state.is_complex else (values, by_m)


def affine_value(affine: Affine, m: np.ndarray) -> np.ndarray:
    """Return c + P m."""
    constant, matrix = affine
    return constant if matrix is None else constant + matrix @ m
