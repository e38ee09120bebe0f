"""A full-resolution operator as a model that is solved one parameter at a time.

It has no small subspace and its Jacobian is too large to form, just as a PDE's. So it is inverted
in the same way, by products with that Jacobian.
"""

import numpy as np
import torch

from dinokit.data import SolveError
from dinokit.data.basis import slopes
from dinokit.operators.devices import device_for, precise_copy
from dinokit.operators.operator import Operator


def is_nodal(operator: Operator) -> bool:
    """Whether an operator works on nodal values, and not on a few coordinates."""
    return operator.reduced.linear is None


class NodalModel:
    """A `Model` with the values and derivatives of an operator, in float64."""

    def __init__(self, operator: Operator) -> None:
        self.prior, self.failures = operator.description.prior, operator.failures
        self.inputs, self.outputs = operator.input_basis, operator.output_basis
        self.device = device_for(operator, 1)
        self.network = precise_copy(operator, self.device, torch.float64)

    def linearize(self, m: np.ndarray) -> _Point:
        """See `Model`."""
        mask = self.inputs.logarithmic
        if mask is not None and not (m[mask] > 0).all():
            raise SolveError("The operator takes only positive values here.")
        z = self.inputs.encode(m)
        if self.failures is not None and self.failures.log_odds(z) > 0:
            raise SolveError("The true model probably has no solution here.")
        return _Point(self, z, slopes(m, mask))


class _Point:
    @torch.enable_grad()
    def __init__(self, model: NodalModel, z: np.ndarray, stretch: np.ndarray) -> None:
        self._model, self._stretch = model, stretch
        self._z = torch.tensor(z, device=model.device, requires_grad=True)
        # Fused attention has no second derivative, which `jvp` takes.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            self._y = model.network(self._z[None])[0]
        self.value = model.outputs.decode(self._y.numpy(force=True))

    def vjp(self, w: np.ndarray) -> np.ndarray:
        columns = self._products(self._y, self._z, self._model.outputs.decoder.T @ w)
        return ((self._model.inputs.encoder @ columns).T / self._stretch).T

    @torch.enable_grad()
    def jvp(self, dm: np.ndarray) -> np.ndarray:
        seed = torch.zeros_like(self._y, requires_grad=True)
        (linear,) = torch.autograd.grad(self._y, self._z, seed, create_graph=True)
        dz = self._model.inputs.encoder.T @ (dm.T / self._stretch).T
        return self._model.outputs.decoder @ self._products(linear, seed, dz)

    def jacobian(self) -> np.ndarray:
        return self.vjp(np.eye(len(self.value))).T

    @staticmethod
    def _products(result: torch.Tensor, source: torch.Tensor, block: np.ndarray) -> np.ndarray:
        seeds = torch.tensor(block.reshape(len(block), -1).T, device=source.device)
        rows = [torch.autograd.grad(result, source, one, retain_graph=True)[0] for one in seeds]
        return torch.stack(rows, dim=1).numpy(force=True).reshape(-1, *block.shape[1:])
