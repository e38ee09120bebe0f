"""The operator: a network between two reduced bases."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dinokit.data import Basis, InputError
from dinokit.data.description import SizedDescription
from dinokit.operators.failures import Failures
from dinokit.operators.networks.choice import Architecture, NetworkFactory, build_network
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.rows import value_and_rows
from dinokit.operators.products import gains_from_pieces, in_pieces

BASIS_PARTS = ("encoder", "decoder", "mean", "eigenvalues")


class HeldOut(NamedTuple):
    """Samples that an operator was never trained on, one in each row, in float32.

    It keeps their true outputs, and not its errors, so these stay right when the weights change.
    """

    inputs: np.ndarray
    """The coordinates in the input basis."""
    outputs: np.ndarray
    """The true outputs, minus the mean of the output basis."""
    unseen: np.ndarray
    """The size of what the input basis leaves out."""


class ReducedOperator(nn.Module):
    """y = offset + linear z + output_scale * network(input_scale * z), in reduced coordinates."""

    input_scale: Tensor
    output_scale: Tensor
    linear: Tensor
    offset: Tensor

    def __init__(self, network: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("input_scale", torch.ones(inputs, dtype=torch.float32))
        self.register_buffer("output_scale", torch.ones(outputs, dtype=torch.float32))
        self.register_buffer("linear", torch.zeros(outputs, inputs, dtype=torch.float32))
        self.register_buffer("offset", torch.zeros(outputs, dtype=torch.float32))

    def forward(self, z: Tensor, directions: Tensor | None = None) -> Any:
        """Return y for z (batch, inputs). With directions, return y and `directions @ dy/dz`.

        Under autocast only the network runs in low precision.
        """
        x, rows = z * self.input_scale, None
        if directions is None:
            y = self.network(x)
        else:
            y, rows = value_and_rows(self.network, x, directions * self.output_scale)
        with torch.autocast(z.device.type, enabled=False):
            y = torch.addcmul(
                nn.functional.linear(z, self.linear, self.offset), y, self.output_scale
            )
            if directions is None or rows is None:
                return y
            return y, torch.addcmul(directions @ self.linear, rows.to(z.dtype), self.input_scale)


class Operator(nn.Module):
    """A surrogate of the map from physical parameters m (..., dM) to physical outputs q (..., dQ).

    It is `decode(reduced(encode(m)))`. The bases are buffers, so they follow `.to()` and are part
    of `state_dict()`. Inputs may be tensors or arrays of any real type.
    """

    input_encoder: Tensor
    input_mean: Tensor
    input_logarithmic: Tensor | None
    output_decoder: Tensor
    output_mean: Tensor

    def __init__(self, network: Architecture | NetworkFactory | nn.Module, spaces: Spaces) -> None:
        super().__init__()
        self.description: SizedDescription = spaces.description
        self.architecture = network if isinstance(network, Architecture) else None
        """None for a user's own network."""
        self.training_record: dict[str, Any] = {}
        """The settings and the data with which it was trained, as JSON values."""
        self.seen: np.ndarray = np.empty((0, 0))
        """A signature of each sample that training used."""
        self.tested: np.ndarray = np.empty((0, 0))
        """The same for the test samples, which further training leaves out too."""
        self.held_out: HeldOut | None = None
        """The samples that show its errors, for inference and error bars."""
        self.failures: Failures | None = None
        """Where the true model has no solution, if any of its solves failed."""
        for side, basis in (("input", spaces.input_basis), ("output", spaces.output_basis)):
            for part in BASIS_PARTS:
                array = np.array(getattr(basis, part), dtype=np.float32, order="C")
                self.register_buffer(f"{side}_{part}", torch.from_numpy(array))
        mask = spaces.input_basis.logarithmic
        self.register_buffer("input_logarithmic", None if mask is None else torch.tensor(mask))
        ranks = spaces.input_basis.rank, spaces.output_basis.rank
        self.reduced = ReducedOperator(build_network(network, spaces), *ranks)

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension), where it is known."""
        return self.description.parameter_coordinates

    @property
    def output_coordinates(self) -> np.ndarray | None:
        """The sensor or the node of each entry of q, (dQ, dimension), where it is known."""
        return self.description.output_coordinates

    def describe(self) -> SizedDescription:
        """Return the named parts of m and q, and the prior."""
        return self.description

    @property
    def input_basis(self) -> Basis:
        """The basis of m, in float64. Under a Gaussian prior coordinates are standard normal."""
        mask = None if self.input_logarithmic is None else self.input_logarithmic.cpu().numpy()
        return replace(self._basis("input"), logarithmic=mask)

    @property
    def output_basis(self) -> Basis:
        """The basis of q, in float64, orthogonal in the outputs' norm."""
        return self._basis("output")

    def forward(self, m: Tensor | np.ndarray, directions: Tensor | None = None) -> Any:
        """Return q. With directions (batch or 1, k, dQ), return q and `directions @ J`."""
        z = self.encode(m)
        if directions is None:
            q = self.decode(self.reduced(z.reshape(-1, z.shape[-1])))
            return q.reshape(*z.shape[:-1], q.shape[-1])
        y, rows = self.reduced(z, self._full_precision(directions, self.output_decoder))
        return self.decode(y), self._by_m(self._full_precision(rows, self.input_encoder.T), m)

    def jacobian(self, m: Tensor | np.ndarray) -> Tensor:
        """Return J = dq/dm, (..., dQ, dM)."""
        return self.value_and_jacobian(m)[1]

    def value_and_jacobian(self, m: Tensor | np.ndarray) -> tuple[Tensor, Tensor]:
        """Return q and J from one pass through the network. It is quickest under `no_grad`."""
        z, decoder = self.encode(m), self.output_decoder
        outputs, rank = decoder.shape
        is_field = outputs > rank
        directions = torch.eye(rank, dtype=z.dtype, device=z.device) if is_field else decoder
        flat, rows_of = (
            z.reshape(-1, z.shape[-1]),
            partial(self.reduced, directions=directions[None]),
        )
        if gains_from_pieces(flat, len(directions)):
            y, jacobian = in_pieces(rows_of, flat, self.input_encoder, len(directions))
        else:
            y, rows = rows_of(flat)
            jacobian = self._full_precision(rows, self.input_encoder.T)
        jacobian = self._full_precision(decoder, jacobian) if is_field else jacobian
        q = self.decode(y).reshape(*z.shape[:-1], outputs)
        return q, self._by_m(jacobian.reshape(*q.shape, len(self.input_mean)), m)

    def encode(self, m: Tensor | np.ndarray) -> Tensor:
        """Return the reduced coordinates z of parameters."""
        m, mean = m if isinstance(m, Tensor) else torch.tensor(m), self.input_mean
        if m.ndim == 0 or m.shape[-1] != len(mean):
            raise InputError(
                f"The parameters have the shape {tuple(m.shape)}. This operator takes "
                f"(batch, {len(mean)}): one value for each row of `parameter_coordinates`."
            )
        m = m.to(mean.device)
        if (mask := self.input_logarithmic) is not None:
            m = torch.where(mask, torch.where(mask, m, 1.0).log(), m)
        return self._full_precision((m - mean).to(mean.dtype), self.input_encoder)

    def decode(self, y: Tensor) -> Tensor:
        """Return the outputs with the reduced coordinates y."""
        return self.output_mean + self._full_precision(y, self.output_decoder.T)

    def _by_m(self, rows: Tensor, m: Tensor | np.ndarray) -> Tensor:
        """Turn derivatives by the logarithms of some entries into derivatives by m."""
        if (mask := self.input_logarithmic) is None:
            return rows
        m = (m if isinstance(m, Tensor) else torch.tensor(m)).to(rows)
        return rows / torch.where(mask, m, 1.0)[..., None, :]

    def _basis(self, side: str) -> Basis:
        buffers = (self.get_buffer(f"{side}_{part}") for part in BASIS_PARTS)
        return Basis(*(buffer.cpu().double().numpy() for buffer in buffers))

    @staticmethod
    def _full_precision(left: Tensor, right: Tensor) -> Tensor:
        with torch.autocast(right.device.type, enabled=False):
            return left @ right
