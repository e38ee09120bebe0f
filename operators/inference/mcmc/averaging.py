"""The mean of the Gauss-Newton Hessian over the points that chains visit."""

import numpy as np

from dinokit.operators.inference.curvature import Spectrum, spectrum
from dinokit.operators.inference.misfit import Local

_NEGLIGIBLE, _ROWS_AT_ONCE, _HIGHEST_RANK = 1e-3, 256, 256


class MeanHessian:
    """Sums A^T A over points, in low rank, for the derivative A of the whitened residual.

    Where a posterior is a thin bent sheet, its narrow directions turn from point to point. Steps
    are only long under a mass matrix that has all of them, and that takes many points.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self.count, self._rank = rng, 0, _HIGHEST_RANK
        self._sum: list[np.ndarray] = []
        self._pending: list[np.ndarray] = []
        self._points = self._gradients = np.zeros(())

    def add(self, x: np.ndarray, local: Local) -> None:
        """Count one more point."""
        rows = a = local.sensitivity()
        if not isinstance(a, np.ndarray):
            rows = _root(spectrum(a, None, self._rng))
        if not np.isfinite(rows).all():
            return
        self._pending.append(rows)
        self._points, self._gradients = self._points + x, self._gradients + x + a.T @ local.residual
        self._rank, self.count = max(self._rank, len(rows)), self.count + 1
        if sum(map(len, self._pending)) >= _ROWS_AT_ONCE:
            self._sum, self._pending = [_root(self._total())], []

    def gaussian(self) -> tuple[np.ndarray, Spectrum]:
        """Return a centre and the mean Hessian, which for a linear model are the posterior's.

        The centre is one Newton step from the mean point.
        """
        sums, directions = self._total()
        values, gradient = sums / self.count, self._gradients / self.count
        step = gradient - (directions @ gradient * values / (1 + values)) @ directions
        return self._points / self.count - step, Spectrum(values, directions)

    def _total(self) -> Spectrum:
        values, directions = spectrum(np.vstack(self._sum + self._pending), self._rank, self._rng)
        kept = values > _NEGLIGIBLE * self.count
        return Spectrum(values[kept], directions[kept])


def _root(hessian: Spectrum) -> np.ndarray:
    return np.sqrt(hessian.eigenvalues)[:, None] * hessian.directions
