"""What generation and inference need from a map from parameters to outputs."""

from typing import Any, Protocol

import numpy as np

from dinokit.data.description import Description
from dinokit.data.prior import Prior
from dinokit.data.support.errors import DinokitError, InputError


class SolveError(DinokitError, RuntimeError):
    """The model has no solution that its solver can find at this parameter.

    Generation records the sample as failed and goes on. Any other exception stops it.

        >>> raise SolveError("The plate buckles under this load.")
        Traceback (most recent call last):
        dinokit.data.model.SolveError: The plate buckles under this load.
    """


class Linearization(Protocol):
    """The solution at one parameter. It stays valid while the model solves at others.

    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("line", cells=4)
    >>> at_m = problem.linearize(problem.prior.mean)
    >>> at_m.value.shape, at_m.vjp(np.ones(50)).shape, at_m.jacobian().shape
    ((50,), (25,), (50, 25))
    """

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

    It may also have `describe()`, which returns a `Description` for its datasets, and
    `fingerprint()`, which returns JSON values that change whenever its physics does.

        >>> from types import SimpleNamespace
        >>> from dinokit.data import UniformPrior
        >>> from dinokit.pde import generate
        >>> class Squares:
        ...     prior = UniformPrior(0, 1, size=2)
        ...     def linearize(self, m):
        ...         J = np.diag(2 * m)
        ...         return SimpleNamespace(value=m**2, jvp=J.dot, vjp=J.T.dot, jacobian=lambda: J)
        >>> len(generate(Squares(), "squares", samples=3))
        3
    """

    @property
    def prior(self) -> Any:
        """A `Prior`, any other object with `sample(rng)`, or None if the user supplies samples."""

    def linearize(self, m: np.ndarray) -> Linearization:
        """Solve at `m`, or raise `SolveError`."""


def describe(model: Any) -> Description:
    """Return what a model or an operator tells about its spaces and prior, which may be nothing."""
    if not (hasattr(model, "linearize") or hasattr(model, "describe")):
        raise InputError(
            f"A {type(model).__name__} is neither an operator nor a model with `linearize(m)`. "
            "Give the result of `load_operator` or `load_problem`."
        )
    about = model.describe() if hasattr(model, "describe") else Description()
    own = getattr(model, "prior", None)
    return about.replace(prior=own) if isinstance(own, Prior) and own is not about.prior else about
