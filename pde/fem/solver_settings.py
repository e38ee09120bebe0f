"""How a `Problem` solves its equations."""

from pydantic import Field

from dinokit.data.support.limits import LARGEST
from dinokit.data.support.settings import Settings


class SolverSettings(Settings):
    """The settings of Newton's method and of its linear solver.

    >>> SolverSettings(tolerance=1e-8).replace(max_steps=20).tolerance
    1e-08
    """

    tolerance: float = Field(default=1e-10, gt=0, lt=1)
    """Stop when the estimated error is this small, relative to the state."""
    max_steps: int = Field(default=100, ge=1, le=LARGEST.steps)
    """Counts every update of the state, with a new factorization or without."""
    petsc: str = ""
    """PETSc options, such as "-ksp_type cg -pc_type gamg". Empty lets dinokit choose."""
    history_megabytes: float = Field(default=256.0, gt=0, le=1e9)
    """The room for the states of one transient run. Those that do not fit are computed again."""
