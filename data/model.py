"""What generation and inference need from a parameter-to-output map."""

from typing import Protocol

import numpy as np

from dinokit.data.description import Description
from dinokit.data.support.errors import DinokitError


class SolveError(DinokitError, RuntimeError):
    """The model has no solution that its solver can find at this parameter.

    Generation records the sample as failed and goes on. Any other exception stops it.
    """


class Prior(Protocol):
    """A distribution of the parameter."""

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one parameter, (dM,), with no randomness other than `rng`."""


class Linearization(Protocol):
    """The solution at one parameter. It stays valid while the model solves at others."""

    @property
    def value(self) -> np.ndarray:
        """The output q, (dQ,)."""

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k)."""

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k)."""

    def jacobian(self) -> np.ndarray:
        """Return J = dq/dm, (dQ, dM)."""


class Model(Protocol):
    """A map from a parameter m to an output q, with a prior for m.

    It may also have `describe()`, which returns a `Description` for its datasets.
    """

    @property
    def prior(self) -> Prior | None:
        """The distribution of m, or None if the user supplies the samples."""

    def linearize(self, m: np.ndarray) -> Linearization:
        """Solve at `m`, or raise `SolveError`."""


def describe(model: Model) -> Description:
    """Return what a model tells about its spaces, which may be nothing."""
    return model.describe() if hasattr(model, "describe") else Description()
