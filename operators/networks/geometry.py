"""The places in space behind a network's inputs and outputs."""

from dataclasses import dataclass

import numpy as np

from dinokit.data import Basis, InputError, Space
from dinokit.data.description import SizedDescription


@dataclass(frozen=True)
class Spaces:
    """What a network that works in physical space needs to know."""

    description: SizedDescription
    input_basis: Basis
    output_basis: Basis

    @property
    def unit_decoder(self) -> np.ndarray:
        """The input decoder, scaled so that coordinates of unit size give each part unit size."""
        decoder = self.input_basis.decoder
        return decoder / _sizes(self.description.parameters, decoder)

    @property
    def unit_encoder(self) -> np.ndarray:
        """The output encoder, scaled so that values of unit size get coordinates of unit size."""
        return self.output_basis.encoder * _sizes(
            self.description.outputs, self.output_basis.decoder
        )

    def nodes(self, side: str, architecture: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the point and the channel of each "parameter" or "output".

        The points are scaled so that the domain is the unit box. Each component of each part, at
        each time and in each experiment, is one channel.
        """
        space: Space = getattr(self.description, f"{side}s")
        if (points := space.coordinates) is None:
            raise InputError(
                f"The {architecture} architecture needs {side}_coordinates for every part, and "
                "this dataset lacks them. Use the residual architecture."
            )
        box = points if (nodes := self.description.parameter_coordinates) is None else nodes
        unit = (points - box.min(axis=0)) / np.where((span := np.ptp(box, axis=0)) > 0, span, 1.0)
        return unit, _repetitions(unit) if space.is_anonymous else _channels(space)


def _sizes(space: Space, decoder: np.ndarray) -> np.ndarray:
    """Return for each row the root mean square length of its part's rows."""
    sizes = {
        p.name: np.sqrt(np.square(decoder[p.entries]).sum(axis=1).mean()) or 1.0 for p in space
    }
    return space.join(sizes)[:, None]


def _channels(space: Space) -> np.ndarray:
    channels, first = np.empty(space.size, dtype=np.int64), 0
    for part in space:
        own = first + np.arange(part.frames * part.components).reshape(part.frames, 1, -1)
        channels[part.entries] = own.repeat(part.size // own.size, axis=1).ravel()
        first += own.size
    return channels


def _repetitions(points: np.ndarray) -> np.ndarray:
    """Return each entry's number among those at the same point."""
    place = np.unique(points.round(9), axis=0, return_inverse=True)[1]
    order = np.argsort(place, kind="stable")
    numbers = np.empty(len(points), dtype=np.int64)
    numbers[order] = np.arange(len(points)) - np.searchsorted(place[order], place[order])
    return numbers
