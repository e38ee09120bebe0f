"""An operator as a function of standard normal coordinates."""

import copy

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.data.gaussian import GaussianPrior
from dinokit.operators.inference.coordinates import Subspace
from dinokit.operators.operator import Operator


class Surrogate:
    """q = `outputs`.decode(y(x)), for x in the subspace of white noise that the operator sees.

    That subspace is found from the encoder and the prior. So it is exact although the encoder is
    rounded, and also for another prior than that of training. `also` are rows to add to it.
    """

    def __init__(
        self, operator: Operator, prior: GaussianPrior, *, also: np.ndarray | None = None
    ) -> None:
        self.operator, self.outputs = operator, operator.output_basis
        inputs, self.device = operator.input_basis, operator.input_mean.device
        seen = prior.apply_root_transposed(inputs.encoder.T)
        spanning = seen if also is None else np.vstack([seen, also])
        basis, triangle = scipy.linalg.qr(spanning.T, mode="economic")
        self.space = Subspace(prior, basis.T)
        self._to_inputs = self.tensor(triangle[:, : len(seen)])
        self._shift = self.tensor(inputs.encode(prior.mean))
        self._networks: dict[torch.dtype, nn.Module] = {}
        self.dtype = torch.promote_types(operator.input_mean.dtype, torch.float32)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return a float64 copy on the operator's device."""
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float64, device=self.device)

    def values(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return y (batch, rank) in float64, from the network in the precision `dtype`."""
        return self._network(dtype)(self._inputs(x).to(dtype)).double()

    def with_rows(self, x: Tensor, directions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return y and `directions @ dy/dx` (batch, k, size), for directions (k, rank)."""
        y, rows = self._network(dtype)(self._inputs(x).to(dtype), directions.to(dtype)[None])
        return y.double(), rows.double() @ self._to_inputs.T

    def _inputs(self, x: Tensor) -> Tensor:
        return torch.addmm(self._shift, x, self._to_inputs)

    def _network(self, dtype: torch.dtype) -> nn.Module:
        if dtype not in self._networks:
            network = copy.deepcopy(self.operator.reduced)
            self._networks[dtype] = network.to(dtype).eval().requires_grad_(False)
        return self._networks[dtype]
