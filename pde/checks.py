"""Testing a model's derivatives against its values, and measuring what a sample costs."""

import contextlib
import statistics
import time
from dataclasses import dataclass

import numpy as np

from dinokit.data import Space
from dinokit.data.model import Linearization, Model
from dinokit.pde.generation.ranks import on_leaders
from dinokit.pde.generation.run import prepare_sampler
from dinokit.pde.generation.sampling import GenerationSettings, Sampler

_TOLERANCE = 1e-6
_NOISE = 1e-9  # What a solver is taken to leave of an output, relative to its size.


@dataclass(frozen=True)
class ModelCheck:
    """What `check_model` found. Each figure is that of the worst part of the output."""

    parameters: int
    outputs: int
    taylor_order: float | None
    """The rate at which q(m + h dm) - q(m) - h J dm falls: 2. None where q is linear in m."""
    adjoint_error: float
    """The relative gap between <J dm, w> and <dm, J^T w>."""
    jacobian_error: float | None
    """The relative gap between `jacobian() @ dm` and `jvp(dm)`. None for a large output."""
    quadrature_error: float | None
    """The relative change of q or J dm under a finer quadrature. None without a weak form."""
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


@on_leaders
def check_model(
    model: Model, *, settings: GenerationSettings | None = None, seed: int = 0
) -> ModelCheck:
    """Check the derivatives at sample 0, and time a few samples as `generate` would make them.

    `settings` and `seed` are those of `generate`. No figure depends on the units of any part.

        >>> from dinokit.pde import load_problem
        >>> check_model(load_problem("line", cells=4)).faults
        []
    """
    with contextlib.ExitStack() as stack:
        sampler = prepare_sampler(model, settings or GenerationSettings(), seed, range(2), stack)
        m, other = sampler.parameter(0), sampler.parameter(1)
        at_m, dm = model.linearize(m), other - m
        size, chosen = len(at_m.value), sampler.settings
        outputs = sampler.header.description.sized(len(m), size).outputs
        line = _Line(model, m, dm, at_m, outputs)
        rows = (chosen.random_rows or 0) * len(outputs.parts) or chosen.output_rank or size
        rows = min(rows, size)
        return ModelCheck(
            len(m),
            size,
            line.taylor_order(),
            line.adjoint_error(np.random.default_rng(seed)),
            line.error(at_m.jacobian() @ dm, line.slope) if rows == size else None,
            line.quadrature_error(),
            *_cost(sampler, len(m), size, rows),
        )


class _Line:
    """A model along m + h dm, with each part of its output measured in a unit of its own."""

    def __init__(
        self, model: Model, m: np.ndarray, dm: np.ndarray, at_m: Linearization, outputs: Space
    ) -> None:
        self._model, self._m, self._dm, self._at_m = model, m, dm, at_m
        self._parts = [part.entries for part in outputs]
        self.value, self.slope = np.asarray(at_m.value), at_m.jvp(dm)
        # An output that is zero holds only rounding, which the shortest of steps shows.
        rounding = 100 * self._remainder(1e-12) / _NOISE
        sizes = np.abs([self.value, self.slope, rounding]).max(axis=0)
        if not outputs.is_anonymous:
            sizes = outputs.join({name: own.max() for name, own in outputs.split(sizes).items()})
        self._weights = 1 / np.where(sizes > 0, sizes, np.inf)
        self._least = 1e-3 * self._norms(rounding) + 1e-12

    def error(self, found: np.ndarray, wanted: np.ndarray) -> float:
        """Return the largest relative error of a part."""
        return float((self._norms(found - wanted) / self._sizes(wanted)).max())

    def taylor_order(self) -> float | None:
        """Return the order between the two smallest steps whose remainders stand above noise."""
        noise, remainders = _NOISE * np.sqrt([len(at) for at in self._parts]), []
        for step in 0.1 / 4.0 ** np.arange(6):
            remainders.append(self._norms(self._remainder(step)))
            if (remainders[-1] <= noise).all():
                break
        clear = [
            own[np.logical_and.accumulate(~(own <= level))]
            for own, level in zip(np.transpose(remainders), noise, strict=True)
        ]
        orders = [np.log2(own[-2] / own[-1]) / 2 for own in clear if len(own) > 1]
        return float(np.min(orders)) if orders else None

    def adjoint_error(self, rng: np.random.Generator) -> float:
        """Return the largest gap between <J dm, w> and <dm, J^T w>, for a w in each part."""
        w = np.zeros((len(self.value), len(self._parts)))
        for column, at in enumerate(self._parts):
            w[at, column] = self._weights[at] * rng.standard_normal(len(at))
        gaps = np.abs(self.slope @ w - self._dm @ self._at_m.vjp(w))
        return float((gaps / self._sizes(self.slope)).max())

    def quadrature_error(self) -> float | None:
        """Return the change under a finer quadrature, for a model that has one."""
        if not hasattr(self._model, "with_finer_quadrature"):
            return None
        finer = self._model.with_finer_quadrature().linearize(self._m)
        return max(self.error(self.value, finer.value), self.error(self.slope, finer.jvp(self._dm)))

    def _remainder(self, step: float) -> np.ndarray:
        moved = self._model.linearize(self._m + step * self._dm).value
        return moved - self.value - step * self.slope

    def _norms(self, vector: np.ndarray) -> np.ndarray:
        return np.array([np.linalg.norm((self._weights * vector)[at]) for at in self._parts])

    def _sizes(self, vector: np.ndarray) -> np.ndarray:
        """Return norms to divide by. They stay well above a part's rounding."""
        return np.maximum(self._norms(vector), self._least)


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
