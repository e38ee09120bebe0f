"""Bringing a surrogate's misfit closer to the true one, so that more proposals are accepted."""

import numpy as np

from dinokit.operators.inference.gauss_newton import Minimum
from dinokit.operators.inference.misfit import SurrogateMisfit, TrueMisfit


class Correction:
    """r + offset + share * linear (x - centre), where `linear` is the error of dr/dx at `centre`.

    The whole linear term mends a surrogate that is wrong in the same way everywhere. It harms one
    whose small errors change over the posterior, so its share is fitted to true solves.
    """

    def __init__(self, misfit: SurrogateMisfit, truth: TrueMisfit, at: Minimum) -> None:
        self._misfit, self._truth, space = misfit, truth, misfit.space
        self._centre, self._residual = space.components(at.x), at.residual
        self._linear = None
        if isinstance(at.sensitivity, np.ndarray):
            self._linear = space.components(at.sensitivity) - misfit.sensitivity(self._centre)

    def at_centre(self) -> SurrogateMisfit:
        """Return the misfit that agrees with the true one at the MAP point."""
        return self._with(self._residual - self._misfit.residuals(self._centre[None])[0], 1.0)

    def fitted(self, white: np.ndarray) -> SurrogateMisfit:
        """Return the misfit that is nearest to the true one at these rows of white noise."""
        solved = [(row, local.residual) for row in white if (local := self._truth.at(row))]
        if len(solved) < 4:
            return self.at_centre()
        rows, residuals = map(np.array, zip(*solved, strict=True))
        x = self._misfit.space.components(rows)
        errors = residuals - self._misfit.residuals(x)
        if self._linear is None:
            return self._with(errors.mean(axis=0), 0.0)
        terms = (x - self._centre) @ self._linear.T
        centred = terms - terms.mean(axis=0)
        share = float(np.vdot(centred, errors) / max(np.vdot(centred, centred), 1e-300))
        share = min(max(share, 0.0), 1.0)
        return self._with((errors - share * terms).mean(axis=0), share)

    def _with(self, offset: np.ndarray, share: float) -> SurrogateMisfit:
        if self._linear is None:
            return self._misfit.corrected(offset)
        linear = share * self._linear
        return self._misfit.corrected(offset - linear @ self._centre, linear)
