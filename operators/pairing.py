"""An operator, a true model or both, with their prior. No solver is ever imported here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data import InputError, Space
from dinokit.data.known import given_parts
from dinokit.data.model import Model, SolveError, describe
from dinokit.data.prior import Prior
from dinokit.operators.operator import Operator


def try_to_solve(model: Model, m: np.ndarray) -> Any | None:
    """Return the solution at m, or None where the model has none."""
    try:
        at_m = model.linearize(m)
    except SolveError:
        return None
    return at_m if np.isfinite(at_m.value).all() else None


def require_outputs(value: np.ndarray, size: int | None) -> np.ndarray:
    """Return the outputs of a true model, if there are as many as expected."""
    if size is not None and np.shape(value) != (size,):
        raise InputError(
            f"The true model has {np.size(value)} outputs, and {size} were expected. The "
            "observations, the operator and the problem must have the same sensors."
        )
    return value


class Models:
    """An `operator`, a `truth` or both, checked against each other, with their `prior`.

    A prior that is given comes first, then the true model's, then the operator's. `known` gives
    some parts of the parameter by name, and `prior` is then conditional on them. An operator
    from another mesh is moved to the true model's.
    """

    def __init__(
        self,
        model: Operator | Model,
        correct: Model | None = None,
        prior: Prior | None = None,
        known: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.operator = model if isinstance(model, Operator) else None
        self.truth = correct if isinstance(model, Operator) else model
        self.description, self.known = describe(model), dict(known or {})
        if not isinstance(prior, Prior | None):
            raise InputError(
                f"`prior` is a {type(prior).__name__}. Give one of dinokit's, such as DensePrior."
            )
        if correct is not None:
            if self.operator is None or isinstance(correct, Operator):
                raise InputError("Give the operator first, and the true model as `correct`.")
            about = describe(correct)
            if cause := self.description.difference(about):
                try:
                    self.operator = self.operator.on(about)
                except InputError as error:
                    raise InputError(
                        f"The problem has {cause}. {error} Build it with the settings that "
                        "`dinokit info` shows for the model."
                    ) from None
                self.description = self.operator.description
            prior = prior or about.prior
        self.prior = prior or self.description.prior
        if self.prior is not None:
            self.prior = self.prior.broadcast(self.parameter_size or self.prior.dimension)
        if self.known:
            whole = self.require_prior()
            space = self.description.sized(whole.dimension, 1).parameters
            self.prior = given_parts(whole, space, self.known)

    @property
    def label(self) -> str:
        """Which of the models give the answer."""
        if self.operator is None:
            return "true"
        return "surrogate" if self.truth is None else "true, helped by the surrogate"

    @property
    def parameter_size(self) -> int | None:
        """dM, where it is known."""
        if self.operator is not None:
            return len(self.operator.input_mean)
        return self.description.parameters.size if self.description.parameters else None

    @property
    def output_size(self) -> int | None:
        """dQ, where it is known without a solve."""
        if self.operator is not None:
            return len(self.operator.output_mean)
        return self.description.outputs.size if self.description.outputs else None

    def outputs(self) -> Space:
        """Return the outputs' space. A true model that does not describe it is solved once."""
        if self.description.outputs is not None:
            return self.description.outputs
        assert self.truth is not None
        size = len(self.truth.linearize(self.require_prior().centre).value)
        return self.description.sized(1, size).outputs

    @property
    def open_controls(self) -> list[str]:
        """The controls whose values were not given. They vary over their whole range."""
        parts = self.description.parameters or ()
        return [part.name for part in parts if part.control and part.name not in self.known]

    def doubts(self) -> list[str]:
        """Return a warning if a control was left open, where its value is usually known."""
        return [
            f"The control {name} has no value, so it is taken as random within its range. Give "
            f"--known {name}=VALUES, or in Python `known={{{name!r}: values}}`."
            for name in self.open_controls
        ]

    def require_prior(self) -> Prior:
        """Return the prior, or raise."""
        if self.prior is None:
            raise InputError(
                "This model holds no prior, as when its data was imported. Fit one to samples "
                "with --prior DATA, or in Python pass one, as in `prior=DensePrior(mean, root)`."
            )
        return self.prior
