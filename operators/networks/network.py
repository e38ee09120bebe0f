"""What a built-in network declares about itself."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self

from torch import nn

from dinokit.data.description import SizedDescription
from dinokit.operators.networks.geometry import Spaces


class Network(nn.Module):
    """A map from the input basis's coordinates (batch, rank) to the output basis's.

    It may define `value_and_rows`, where that is quicker than autograd: see `rows.py`.
    """

    is_spatial: ClassVar[bool] = False
    """Whether it works in physical space, where single coordinates must not be rescaled."""
    is_real: ClassVar[bool] = True
    """Whether it needs only real products, which may run in bfloat16 and in a CUDA graph."""
    can_widen: ClassVar[bool] = False
    """Whether its weights for more coordinates, if filled up with zeros, give the same function."""
    defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """Training settings that replace the recipe's."""
    soap: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """The `lr`, `weight_decay` and other options that replace the recipe's for that optimizer."""
    is_full_resolution: ClassVar[bool] = False
    """Whether its coordinates are all nodal values, and not those of two small bases."""

    @classmethod
    def replaces_bases(cls, about: SizedDescription) -> bool:
        """Whether `train` should choose it for these parts, if their bases lose too much."""
        return False

    @classmethod
    def defaults_for(cls, samples: int, recipe: str) -> Mapping[str, Any]:
        """Return `defaults`, with those that depend on the number of training samples."""
        return cls.defaults

    @classmethod
    def between(cls, spaces: Spaces, *, width: int, depth: int, **_: Any) -> Self:
        """Build it from the sizes of an `Architecture`."""
        return cls(spaces.input_basis.rank, spaces.output_basis.rank, width=width, depth=depth)

    def for_export(self) -> nn.Module:
        """Return the same function in operations that torch's exporters can take."""
        return self
