"""What inference needs from a true model. It is handed one, and never imports a solver."""

from typing import Any

import numpy as np

from dinokit.data import Description, GaussianPrior, InputError
from dinokit.data.model import Model, SolveError, describe
from dinokit.operators.operator import Operator


def try_to_solve(model: Model, m: np.ndarray) -> Any | None:
    """Return the solution at m, or None where the model has none."""
    try:
        at_m = model.linearize(m)
    except SolveError:
        return None
    return at_m if np.isfinite(at_m.value).all() else None


def gaussian_prior(about: Description) -> GaussianPrior | None:
    """Return a description's prior, if it is Gaussian."""
    return about.prior.latent if about.prior is not None and about.prior.is_gaussian else None


class Models:
    """An operator, a true model or both, checked against each other, with their Gaussian prior.

    A prior that is given comes first, then the true model's, then the operator's.
    """

    def __init__(
        self, model: Operator | Model, correct: Model | None, prior: GaussianPrior | None
    ) -> None:
        self.operator = model if isinstance(model, Operator) else None
        self.truth = correct if isinstance(model, Operator) else model
        self.description = describe(model)
        self.prior = prior
        if correct is not None:
            if self.operator is None or isinstance(correct, Operator):
                raise InputError("Give the operator first, and the true model as `correct`.")
            about = describe(correct)
            _require_same_points(self.description, about)
            self.prior = self.prior or gaussian_prior(about)
        self.has_operators_prior = self.prior is None
        self.prior = self.prior or gaussian_prior(self.description)
        size = self.parameter_size
        if self.prior is not None and size not in (None, len(self.prior.mean)):
            raise InputError(
                f"The prior has {len(self.prior.mean)} entries, and the model takes {size}. "
                "Use a prior on the model's mesh."
            )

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
        nodes = self.description.parameter_coordinates
        return None if nodes is None else len(nodes)

    @property
    def output_size(self) -> int | None:
        """dQ, where it is known without a solve."""
        if self.operator is not None:
            return len(self.operator.output_mean)
        points = self.description.output_coordinates
        return None if points is None else len(points)

    def require_prior(self) -> GaussianPrior:
        """Return the prior, or raise."""
        if self.prior is None:
            raise InputError(
                "This model holds no Gaussian prior, as when its data was imported. Fit one to "
                "samples with --prior DATA, or in Python pass `prior=DensePrior(mean, root)`."
            )
        return self.prior


def require_outputs(value: np.ndarray, size: int) -> np.ndarray:
    """Return the outputs of a true model, if there are as many as expected."""
    if np.shape(value) != (size,):
        raise InputError(
            f"The true model has {np.size(value)} outputs, and {size} were expected. The "
            "observations, the operator and the problem must have the same sensors."
        )
    return value


def _require_same_points(ours: Description, theirs: Description) -> None:
    if cause := ours.difference(theirs):
        raise InputError(
            f"Compared with the operator, the problem has {cause}. Build it with the settings that "
            "`dinokit info` shows for the model."
        )
