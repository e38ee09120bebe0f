"""The settings of an optimization, of a choice of sensors and of a sensitivity analysis."""

from typing import Literal

from pydantic import Field, NonNegativeFloat

from dinokit.data.support.limits import LARGEST
from dinokit.data.support.settings import Settings


class OptimizationSettings(Settings):
    """Everything that steers `optimize`. A value left at None is chosen to suit the model.

    >>> OptimizationSettings(risk="cvar:0.95").risk
    'cvar:0.95'
    """

    risk: str = "mean"
    """mean, mean-variance:WEIGHT or cvar:LEVEL."""
    controls: tuple[str, ...] | None = None
    """The parts to choose. By default they are those that the model marks as controls."""
    weights: dict[str, NonNegativeFloat] | None = None
    """The factor of each output part's squared distance to the target."""
    budget: float | None = None
    """The most that the cost may be. The cost is then a constraint, and not added to the risk."""
    probability: float = Field(default=0.95, gt=0, lt=1)
    """The least probability with which the constraint must hold."""
    samples: int | None = Field(default=None, ge=2, le=LARGEST.samples)
    """The draws over which the risk is minimized: 4096 for an operator, 256 for a true model."""
    test_samples: int | None = Field(default=None, ge=8, le=LARGEST.samples)
    """The fresh draws on which an operator judges the result: four times the usual `samples`."""
    solves: int | None = Field(default=None, ge=8, le=LARGEST.samples)
    """The fresh draws on which a true model does: 256, or enough to put 20 in the tail."""
    refine: int = Field(default=0, ge=0, le=100)
    """How often to train the operator on true solves near the optimum, and to optimize again."""
    refine_samples: int = Field(default=128, ge=16, le=LARGEST.samples)
    """The true solves of each round."""
    refine_steps: int = Field(default=500, ge=1, le=LARGEST.steps)
    iterations: int = Field(default=500, ge=1, le=LARGEST.steps)
    least_gain: float = Field(default=1e-4, ge=0)
    """Stop when ten iterations gain less than this share of the risk, and of all gain so far."""
    seed: int = Field(default=0, ge=0, lt=2**63)


class DesignSettings(Settings):
    """Everything that steers `design`. A value left at None is chosen to suit the model.

    >>> DesignSettings().criterion
    'information'
    """

    criterion: Literal["information", "variance"] = "information"
    parts: tuple[str, ...] | None = None
    """The parts of the output that a sensor reads."""
    samples: int | None = Field(default=None, ge=2, le=LARGEST.size)
    """The draws over which the criterion is averaged: 128 for an operator, 32 for a true model."""
    solves: int = Field(default=64, ge=2, le=LARGEST.size)
    """The fresh draws on which a true model judges the result."""
    seed: int = Field(default=0, ge=0, lt=2**63)


class SensitivitySettings(Settings):
    """Everything that steers `sensitivity`. A value left at None is chosen to suit the model.

    >>> SensitivitySettings(samples=1024).confidence
    0.95
    """

    samples: int | None = Field(default=None, ge=16, le=LARGEST.samples)
    """Pairs of draws, each of which takes two evaluations and one more for each index. By default
    8192 for an operator, and for a true model as many as take about 10,000 solves."""
    map_samples: int | None = Field(default=None, ge=0, le=LARGEST.samples)
    """The draws for the map of a field: 128 for an operator, 32 for a true model. 0 omits it."""
    confidence: float = Field(default=0.95, gt=0, lt=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
