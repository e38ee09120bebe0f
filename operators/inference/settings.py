"""The settings of an inversion and of a forward propagation."""

from typing import Annotated, Literal

from pydantic import Field

from dinokit.data import InputError
from dinokit.data.support.limits import LARGEST
from dinokit.data.support.settings import Settings, unknown_name
from dinokit.operators.inference.mcmc.catalogue import SAMPLERS

_OF_CHAINS = {"sampler", "chains", "draws", "warmup", "subchain", "solves"}


class InferenceSettings(Settings):
    """Everything that steers an inversion. A value left at None is chosen by the method.

    >>> InferenceSettings(method="mcmc", chains=4).samples
    100
    """

    method: Literal["map", "laplace", "mcmc"] = "laplace"
    seed: int = Field(default=0, ge=0, lt=2**63)
    samples: int = Field(default=100, ge=0, le=LARGEST.samples)
    """How many whole parameters to keep."""
    operator_error: bool = True
    """Whether an operator's error on its held-out samples adds to the noise."""

    starts: int | None = Field(default=None, ge=1, le=LARGEST.chains)
    """From how many points to search for modes."""
    map_tolerance: float | None = Field(default=None, gt=0)
    """Stop at a Gauss-Newton step of so many posterior standard deviations."""
    map_steps: int = Field(default=200, ge=1, le=LARGEST.steps)
    hessian_rank: int | None = Field(default=None, ge=1)
    """The most directions in which the Laplace approximation departs from the prior."""

    sampler: str | None = None
    """hmc, or pcn, which is the default for a prior with sharp steps."""
    chains: int | None = Field(default=None, ge=1, le=LARGEST.chains)
    draws: int | None = Field(default=None, ge=4, le=LARGEST.steps)
    """For each chain, after the warm-up."""
    warmup: int | None = Field(default=None, ge=0, le=LARGEST.steps)
    subchain: int | None = Field(default=None, ge=1, le=LARGEST.steps)
    """The operator's steps for each true solve, in delayed acceptance."""
    solves: int | None = Field(default=None, ge=0, le=LARGEST.samples)
    """The most true solves on which the operator is trained on, before delayed acceptance."""
    device: str | None = None
    """Where chains on an operator run. None is its own GPU if they are many, and else the CPU."""

    def require_used(self) -> None:
        """Raise for an unknown sampler, or if chains were set up for a method that has none."""
        if self.sampler is not None and self.sampler not in SAMPLERS:
            raise unknown_name("sampler", self.sampler, SAMPLERS)
        given = self.model_dump(include=_OF_CHAINS, exclude_defaults=True)
        if given and self.method != "mcmc":
            raise InputError(
                f"The setting {next(iter(given))!r} is for the method mcmc, and the method is "
                f"{self.method}. Change the method, or leave the setting out."
            )


class PropagationSettings(Settings):
    """Everything that steers the propagation of the prior to the outputs.

    >>> PropagationSettings(quantiles=[0.01, 0.99]).quantiles
    (0.01, 0.99)
    """

    seed: int = Field(default=0, ge=0, lt=2**63)
    samples: int = Field(default=20_000, ge=2, le=LARGEST.samples)
    """Draws for the operator."""
    solves: int = Field(default=200, ge=4, le=LARGEST.samples)
    """Draws for the true model, where there is one."""
    quantiles: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.05, 0.5, 0.95)
