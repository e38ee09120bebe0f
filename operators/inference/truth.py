"""A true model as a function of standard normal coordinates."""

from typing import Any

import numpy as np

from dinokit.data.model import Model, SolveError
from dinokit.data.prior import Prior
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.pairing import require_outputs, try_to_solve


class Truth:
    """A `WhiteModel` that solves, on the whole space. It counts its `solves` and `failures`."""

    def __init__(self, model: Model, prior: Prior, output_size: int | None) -> None:
        self.model, self.space, self._output_size = model, Coordinates(prior), output_size
        self.solves = self.failures = 0

    def solve(self, x: np.ndarray) -> Any | None:
        """Return the model's own linearization at one point, or None."""
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(m := self.space.parameters(x)).all():
                return None
        at_m = try_to_solve(self.model, m)
        self.solves, self.failures = self.solves + 1, self.failures + (at_m is None)
        if at_m is not None:
            self._output_size = len(require_outputs(at_m.value, self._output_size))
        return at_m

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """See `WhiteModel`."""
        values = [None if (at_m := self.solve(row)) is None else at_m.value for row in x]
        if self._output_size is None:
            raise SolveError(f"All {len(x)} solves failed. Check the problem with `dinokit check`.")
        return np.array([np.full(self._output_size, np.nan) if q is None else q for q in values])

    def jacobian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """See `WhiteModel`."""
        at_m = self.solve(x)
        return None if at_m is None else (at_m.value, self.space.pull_back(x, at_m.jacobian()))
