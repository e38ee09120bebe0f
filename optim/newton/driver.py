"""`minimize`: Newton, subsampled Newton and Hessian-averaged Newton on a finite sum."""

import logging
import math
import sys
import time
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..arguments import check_choice, check_count, check_not_negative, require
from ..curvature.dense import refuse_oversized
from ..sampling.growth import BatchGrowth, NoiseEstimate, NormTest, batch_size, check_growth
from ..sampling.hessian_batches import Order
from .averaging import Weighting, averaged, check_averaging, safeguarded_solve
from .line_search import Armijo, check_line_search
from .objectives import FiniteSum, Objective, Point, Stream
from .result import Reason, Record, Result
from .sources import Source

logger = logging.getLogger(__name__)

Method = Literal["averaged", "subsampled", "newton"]
_LARGEST_STREAM_BATCH = 1 << 16
_ARMIJO = Armijo()
NEWTON_THETA = 0.1
"""After a full step the true gradient is the last batch's noise, so |g|^2 is twice the noise. A
norm test with theta = 0.5 then passes half of the time however large the noise is."""


def minimize(
    problem: Objective | Stream | Callable[..., Any],
    x0: Any = None,
    data: Any = (),
    *,
    method: Method = "averaged",
    hessian_samples: int | None = None,
    order: Order = "cyclic",
    weighting: Weighting = "weighted",
    power: float = 2.0,
    min_eigenvalue: float | None = None,
    line_search: Armijo | None = _ARMIJO,
    gradient_batch: BatchGrowth | None = None,
    tolerance: float | None = None,
    max_steps: int = 500,
    seed: int = 0,
    callback: Callable[[Tensor, Record], bool | None] | None = None,
) -> Result:
    """Minimise a mean of losses by x <- x - t M^-1 g, and say why the iteration stopped.

    `problem` is a `GeneralizedLinearModel`, a `FiniteSum`, a `Stream`, or a function
    `loss(x, *batch)` that stands for `FiniteSum(loss, data)`.

    M is the Hessian of all samples ("newton"), of `hessian_samples` of them ("subsampled"), or the
    average of all such Hessians so far ("averaged"; see `averaged` for `weighting` and `power`).
    Where the default sample size covers the data, the Hessian is exact and is not averaged. For
    `min_eigenvalue`, see `safeguarded_solve`. `line_search=None` takes t = 1.

    g is the full gradient, unless `gradient_batch` is a `NormTest`, a `GeometricGrowth` or a
    `GrowthSchedule`. A stream uses `NormTest(theta=0.1)` by default, and batches of at most 65536
    unless the rule has a `largest`.

    It has converged when |g| <= `tolerance`: 1e-8 by default, or 1e-5 in float32. A finite sum is
    judged by its full gradient, a stream by |g|^2 + V / b. `callback(x, record)` sees every
    iterate, and stops the iteration by returning True.

    >>> import torch
    >>> minimize(lambda x: (x - 2).cosh().sum(), torch.zeros(2)).x.round()
    tensor([2., 2.])
    """
    check_choice("method", method, get_args(Method))
    check_choice("order", order, get_args(Order))
    check_averaging(weighting, power, min_eigenvalue)
    check_line_search(line_search)
    check_count("max_steps", max_steps, 0)
    if gradient_batch is not None:
        check_growth("gradient_batch", gradient_batch)
    if not isinstance(problem, Objective | Stream):
        problem = FiniteSum(problem, data)
    elif not isinstance(data, tuple) or data:
        raise ValueError(f"A {type(problem).__name__} has its own data: leave `data` out.")
    if isinstance(problem, Stream):
        require("method", method, method != "newton", '"averaged" or "subsampled" for a stream')
        gradient_batch = gradient_batch or NormTest(theta=NEWTON_THETA)
    exact = sys.maxsize if method == "newton" else hessian_samples
    source = Source(problem, _as_real(x0), exact, order, seed)
    if method != "averaged" or (exact is None and source.hessian_samples == source.samples):
        weighting = "none"
    x = source.x0.detach().flatten().clone()
    refuse_oversized(len(x), x.dtype, x.device)
    if tolerance is None:
        tolerance = 1e-8 if x.dtype == torch.float64 else 1e-5
    check_not_negative("tolerance", tolerance)

    history: list[Record] = []
    gradients = _Gradients(source, gradient_batch, tolerance)
    started, length = time.perf_counter(), 0.0
    average: Tensor | None = None
    point: Point | None = None
    reason: Reason | None = None
    for step in range(max_steps + 1):
        point, reason = gradients.evaluate(step, x, point)
        record = Record(
            step,
            point.value,
            float(point.gradient.norm()),
            length,
            point.objective.samples,
            gradients.samples_used,
            step * source.hessian_samples,
            time.perf_counter() - started,
        )
        history.append(record)
        logger.debug("%s", record)
        if callback is not None and callback(x.view(source.x0.shape).clone(), record):
            reason = reason or "callback"
        if reason is not None or step == max_steps:
            break
        average = averaged(average, source.hessian_batch(step).hessian(x), step, weighting, power)
        if not average.isfinite().all():
            reason = "not_finite"
            break
        direction = -safeguarded_solve(average, point.gradient, min_eigenvalue)
        found = _advance(point, direction, line_search)
        if found is None:
            reason = "not_finite" if line_search is None else "line_search"
            break
        length, point = found
        x = point.x
    result = Result(x.view(source.x0.shape), reason or "max_steps", history)
    expected = result.reason in ("converged", "callback")
    logger.log(logging.INFO if expected else logging.WARNING, "minimize: %s", result.message)
    return result


class _Gradients:
    """Picks each iterate's gradient batch, and judges the gradient found there."""

    def __init__(self, source: Source, growth: BatchGrowth | None, tolerance: float) -> None:
        self._source, self._growth, self._tolerance = source, growth, tolerance
        self._size, self.samples_used = 0, 0
        self._noise: NoiseEstimate | None = None

    def evaluate(self, step: int, x: Tensor, last: Point | None) -> tuple[Point, Reason | None]:
        """`last` is the line search's point, which is reused if it saw all samples."""
        samples, size = self._source.samples, self._next_size(step)
        reused = last is not None and size == self._size == samples
        point = (
            last if last is not None and reused else self._source.gradient_batch(step, size).at(x)
        )
        self._size, self.samples_used = size, self.samples_used + size
        variance = 0.0
        if samples is None or (size < samples and self._growth and self._growth.needs_noise):
            variance = point.variance()
        norm = float(point.gradient.norm())
        self._noise = NoiseEstimate(variance, norm**2)
        if not math.isfinite(point.value + norm):
            return point, "not_finite"
        if samples is None:
            if size > 1 and norm**2 + variance / size <= self._tolerance**2:
                return point, "converged"
        elif norm <= self._tolerance:
            # A batch's gradient may vanish alone, and a reused point has gathered rounding errors.
            if reused or size < samples:
                point = self._source.gradient_batch(step, samples).at(x)
                self.samples_used += 0 if reused else samples
            return point, "converged" if point.gradient.norm() <= self._tolerance else None
        return point, "batch_limit" if self._is_stuck(step) else None

    def _next_size(self, step: int) -> int:
        samples = self._source.samples
        if self._growth is None:
            assert samples is not None
            return samples
        size = batch_size(self._growth, step, self._size, samples, self._noise)
        return size if samples or self._growth.largest else min(size, _LARGEST_STREAM_BATCH)

    def _is_stuck(self, step: int) -> bool:
        """Return whether the norm test wants a larger batch than it may have."""
        growth, samples = self._growth, self._source.samples
        if growth is None or not growth.needs_noise or self._size == samples:
            return False
        wanted = growth.wanted(step + 1, self._size, samples, self._noise)
        return wanted > self._size == self._next_size(step + 1)


def _advance(point: Point, direction: Tensor, rule: Armijo | None) -> tuple[float, Point] | None:
    trial = point.along(direction)
    if rule is not None:
        return rule.search(point, direction, trial, torch.finfo(direction.dtype).eps)
    full = trial(1.0)
    return (1.0, full) if math.isfinite(full.value) else None


def _as_real(x0: Any) -> Tensor | None:
    if x0 is None:
        return None
    x = torch.as_tensor(x0, dtype=None if hasattr(x0, "dtype") else torch.float64)
    if not (x.is_floating_point() or x.is_complex()):
        x = x.double()
    require("x0", x.dtype, x.dtype in (torch.float32, torch.float64), "float32 or float64")
    return x
