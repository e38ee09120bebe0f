"""Building a network from the description that a model file keeps."""

from collections.abc import Callable

from pydantic import Field, field_validator
from torch import nn

from dinokit.data import InputError
from dinokit.data.support.settings import Settings
from dinokit.operators.networks.attention import AttentionNetwork
from dinokit.operators.networks.deeponet import DeepONet
from dinokit.operators.networks.dense import MLP, ResidualNetwork
from dinokit.operators.networks.fno import FNO
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.network import Network
from dinokit.operators.networks.spectral import SpectralNetwork

NETWORKS: dict[str, type[Network]] = {
    "residual": ResidualNetwork,
    "mlp": MLP,
    "deeponet": DeepONet,
    "spectral": SpectralNetwork,
    "attention": AttentionNetwork,
    "reduced-fno": FNO,
}
NetworkFactory = Callable[[int, int], nn.Module]
"""Builds a user's network for so many inputs and outputs."""


class Architecture(Settings):
    """One of the built-in networks."""

    kind: str
    width: int = Field(ge=1, le=8192)
    depth: int = Field(ge=1, le=64)
    modes: int = Field(ge=1)
    """The waves along each axis for `spectral`, and the root of the slices for `attention`."""

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str) -> str:
        kind = "reduced-fno" if kind == "fno" else kind  # Its name in the files of dinokit 0.2.
        if kind not in NETWORKS:
            raise ValueError(f"it must be one of {', '.join(NETWORKS)}")
        return kind


def build_network(choice: Architecture | NetworkFactory | nn.Module, spaces: Spaces) -> nn.Module:
    """Return a network from the input basis's coordinates to the output basis's."""
    ranks = spaces.input_basis.rank, spaces.output_basis.rank
    if not isinstance(choice, Architecture):
        network = choice if isinstance(choice, nn.Module) else choice(*ranks)
        if not isinstance(network, nn.Module):
            raise InputError(f"The network must be a torch module, not {type(network).__name__}.")
        return network
    return NETWORKS[choice.kind].between(spaces, **choice.model_dump(exclude={"kind"}))
