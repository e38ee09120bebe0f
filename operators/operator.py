"""The operator: a network between two reduced bases."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dinokit.data import Basis, InputError
from dinokit.data.description import SizedDescription
from dinokit.data.store.records import as_stored
from dinokit.data.support.limits import require_memory
from dinokit.data.transfer import transfer
from dinokit.operators.failures import Failures
from dinokit.operators.moving import moved_spaces, wanted_description
from dinokit.operators.networks.choice import Architecture, NetworkFactory, build_network
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.rows import value_and_rows
from dinokit.operators.networks.sparse import SparseMatrix
from dinokit.operators.products import gains_from_pieces, in_pieces

BASIS_PARTS = ("encoder", "decoder", "mean", "eigenvalues")
_COPIES = 4  # Of a Jacobian, while sparse bases are applied to it.
type Matrix = Tensor | SparseMatrix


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
    """y = offset + linear z + output_scale * network(input_scale * z), in reduced coordinates.

    A full-resolution network has no `linear` term.
    """

    input_scale: Tensor
    output_scale: Tensor
    linear: Tensor | None
    offset: Tensor

    def __init__(self, network: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("input_scale", torch.ones(inputs, dtype=torch.float32))
        self.register_buffer("output_scale", torch.ones(outputs, dtype=torch.float32))
        is_full = getattr(network, "is_full_resolution", False)
        linear = None if is_full else torch.zeros(outputs, inputs, dtype=torch.float32)
        self.register_buffer("linear", linear)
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
            if self.linear is None:
                y = torch.addcmul(self.offset, y, self.output_scale)
                return y if rows is None else (y, rows * self.input_scale)
            y = torch.addcmul(
                nn.functional.linear(z, self.linear, self.offset), y, self.output_scale
            )
            if directions is None or rows is None:
                return y
            return y, torch.addcmul(directions @ self.linear, rows.to(z.dtype), self.input_scale)

    def weigh_rows(self, rows: Tensor) -> Tensor:
        """Return the numbers whose squares the Jacobian loss sums, for rows (..., inputs)."""
        own = getattr(self.network, "weigh_rows", None)
        return rows if own is None else own(rows)


class Operator(nn.Module):
    """A surrogate of the map from physical parameters m (..., dM) to physical outputs q (..., dQ).

    It is `decode(reduced(encode(m)))`. The bases are buffers, so they follow `.to()` and are part
    of `state_dict()`. Inputs may be tensors or arrays of any real type. A full-resolution
    operator has sparse bases, which only scale each nodal value.

    `train` and `load_operator` return one. It is built from a `network` and the `spaces` with the
    bases, and from those that the network was `built_for` if they differ.

        >>> from dinokit.operators import train
        >>> m = np.random.default_rng(0).standard_normal((20, 3))
        >>> operator = train({"parameters": m, "outputs": m[:, :2]}, epochs=1).operator
        >>> operator(m).shape, operator.jacobian(m[0]).shape
        (torch.Size([20, 2]), torch.Size([2, 3]))
    """

    input_encoder: Matrix
    input_mean: Tensor
    input_logarithmic: Tensor | None
    output_encoder: Matrix
    output_decoder: Matrix
    output_mean: Tensor

    def __init__(
        self,
        network: Architecture | NetworkFactory | nn.Module,
        spaces: Spaces,
        built_for: Spaces | None = None,
    ) -> None:
        super().__init__()
        self.built_for = built_for
        """For the result of `on`, the spaces of training."""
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
        self._set_bases(spaces)
        ranks = spaces.input_basis.rank, spaces.output_basis.rank
        self.reduced = ReducedOperator(build_network(network, built_for or spaces), *ranks)

    def on(self, parameters: Any = None, outputs: Any = None) -> Operator:
        """Return a copy that takes and gives its fields on another mesh of the same domain.

        `parameters` is a problem, a dataset or a description, for both sides. Or it is the new
        nodes (n, dimension) of the input, as `outputs` are any points at which to give a field. A
        side may also be a `Part`, a `Space`, or a dictionary with the points of some parts by name.
        A new mesh keeps no prior, unless it comes with one.

            >>> from dinokit.data import import_dataset
            >>> from dinokit.operators import train
            >>> m, x = np.random.default_rng(0).standard_normal((20, 5)), np.linspace(0, 1, 5)
            >>> arrays = {"parameters": m, "outputs": m[:, :2], "parameter_coordinates": x[:, None]}
            >>> operator = train(arrays, epochs=1).operator
            >>> operator.on(np.linspace(0, 1, 9)[:, None])(np.zeros(9)).shape
            torch.Size([2])
        """
        own = Spaces(self.description, self.input_basis, self.output_basis)
        spaces = moved_spaces(own, wanted_description(self.description, parameters, outputs))
        with torch.inference_mode(False):
            other = copy.deepcopy(self)
            other.description = as_stored(spaces.description).sized(0, 0)  # Without its problem.
            other.built_for = self.built_for or own
            other._set_bases(spaces)
            if (held := self.held_out) is not None:
                there = transfer(self.description.outputs, spaces.description.outputs)
                other.held_out = held._replace(outputs=(held.outputs @ there.T).astype(np.float32))
            return other.to(self.input_mean)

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
        y, rows = self.reduced(z, times(directions, self.output_decoder))
        return self.decode(y), self._by_m(times(rows, self.input_encoder, transposed=True), m)

    def jacobian(self, m: Tensor | np.ndarray) -> Tensor:
        """Return J = dq/dm, (..., dQ, dM)."""
        return self.value_and_jacobian(m)[1]

    def value_and_jacobian(self, m: Tensor | np.ndarray) -> tuple[Tensor, Tensor]:
        """Return q and J from one pass through the network. It is quickest under `no_grad`."""
        z, decoder = self.encode(m), self.output_decoder
        outputs, rank = decoder.shape
        is_field = outputs > rank
        if isinstance(decoder, SparseMatrix) and not torch.compiler.is_exporting():
            size = _COPIES * z.nbytes // z.shape[-1] * outputs * len(self.input_mean)
            require_memory(size, "These Jacobians", "Ask for some rows: operator(m, directions).")
        if isinstance(decoder, Tensor) and not is_field:
            directions = decoder
        else:
            directions = torch.eye(min(outputs, rank), dtype=z.dtype, device=z.device)
            directions = directions if is_field else times(directions, decoder)
        flat, rows_of = (
            z.reshape(-1, z.shape[-1]),
            partial(self.reduced, directions=directions[None]),
        )
        if isinstance(self.input_encoder, Tensor) and gains_from_pieces(flat, len(directions)):
            y, jacobian = in_pieces(rows_of, flat, self.input_encoder, len(directions))
        else:
            y, rows = rows_of(flat)
            jacobian = times(rows, self.input_encoder, transposed=True)
        if is_field and isinstance(decoder, Tensor):
            jacobian = times(decoder, jacobian)
        elif is_field:
            jacobian = times(jacobian.mT, decoder, transposed=True).mT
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
        return times((m - mean).to(mean.dtype), self.input_encoder)

    def decode(self, y: Tensor) -> Tensor:
        """Return the outputs with the reduced coordinates y."""
        return self.output_mean + times(y, self.output_decoder, transposed=True)

    def _by_m(self, rows: Tensor, m: Tensor | np.ndarray) -> Tensor:
        """Turn derivatives by the logarithms of some entries into derivatives by m."""
        if (mask := self.input_logarithmic) is None:
            return rows
        m = (m if isinstance(m, Tensor) else torch.tensor(m)).to(rows)
        return rows / torch.where(mask, m, 1.0)[..., None, :]

    def _set_bases(self, spaces: Spaces) -> None:
        for side, basis in (("input", spaces.input_basis), ("output", spaces.output_basis)):
            for part in BASIS_PARTS:
                if isinstance(array := getattr(basis, part), np.ndarray):
                    tensor = torch.from_numpy(np.array(array, dtype=np.float32, order="C"))
                    self.register_buffer(f"{side}_{part}", tensor)
                else:
                    self.add_module(f"{side}_{part}", SparseMatrix(array))
        mask = spaces.input_basis.logarithmic
        self.register_buffer("input_logarithmic", None if mask is None else torch.tensor(mask))

    def _basis(self, side: str) -> Basis:
        parts = (getattr(self, f"{side}_{part}") for part in BASIS_PARTS)
        arrays = (p.cpu().double().numpy() if isinstance(p, Tensor) else p.matrix for p in parts)
        return Basis(*(array.astype(np.float64, copy=False) for array in arrays))


def times(rows: Tensor, matrix: Matrix, *, transposed: bool = False) -> Tensor:
    """Return `rows @ matrix` or `rows @ matrix.T`, in full precision also under autocast."""
    if isinstance(matrix, SparseMatrix):
        return matrix.times_transposed(rows) if transposed else matrix.times(rows)
    with torch.autocast(matrix.device.type, enabled=False):
        return rows @ (matrix.T if transposed else matrix)
