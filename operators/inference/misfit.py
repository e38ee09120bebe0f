"""The data misfit |r(x)|^2 / 2 of a true model or a surrogate, for the whitened residual r."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.likelihood import Likelihood
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.inference.truth import Truth

_LARGEST_DENSE = 256  # A true Jacobian that needs more solves than this is only ever applied.
_SIGNAL_FOR_FLOAT64 = 1000.0


class Local(NamedTuple):
    """The residual at one point."""

    residual: np.ndarray
    sensitivity: Callable[[], Any]
    """Returns dr/dx, as an array or a `scipy.sparse.linalg.LinearOperator`."""
    outputs: Callable[[], np.ndarray]


class Misfit(Protocol):
    """What the optimizer and the samplers need."""

    @property
    def space(self) -> Coordinates:
        """The meaning of x."""

    @property
    def device(self) -> torch.device:
        """Where the batches of x lie."""

    @property
    def likelihood(self) -> Likelihood:
        """The observations and their whole noise."""

    @property
    def rounding(self) -> float:
        """The size of the errors in an entry of r that no smooth function would have."""

    def at(self, x: np.ndarray) -> Local | None:
        """Return the residual at one point, or None where the model has no solution."""

    def evaluate(self, x: Tensor, *, gradients: bool) -> tuple[Tensor, Tensor]:
        """Return the misfit of each row, infinite without a solution, and gradients or zeros."""


def costs(misfit: Misfit, x: np.ndarray) -> np.ndarray:
    """Return the misfit plus |x|^2 / 2 for each row: the negative logarithm of the posterior."""
    misfits = misfit.evaluate(torch.tensor(x, device=misfit.device), gradients=False)[0]
    return misfits.numpy(force=True) + np.square(x).sum(axis=1) / 2


class TrueMisfit:
    """The misfit of a true model, on the whole space."""

    device = torch.device("cpu")

    def __init__(self, truth: Truth, likelihood: Likelihood) -> None:
        self.truth, self.space, self.likelihood = truth, truth.space, likelihood
        self.rounding = 1e-9 * float(np.abs(likelihood.noise.whiten(likelihood.observations)).max())

    def at(self, x: np.ndarray) -> Local | None:
        if (at_m := self.truth.solve(x)) is None:
            return None
        q = at_m.value
        return Local(self.likelihood.residual(q), lambda: self._sensitivity(x, at_m), lambda: q)

    def evaluate(self, x: Tensor, *, gradients: bool) -> tuple[Tensor, Tensor]:
        misfits, slopes = np.full(len(x), np.inf), np.zeros(x.shape)
        for row, point in enumerate(x.numpy()):
            if (at_m := self.truth.solve(point)) is not None:
                r = self.likelihood.residual(at_m.value)
                misfits[row] = r @ r / 2
                if gradients:
                    gradient = at_m.vjp(self.likelihood.apply_transposed(r))
                    slopes[row] = self.space.pull_back(point, gradient)
        return torch.from_numpy(misfits), torch.from_numpy(slopes)

    def _sensitivity(self, x: np.ndarray, at_m: Any) -> Any:
        space, seen, slope = self.space, self.likelihood, self.space.slope(x)

        def forward(dx: np.ndarray) -> np.ndarray:
            return seen.apply(at_m.jvp((slope * space.departures(dx.T)).T))

        def adjoint(r: np.ndarray) -> np.ndarray:
            return space.pull_back_latent(slope * at_m.vjp(seen.apply_transposed(r)).T).T

        if seen.output_size <= min(_LARGEST_DENSE, 2 * seen.count):
            return space.pull_back_latent(slope * seen.apply(at_m.jacobian()))
        if seen.count <= min(_LARGEST_DENSE, space.size):
            return adjoint(np.eye(seen.count)).T
        if space.size <= _LARGEST_DENSE:
            return forward(np.eye(space.size))
        return scipy.sparse.linalg.LinearOperator(
            (seen.count, space.size), forward, adjoint, forward, np.float64, adjoint
        )


class SurrogateMisfit:
    """r = offset + weights y(x) + linear x, where `linear` is zero until it is corrected.

    Where the outputs are a field, r is rotated into the few directions in which it can vary. If
    the operator has learnt where solves fail, r has one more entry, whose misfit is -log p for the
    probability p of a solution.
    """

    def __init__(self, surrogate: Surrogate, likelihood: Likelihood) -> None:
        self.surrogate, self.space, self.device = surrogate, surrogate.space, surrogate.device
        self.likelihood = likelihood
        offset = likelihood.residual(surrogate.basis.mean)
        weights = likelihood.apply(surrogate.basis.decoder)
        scale = surrogate.operator.reduced.output_scale.double().numpy(force=True)
        variation = float((np.abs(weights) @ scale).max()) / len(scale) ** 0.5
        signal = max(float(np.abs(offset).max()), variation)
        self._dtype = torch.float64 if signal > _SIGNAL_FOR_FLOAT64 else surrogate.dtype
        self.rounding = 8 * torch.finfo(self._dtype).eps * signal
        self._set(offset, weights)

    def corrected(self, offset: np.ndarray, linear: np.ndarray | None = None) -> SurrogateMisfit:
        """Return the misfit of r + offset + linear x. A linear term may be added only once."""
        other = copy.copy(self)
        matrix = self._matrix if linear is None else np.hstack([self._matrix, linear])
        other._set(self._offset + offset, matrix)
        return other

    @torch.no_grad()
    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Return r itself, not rotated, for rows of x."""
        rows = self.surrogate.tensor(x)
        terms = self._terms(rows, self.surrogate.inputs(rows))
        return self._offset + terms.numpy(force=True) @ self._matrix.T

    def sensitivity(self, x: np.ndarray) -> np.ndarray:
        """Return dr/dx, not rotated, at one point."""
        return self._linearized(x, self._matrix)[3]

    def at(self, x: np.ndarray) -> Local | None:
        # Nearly every point is accepted, so one pass gives its derivative too.
        z, y, change, rows = self._linearized(x, self._short_matrix)
        r = self._short_offset + change
        if (failures := self.surrogate.operator.failures) is not None:
            extra = np.sqrt(2 * np.logaddexp(0, failures.log_odds(z)) + 1e-300)
            slope = failures.chances(z) / extra * failures.gradient(z)
            r, rows = np.append(r, extra), np.vstack([rows, self.surrogate.pull_back(x, slope)])
        if not (np.isfinite(r).all() and np.isfinite(rows).all()):
            return None
        return Local(r, lambda: rows, lambda: self.surrogate.basis.decode(y))

    def evaluate(self, x: Tensor, *, gradients: bool) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(gradients):
            x = x.detach().requires_grad_(gradients)
            z = self.surrogate.inputs(x)
            r = torch.addmm(self._short[0], self._terms(x, z), self._short[1])
            misfits = r.square().sum(dim=1) / 2
            if (failures := self.surrogate.failures) is not None:
                misfits = misfits + nn.functional.softplus(failures.log_odds(z))
            slopes = torch.autograd.grad(misfits.sum(), x)[0] if gradients else torch.zeros_like(x)
        return misfits.detach().nan_to_num(torch.inf, torch.inf), slopes

    def _set(self, offset: np.ndarray, matrix: np.ndarray) -> None:
        self._offset, self._matrix = offset, matrix
        both = np.column_stack([matrix, offset])
        both = np.asarray(np.linalg.qr(both, mode="r")) if len(both) > both.shape[1] else both
        self._short_offset, self._short_matrix = both[:, -1], both[:, :-1]
        self._short = self.surrogate.tensor(both[:, -1]), self.surrogate.tensor(both[:, :-1].T)

    def _terms(self, x: Tensor, z: Tensor) -> Tensor:
        y = self.surrogate.values(z, self._dtype)
        return y if y.shape[1] == self._matrix.shape[1] else torch.cat([y, x], dim=1)

    def _linearized(self, x: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return z, y, weights y + linear x for the two parts of `matrix`, and its derivative."""
        weights, linear = np.hsplit(matrix, [rank := self.surrogate.basis.rank])
        is_tall = len(weights) > rank
        z, y, rows = self.surrogate.with_rows(x, np.eye(rank) if is_tall else weights, self._dtype)
        rows = weights @ rows if is_tall else rows
        if linear.size:
            return z, y, weights @ y + linear @ x, rows + linear
        return z, y, weights @ y, rows
