"""Picking a linear solver."""

import numpy as np
from scipy import sparse

from dinokit.pde.linear.interface import Solver


def choose_solver(pattern: sparse.csr_array, unknowns: np.ndarray, petsc: str) -> Solver:
    """Return the solver that the PETSc options name, or without any the direct solver."""
    if petsc.strip():
        from dinokit.pde.linear.petsc import PetscSolver

        return PetscSolver(pattern, unknowns, petsc)
    from dinokit.pde.linear.direct import DirectSolver

    return DirectSolver(pattern, unknowns)
