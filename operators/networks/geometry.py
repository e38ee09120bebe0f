"""The places in space behind a network's inputs and outputs."""

from dataclasses import dataclass

import numpy as np

from dinokit.data import Basis, Description, InputError


@dataclass(frozen=True)
class Spaces:
    """What a network that works in physical space needs to know."""

    description: Description
    input_basis: Basis
    output_basis: Basis

    @property
    def unit_encoder(self) -> np.ndarray:
        """The output encoder, scaled so that values of unit size get coordinates of unit size."""
        basis = self.output_basis
        return basis.encoder * np.sqrt(np.square(basis.decoder).mean() * basis.rank)

    def nodes(self, name: str, architecture: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the description's points `name`, scaled so that the domain is the unit box, and
        the component of each: its number among the entries at the same point."""
        points, nodes = getattr(self.description, name), self.description.parameter_coordinates
        if points is None:
            raise InputError(
                f"The {architecture} architecture needs {name}, and this dataset has none. "
                "Use the residual architecture."
            )
        box = points if nodes is None else nodes
        unit = (points - box.min(axis=0)) / np.where((span := np.ptp(box, axis=0)) > 0, span, 1.0)
        place = np.unique(unit.round(9), axis=0, return_inverse=True)[1]
        order = np.argsort(place, kind="stable")
        components = np.empty(len(points), dtype=np.int64)
        components[order] = np.arange(len(points)) - np.searchsorted(place[order], place[order])
        return unit, components
