"""The parts from which `Composed` builds an optimizer."""

from .automatic import Automatic
from .decays import Decay, InsideMomentum, Proximal, WithStepSize
from .directions import Adam, Curvature, Plain
from .eigenbasis import Eigenbasis
from .momenta import Average, HeavyBall, Inertia, Momentum, Sum
from .orthogonal import Orthogonal
from .step_sizes import NGN, BatchNGN, CoordinateNGN, Fixed, Polyak, PolyakAhead, PolyakOnAverage

__all__ = [
    "NGN",
    "Adam",
    "Automatic",
    "Average",
    "BatchNGN",
    "CoordinateNGN",
    "Curvature",
    "Decay",
    "Eigenbasis",
    "Fixed",
    "HeavyBall",
    "Inertia",
    "InsideMomentum",
    "Momentum",
    "Orthogonal",
    "Plain",
    "Polyak",
    "PolyakAhead",
    "PolyakOnAverage",
    "Proximal",
    "Sum",
    "WithStepSize",
]
