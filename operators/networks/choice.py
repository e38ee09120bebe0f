"""Building a network from the description that a model file keeps."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field
from torch import nn

from dinokit.data import InputError
from dinokit.data.support.settings import Settings
from dinokit.operators.networks.deeponet import DeepONet
from dinokit.operators.networks.dense import MLP, ResidualNetwork
from dinokit.operators.networks.fno import FNO
from dinokit.operators.networks.geometry import Spaces

Kind = Literal["residual", "mlp", "deeponet", "fno"]
NetworkFactory = Callable[[int, int], nn.Module]
"""Builds a user's network for so many inputs and outputs."""


class Architecture(Settings):
    """One of the built-in networks."""

    kind: Kind
    width: int = Field(ge=1, le=8192)
    depth: int = Field(ge=1, le=64)
    modes: int = Field(ge=1)
    """The Fourier modes along each axis, for `fno`."""

    @property
    def is_spatial(self) -> bool:
        """Whether the network works in physical space, where coordinates must not be rescaled."""
        return self.kind in ("deeponet", "fno")


def build_network(choice: Architecture | NetworkFactory | nn.Module, spaces: Spaces) -> nn.Module:
    """Return a network from the input basis's coordinates to the output basis's."""
    ranks = spaces.input_basis.rank, spaces.output_basis.rank
    if not isinstance(choice, Architecture):
        network = choice if isinstance(choice, nn.Module) else choice(*ranks)
        if not isinstance(network, nn.Module):
            raise InputError(f"The network must be a torch module, not {type(network).__name__}.")
        return network
    size = {"width": choice.width, "depth": choice.depth}
    if choice.kind == "fno":
        return FNO(spaces, modes=choice.modes, **size)
    if choice.kind == "deeponet":
        return DeepONet(spaces, **size)
    return (MLP if choice.kind == "mlp" else ResidualNetwork)(*ranks, **size)
