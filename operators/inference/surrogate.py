"""An operator as a function of standard normal coordinates."""

import copy
import functools
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.data import Basis
from dinokit.data.basis import logarithms, slopes
from dinokit.data.prior import Prior
from dinokit.operators.devices import exact_dtype, precise_copy
from dinokit.operators.failures import Failures
from dinokit.operators.held_out import reach_of_solves
from dinokit.operators.inference.coordinates import Coordinates, Subspace
from dinokit.operators.operator import Operator

_MOST_BENT, _ROWS_AT_ONCE = 256, 1024


class Surrogate:
    """A `WhiteModel`: q = `basis`.decode(y(z(x))), in the subspace that the operator sees.

    That subspace is found from the encoder and the prior. So it is exact although the encoder is
    rounded, and also for another prior than that of training. `also` are rows to add to it. Where
    the prior bends many entries, as bounds on a field do, or the operator works on nodal values, it
    is the whole space.
    """

    def __init__(
        self,
        operator: Operator,
        prior: Prior,
        *,
        also: np.ndarray | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.operator, self.basis = operator, operator.output_basis
        self._inputs = inputs = operator.input_basis
        self.space, self._to_inputs = Coordinates(prior), None
        if not inputs.is_sparse and len(bent := _bent_entries(prior, inputs)) <= _MOST_BENT:
            picks = np.arange(prior.dimension) == bent[:, None]
            straight = inputs.encoder.T * ~picks.any(axis=0)
            rows = prior.latent.apply_root_transposed(np.vstack([picks, straight]))
            spanning = rows if also is None else np.vstack([rows, also])
            vectors, triangle = scipy.linalg.qr(spanning.T, mode="economic")
            signs = np.copysign(1.0, triangle.diagonal())[:, None]  # Rounding may flip them.
            self.space = Subspace(prior, signs * vectors.T)
            self._to_inputs = None if len(bent) else signs * triangle[:, : inputs.rank]
        self._place(device or operator.input_mean.device)

    def on(self, device: torch.device) -> Surrogate:
        """Return the same function on a device."""
        if device == self.device:
            return self
        (other := copy.copy(self))._place(device)
        return other

    @functools.cached_property
    def _reach(self) -> float:
        return reach_of_solves(self.operator)

    @property
    def dtype(self) -> torch.dtype:
        """The least precision to use."""
        return torch.promote_types(self.operator.input_mean.dtype, exact_dtype(self.device))

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return a float64 copy on the device."""
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float64, device=self.device)

    def inputs(self, x: Tensor) -> Tensor:
        """Return z for rows of x."""
        if self._affine is None:
            return _ThroughPrior.apply(x, self)
        return torch.addmm(self._affine[0], x, self._affine[1])

    def values(self, z: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return y (batch, rank) in float64, from the network in the precision `dtype`."""
        dtype = dtype or self.dtype
        return self._network(dtype)(z.to(dtype)).double()

    @torch.no_grad()
    def with_rows(
        self, x: np.ndarray, directions: np.ndarray, dtype: torch.dtype | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return z, y and `directions @ dy/dx` at one point, for directions (k, rank)."""
        dtype, z = dtype or self.dtype, self.inputs(self.tensor(x[None]))
        found = self._network(dtype)(z.to(dtype), self.tensor(directions).to(dtype)[None])
        inputs, y, rows = (part[0].double().numpy(force=True) for part in (z, *found))
        return inputs, y, self.pull_back(x, rows)

    def pull_back(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to z into gradients with respect to x."""
        if self._to_inputs is not None:
            return gradients @ self._to_inputs.T
        prior, g = self.space.prior, self.space.latent(x)
        with np.errstate(all="ignore"):
            slope = prior.slope(g) / slopes(prior.transform(g), self._inputs.logarithmic)
        return self.space.pull_back_latent(gradients @ self._inputs.encoder.T * slope)

    def encode(self, x: np.ndarray) -> np.ndarray:
        """Return z, which is NaN where the operator would take the logarithm of a negative m."""
        basis = self._inputs
        with np.errstate(all="ignore"):
            m = self.space.parameters(x)
            m = m if basis.logarithmic is None else np.where(basis.logarithmic, np.log(m), m)
            return (m - basis.mean) @ basis.encoder

    @torch.no_grad()
    def reduced(self, x: np.ndarray) -> np.ndarray:
        """Return y for rows of x. It is NaN where a solve is foreseen to fail."""
        parts = []
        for rows in self.tensor(x).split(_ROWS_AT_ONCE):
            y = self.values(z := self.inputs(rows))
            if self.failures is not None:
                y = torch.where(self.failures.foresee(z, y, self._reach)[:, None], torch.nan, y)
            parts.append(y)
        return torch.cat(parts).numpy(force=True)

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """See `WhiteModel`."""
        return self.basis.decode(self.reduced(x))

    def jacobian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """See `WhiteModel`."""
        z, y, rows = self.with_rows(x, np.eye(self.basis.rank))
        fails = self.operator.failures is not None and self.operator.failures.log_odds(z) > 0
        if fails or not np.isfinite(y).all():
            return None
        return self.basis.decode(y), self.basis.decoder @ rows

    def _place(self, device: torch.device) -> None:
        self.device, learnt = device, self.operator.failures
        self.failures = None if learnt is None else Failures(*map(self.tensor, learnt))
        self._networks: dict[torch.dtype, nn.Module] = {}
        self._affine = None
        if self._to_inputs is not None:
            shift = self._inputs.encode(self.space.prior.centre)
            self._affine = self.tensor(shift), self.tensor(self._to_inputs)

    def _network(self, dtype: torch.dtype) -> nn.Module:
        if dtype not in self._networks:
            self._networks[dtype] = precise_copy(self.operator, self.device, dtype)
        return self._networks[dtype]


class _ThroughPrior(torch.autograd.Function):
    """z(x) where it is not affine. Priors and their sparse solves work on arrays."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, surrogate: Surrogate) -> Tensor:
        ctx.x, ctx.surrogate = x.numpy(force=True), surrogate
        return surrogate.tensor(surrogate.encode(ctx.x))

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> Any:
        rows = ctx.surrogate.pull_back(ctx.x, gradients.numpy(force=True))
        return ctx.surrogate.tensor(rows), None


def _bent_entries(prior: Prior, inputs: Basis) -> np.ndarray:
    """Return the entries in which the basis sees something other than g plus a constant."""
    if prior.is_gaussian and inputs.logarithmic is None:
        return np.empty(0, dtype=int)
    white = np.random.default_rng(0).standard_normal((3, prior.size))
    g = prior.latent.mean + prior.latent.apply_root(white)
    shifts = logarithms(prior.transform(g), inputs.logarithmic) - g
    return np.flatnonzero(np.ptp(shifts, axis=0) > 1e-7 * np.ptp(g, axis=0))
