"""A Fourier neural operator in real arithmetic, since the exporters cannot differentiate FFTs."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from dinokit.operators.networks.fno import FNO


class RealFNO(nn.Module):
    """The same function as `network`, by products with the waves of its few modes."""

    def __init__(self, network: FNO) -> None:
        super().__init__()
        grid, kept = network.padded, network.get_buffer("layers.0.kept")
        half, axes = (*grid[:-1], grid[-1] // 2 + 1), tuple(range(1, len(grid) + 1))
        modes = nn.functional.one_hot(kept, math.prod(half)).unflatten(1, half).float()
        inverse = torch.cat([torch.fft.irfftn(unit * modes, grid, axes) for unit in (1 + 0j, 1j)])
        forward = torch.fft.fftn(modes, grid, axes).flatten(1)
        waves = torch.cat([forward.real, forward.imag]), inverse.flatten(1).T.contiguous()
        self.layers = nn.Sequential(*(_RealLayer(layer, *waves) for layer in network.layers))
        self.project, components = network.project, network.decoder.shape[1]
        of_field, of_place = network.lift.weight.tensor_split([components], dim=1)
        at_zero = nn.functional.linear(network.positions, of_place, network.lift.bias)
        self.lift = nn.Buffer(of_field.T.contiguous())
        self.decoder = nn.Buffer(_padded(network.decoder, network).flatten(0, 1).T.contiguous())
        self.at_zero = nn.Buffer(_padded(at_zero.flatten(0, -2), network))
        self.readout = nn.Buffer(_padded(network.readout, network).flatten(0, 1))

    def forward(self, x: Tensor) -> Tensor:
        field = (x @ self.decoder).unflatten(1, (-1, self.lift.shape[0]))
        h = self.layers((field[..., None] * self.lift).sum(dim=2) + self.at_zero)
        return self.project(h).flatten(1) @ self.readout


def _padded(rows: Tensor, network: FNO) -> Tensor:
    """Turn a row for each point of the grid into one for each point of the padded grid."""
    whole = rows.new_zeros(*network.padded, *rows.shape[1:])
    whole[tuple(map(slice, network.grid))] = rows.unflatten(0, network.grid)
    return whole.flatten(0, len(network.grid) - 1)


class _RealLayer(nn.Module):
    forward_waves: Tensor
    inverse_waves: Tensor
    mixing: Tensor

    def __init__(self, layer: nn.Module, forward_waves: Tensor, inverse_waves: Tensor) -> None:
        super().__init__()
        self.local = layer.get_submodule("local")
        real, imaginary = layer.get_parameter("spectral").unbind(-1)
        rows = torch.cat([real, imaginary], dim=2), torch.cat([-imaginary, real], dim=2)
        self.register_buffer("mixing", torch.cat(rows, dim=1))
        self.register_buffer("forward_waves", forward_waves)
        self.register_buffer("inverse_waves", inverse_waves)

    def forward(self, h: Tensor) -> Tensor:
        low = torch.cat((self.forward_waves @ h).chunk(2, dim=1), dim=2)
        mixed = (low.transpose(0, 1) @ self.mixing).transpose(0, 1)
        smooth = self.inverse_waves @ torch.cat(mixed.chunk(2, dim=2), dim=1)
        return h + nn.functional.gelu(self.local(h) + smooth)
