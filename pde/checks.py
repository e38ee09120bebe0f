"""Testing a model's derivatives against its values, and measuring what a sample costs."""

import contextlib
import statistics
import time
from dataclasses import dataclass

import numpy as np

from dinokit.data.model import Linearization, Model
from dinokit.pde.generation.run import prepare_sampler
from dinokit.pde.generation.sampling import GenerationSettings, Sampler

_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ModelCheck:
    """What `check_model` found."""

    parameters: int
    outputs: int
    taylor_order: float | None
    """The rate at which q(m + h dm) - q(m) - h J dm falls: 2. None where q is linear in m."""
    adjoint_error: float
    """The relative gap between <J dm, w> and <dm, J^T w>."""
    jacobian_error: float | None
    """The relative gap between `jacobian() @ dm` and `jvp(dm)`. None for a large output."""
    seconds_per_sample: float
    bytes_per_sample: int

    @property
    def faults(self) -> list[str]:
        """A sentence for each check that failed."""
        faults = []
        if self.taylor_order is not None and not self.taylor_order > 1.9:
            faults.append(
                f"The Taylor remainder falls with order {self.taylor_order:.2f}, not 2: the "
                "derivative is wrong, the map is not smooth, or the solver's tolerance is loose."
            )
        if not self.adjoint_error <= _TOLERANCE:
            faults.append(f"vjp is not the transpose of jvp (error {self.adjoint_error:.1e}).")
        if self.jacobian_error is not None and not self.jacobian_error <= _TOLERANCE:
            faults.append(f"jacobian() disagrees with jvp (error {self.jacobian_error:.1e}).")
        return faults


def check_model(
    model: Model, *, settings: GenerationSettings | None = None, seed: int = 0
) -> ModelCheck:
    """Check the derivatives at sample 0, and time a few samples as `generate` would make them."""
    with contextlib.ExitStack() as stack:
        sampler = prepare_sampler(model, settings or GenerationSettings(), seed, range(2), stack)
        m, other = sampler.parameter(0), sampler.parameter(1)
        at_m, dm = model.linearize(m), other - m
        slope, size = at_m.jvp(dm), len(at_m.value)
        w = np.random.default_rng(seed).standard_normal(size)
        gap = abs(w @ slope - dm @ at_m.vjp(w)) / _length(slope)
        rows = min(size, sampler.settings.output_rank or size)
        whole = _length(at_m.jacobian() @ dm - slope) / _length(slope) if rows == size else None
        seconds, stored = _cost(sampler, len(m), size, rows)
        order = _taylor_order(model, m, dm, at_m)
    return ModelCheck(len(m), size, order, float(gap), whole, seconds, stored)


def _taylor_order(model: Model, m: np.ndarray, dm: np.ndarray, at_m: Linearization) -> float | None:
    """Return the order between the two smallest steps whose remainders stand above the noise."""
    slope, noise = at_m.jvp(dm), 1e-9 * _length(at_m.value)
    remainders: list[float] = []
    for step in 0.1 / 4.0 ** np.arange(6):
        remainder = _length(model.linearize(m + step * dm).value - at_m.value - step * slope)
        if remainder <= noise:
            break
        remainders.append(remainder)
    return float(np.log2(remainders[-2] / remainders[-1]) / 2) if len(remainders) > 1 else None


def _cost(sampler: Sampler, parameters: int, outputs: int, rows: int) -> tuple[float, int]:
    """Return the seconds and bytes of one sample. Random directions stand in for the bases."""
    settings, rng = sampler.settings, np.random.default_rng(0)
    columns = min(parameters, settings.input_rank) if settings.jacobians == "basis" else parameters
    times: list[float] = []
    while len(times) < 9 and sum(times) < 2.0:
        block = None
        if min(rows, columns) < min(outputs, parameters):
            block = rng.standard_normal(
                (parameters, columns) if columns < rows else (outputs, rows)
            )
        start = time.perf_counter()
        at_m = sampler.model.linearize(sampler.parameter(len(times) % 2))
        if settings.jacobians != "none":
            (
                at_m.jacobian()
                if block is None
                else (at_m.jvp if columns < rows else at_m.vjp)(block)
            )
        times.append(time.perf_counter() - start)
    entries = 0 if settings.jacobians == "none" else rows * columns
    stored = 8 * (parameters + outputs) + entries * np.dtype(settings.jacobian_dtype).itemsize
    return statistics.median(times), stored


def _length(vector: np.ndarray) -> float:
    return max(float(np.linalg.norm(vector)), 1e-300)
