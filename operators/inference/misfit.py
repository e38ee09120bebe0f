"""The data misfit |r(x)|^2 / 2, with r = (q - observations) / noise, of a model or a surrogate."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy
import torch
from torch import Tensor

from dinokit.data.model import Model
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.pairing import require_outputs, try_to_solve

_LARGEST_DENSE = 256  # A true Jacobian that needs more solves than this is only ever applied.
_SIGNAL_FOR_FLOAT64 = 1000.0


class Local(NamedTuple):
    """The residual at one point."""

    residual: np.ndarray
    sensitivity: Callable[[], Any]
    """Returns dr/dx, as an array or a `scipy.sparse.linalg.LinearOperator`."""


class Misfit(Protocol):
    """What the optimizer and the samplers need."""

    @property
    def space(self) -> Coordinates:
        """The meaning of x."""

    @property
    def device(self) -> torch.device:
        """Where the batches of x lie."""

    @property
    def rounding(self) -> float:
        """The size of the errors in an entry of r that no smooth function would have."""

    def at(self, x: np.ndarray) -> Local | None:
        """Return the residual at one point, or None where the model has no solution."""

    def evaluate(self, x: Tensor, *, gradients: bool) -> tuple[Tensor, Tensor]:
        """Return the misfit of each row, infinite without a solution, and gradients or zeros."""

    def whole_residual(self, x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """Return r with one entry for each output, given what `at` gave for x."""


class TrueMisfit:
    """The misfit of a true model, on the whole space."""

    device = torch.device("cpu")

    def __init__(
        self, model: Model, space: Coordinates, observations: np.ndarray, noise: np.ndarray
    ) -> None:
        self._model, self.space = model, space
        self.observations, self.noise = observations, noise
        self.rounding = 1e-9 * float(np.abs(observations / noise).max())
        self.solves = self.failures = 0

    def at(self, x: np.ndarray) -> Local | None:
        if (at_m := self._solve(x)) is None:
            return None
        return Local(self._residual(at_m), lambda: self._sensitivity(at_m))

    def evaluate(self, x: Tensor, *, gradients: bool) -> tuple[Tensor, Tensor]:
        misfits, slopes = np.full(len(x), np.inf), np.zeros(x.shape)
        for row, point in enumerate(x.numpy()):
            if (at_m := self._solve(point)) is not None:
                r = self._residual(at_m)
                misfits[row] = r @ r / 2
                if gradients:
                    slopes[row] = self.space.pull_back(at_m.vjp(r / self.noise))
        return torch.from_numpy(misfits), torch.from_numpy(slopes)

    def whole_residual(self, x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return residual

    def _solve(self, x: np.ndarray) -> Any | None:
        if not np.isfinite(m := self.space.parameters(x)).all():
            return None
        at_m = try_to_solve(self._model, m)
        self.solves, self.failures = self.solves + 1, self.failures + (at_m is None)
        return at_m

    def _residual(self, at_m: Any) -> np.ndarray:
        return (require_outputs(at_m.value, len(self.noise)) - self.observations) / self.noise

    def _sensitivity(self, at_m: Any) -> Any:
        space, noise = self.space, self.noise
        if min(len(noise), len(space.prior.mean)) <= _LARGEST_DENSE:
            return space.pull_back(at_m.jacobian() / noise[:, None])

        def forward(x: np.ndarray) -> np.ndarray:
            return (at_m.jvp(space.departures(x.T).T).T / noise).T

        def adjoint(r: np.ndarray) -> np.ndarray:
            return space.pull_back(at_m.vjp((r.T / noise).T).T).T

        return scipy.sparse.linalg.LinearOperator(
            (len(noise), space.size), forward, adjoint, forward, np.float64, adjoint
        )


class SurrogateMisfit:
    """r = offset + weights y(x) + linear x, where `linear` is zero until it is corrected.

    Where the outputs are a field, r is rotated into the few directions in which it can vary.
    """

    def __init__(self, surrogate: Surrogate, observations: np.ndarray, noise: np.ndarray) -> None:
        self._surrogate, self.space, self.device = surrogate, surrogate.space, surrogate.device
        offset = (surrogate.outputs.mean - observations) / noise
        signal = max(float(np.abs(offset).max()), self._variation(surrogate, noise))
        self._dtype = torch.float64 if signal > _SIGNAL_FOR_FLOAT64 else surrogate.dtype
        self.rounding = 8 * torch.finfo(self._dtype).eps * signal
        self._set(offset, surrogate.outputs.decoder / noise[:, None])

    def corrected(self, offset: np.ndarray, linear: np.ndarray | None = None) -> SurrogateMisfit:
        """Return the misfit of r + offset + linear x. A linear term may be added only once."""
        other = copy.copy(self)
        matrix = self._matrix if linear is None else np.hstack([self._matrix, linear])
        other._set(self._offset + offset, matrix)
        return other

    @torch.no_grad()
    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Return r itself, not rotated, for rows of x."""
        terms = self._terms(self._surrogate.tensor(x))
        return self._offset + terms.cpu().numpy() @ self._matrix.T

    def sensitivity(self, x: np.ndarray) -> np.ndarray:
        """Return dr/dx, not rotated, at one point."""
        return self._linearized(x, self._matrix)[1]

    def at(self, x: np.ndarray) -> Local | None:
        # Nearly every point is accepted, so one pass gives its derivative too.
        change, rows = self._linearized(x, self._short_matrix)
        r = self._short_offset + change
        return Local(r, lambda: rows) if np.isfinite(r).all() else None

    def evaluate(self, x: Tensor, *, gradients: bool) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(gradients):
            x = x.detach().requires_grad_(gradients)
            misfits = self._rotated(x).square().sum(dim=1) / 2
            slopes = torch.autograd.grad(misfits.sum(), x)[0] if gradients else torch.zeros_like(x)
        return misfits.detach().nan_to_num(torch.inf, torch.inf), slopes

    def whole_residual(self, x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return residual if len(residual) == len(self._offset) else self.residuals(x[None])[0]

    def _set(self, offset: np.ndarray, matrix: np.ndarray) -> None:
        self._offset, self._matrix = offset, matrix
        both = np.column_stack([matrix, offset])
        both = np.asarray(np.linalg.qr(both, mode="r")) if len(both) > both.shape[1] else both
        self._short_offset, self._short_matrix = both[:, -1], both[:, :-1]
        self._short = self._surrogate.tensor(both[:, -1]), self._surrogate.tensor(both[:, :-1].T)

    def _terms(self, x: Tensor) -> Tensor:
        y = self._surrogate.values(x, self._dtype)
        return y if y.shape[1] == self._matrix.shape[1] else torch.cat([y, x], dim=1)

    def _rotated(self, x: Tensor) -> Tensor:
        return torch.addmm(self._short[0], self._terms(x), self._short[1])

    @torch.no_grad()
    def _linearized(self, x: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return weights y(x) + linear x, for the two parts of `matrix`, and its derivative."""
        surrogate = self._surrogate
        weights, linear = np.hsplit(matrix, [rank := surrogate.outputs.rank])
        is_tall = len(weights) > rank
        directions = surrogate.tensor(np.eye(rank) if is_tall else weights)
        found = surrogate.with_rows(surrogate.tensor(x[None]), directions, self._dtype)
        y, rows = (part[0].cpu().numpy() for part in found)
        rows = weights @ rows if is_tall else rows
        return (weights @ y + linear @ x, rows + linear) if linear.size else (weights @ y, rows)

    @staticmethod
    def _variation(surrogate: Surrogate, noise: np.ndarray) -> float:
        """Estimate how many times the noise the outputs vary under the prior."""
        scale = surrogate.operator.reduced.output_scale.cpu().double().numpy()
        return float((np.abs(surrogate.outputs.decoder) @ scale / noise).max()) / len(scale) ** 0.5
