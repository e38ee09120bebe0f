"""Rules for the size of the next gradient batch. They hold no state."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..arguments import check_count, check_not_negative, require


class NoiseEstimate(NamedTuple):
    """What one batch says of its own gradient g.

    >>> NoiseEstimate(variance=4.0, squared_norm=0.5).variance
    4.0
    """

    variance: float
    """The sample variance V = sum |g_i - g|^2 / (b - 1) of the samples' gradients."""
    squared_norm: float
    """|g|^2."""


class BatchGrowth(Protocol):
    """A rule for the size of batch number `step` = 0, 1, ..."""

    @property
    def needs_noise(self) -> bool: ...

    @property
    def largest(self) -> int | None: ...

    def wanted(self, step: int, last: int, samples: int | None, noise: NoiseEstimate | None) -> int:
        """Return the size, given the last size (0 at first) and the last batch's noise."""


def check_growth(name: str, rule: object) -> None:
    wanted = "a NormTest, GeometricGrowth or GrowthSchedule, such as GrowthSchedule({0: 64})"
    require(name, rule, hasattr(rule, "wanted"), wanted)


def batch_size(
    rule: BatchGrowth, step: int, last: int, samples: int | None, noise: NoiseEstimate | None = None
) -> int:
    """Return the size that the rule wants, within its limit and the number of samples."""
    limits = [limit for limit in (rule.largest, samples) if limit is not None]
    return min([rule.wanted(step, last, samples, noise), *limits])


@dataclass(frozen=True)
class NormTest:
    """Grow the batch when its gradient g is too noisy.

    The aim is E|g - grad f|^2 <= theta |grad f|^2 + iota_t, with iota_t = iota iota_decay^t, or
    iota / (t + 1)^iota_power if that is given, as suits a problem that is not strongly convex. With
    Tol = theta |g|^2 + iota_t, a batch of b out of n samples passes if (1 - b/n) V / b <= Tol.
    Otherwise (derived) b <- ceil(V / (Tol + V/n)), but at most `max_growth` b. As |g|^2 includes
    the noise under test, theta must be below 1.

    >>> from dinokit.optim import GrowingBatchSampler
    >>> sampler = GrowingBatchSampler(1000, NormTest(initial=8))
    >>> first = next(iter(sampler))
    >>> sampler.step(NoiseEstimate(variance=100.0, squared_norm=1.0))
    >>> len(first), sampler.batch_size
    (8, 16)
    """

    initial: int = 32
    theta: float = field(default=0.5, kw_only=True)
    iota: float = field(default=0.0, kw_only=True)
    iota_decay: float = field(default=0.9, kw_only=True)
    iota_power: float | None = field(default=None, kw_only=True)
    max_growth: float = field(default=2.0, kw_only=True)
    largest: int | None = field(default=None, kw_only=True)
    needs_noise = True

    def __post_init__(self) -> None:
        check_count("initial", self.initial, 2)
        require("theta", self.theta, 0 <= self.theta < 1, "in [0, 1)")
        check_not_negative("iota", self.iota)
        require("iota_decay", self.iota_decay, 0 <= self.iota_decay < 1, "in [0, 1)")
        if (power := self.iota_power) is not None:
            require("iota_power", power, 1 < power < math.inf, "finite and above 1")
        require("max_growth", self.max_growth, 1 < self.max_growth < math.inf, "finite and above 1")
        if self.largest is not None:
            check_count("largest", self.largest, self.initial)

    def wanted(self, step: int, last: int, samples: int | None, noise: NoiseEstimate | None) -> int:
        if not last:
            return self.initial
        if noise is None or not math.isfinite(sum(noise)):
            return last
        share = self.iota_decay ** (step - 1) if self.iota_power is None else step**-self.iota_power
        tolerance = self.theta * noise.squared_norm + self.iota * share
        allowed = tolerance + (noise.variance / samples if samples else 0.0)
        if noise.variance <= last * allowed:
            return last
        needed = noise.variance / allowed if allowed else math.inf
        return math.ceil(min(needed, self.max_growth * last) - 1e-9)


@dataclass(frozen=True)
class GrowthSchedule:
    """Fixed batch sizes: a function of the step, or a table from first step to size.

    `largest` limits the size.

    >>> from dinokit.optim import GrowingBatchSampler
    >>> [len(batch) for batch in GrowingBatchSampler(12, GrowthSchedule({0: 2, 2: 4}))]
    [2, 2, 4, 4]
    """

    sizes: Callable[[int], float] | Mapping[int, int]
    largest: int | None = field(default=None, kw_only=True)
    needs_noise = False

    def __post_init__(self) -> None:
        valid = 0 in self.sizes if isinstance(self.sizes, Mapping) else callable(self.sizes)
        require("sizes", self.sizes, valid, "a function of the step, or a dict from step 0 on")
        if self.largest is not None:
            check_count("largest", self.largest)

    def wanted(self, step: int, last: int, samples: int | None, noise: NoiseEstimate | None) -> int:
        size: float
        if isinstance(self.sizes, Mapping):
            size = self.sizes[max(start for start in self.sizes if start <= step)]
        else:
            size = self.sizes(step)
        require(f"sizes({step})", size, 1 <= size < math.inf, "finite and at least 1")
        return math.ceil(size)


@dataclass(frozen=True)
class GeometricGrowth:
    """Batches of ceil(initial factor^(step // every)) samples.

    `largest` limits the size.

    >>> from dinokit.optim import GrowingBatchSampler
    >>> [len(batch) for batch in GrowingBatchSampler(14, GeometricGrowth(2))]
    [2, 4, 8]
    """

    initial: int
    factor: float = 2.0
    every: int = field(default=1, kw_only=True)
    largest: int | None = field(default=None, kw_only=True)
    needs_noise = False

    def __post_init__(self) -> None:
        check_count("initial", self.initial)
        check_count("every", self.every)
        require("factor", self.factor, 1 <= self.factor < math.inf, "finite and at least 1")
        if self.largest is not None:
            check_count("largest", self.largest, self.initial)

    def wanted(self, step: int, last: int, samples: int | None, noise: NoiseEstimate | None) -> int:
        # Sizes stop at 2^62, long before the power would overflow.
        most = 62 / math.log2(self.factor) if self.factor > 1 else 0
        return math.ceil(self.initial * self.factor ** min(step // self.every, most) - 1e-9)
