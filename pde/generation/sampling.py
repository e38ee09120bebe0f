"""From a sample's index to the arrays that a dataset stores for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import Field

from dinokit.data import InputError, Prior
from dinokit.data.basis import slopes
from dinokit.data.description import SizedDescription
from dinokit.data.model import Linearization, Model, SolveError
from dinokit.data.store.header import Header
from dinokit.data.store.lazy import LazyArray
from dinokit.data.store.rows import direction_sampler, row_metric
from dinokit.data.store.shards import Sample
from dinokit.data.support.limits import LARGEST
from dinokit.data.support.settings import Settings

_NORM_PROBES = 4
_PILOT_STREAM, _PROBE_STREAM, _ROW_STREAM = 1, 2, 3


class Extent(Settings):
    """Which samples to make."""

    samples: int = Field(ge=1, le=LARGEST.samples)
    start: int = Field(default=0, ge=0, le=10**15)
    seed: int = Field(default=0, ge=0)
    coarse: Any = None
    coarse_samples: int | None = Field(default=None, ge=1, le=LARGEST.samples)


class GenerationSettings(Settings):
    """What a dataset stores. Each field is also a keyword of `generate`.

    >>> GenerationSettings(jacobians="basis", input_rank=50).input_basis
    'active'
    """

    jacobians: Literal["auto", "whole", "basis", "none"] = "auto"
    """With "auto", the form follows from the problem's sizes and prior."""
    jacobian_dtype: Literal["float32", "float64"] = "float32"
    input_basis: Literal["active", "kle"] = "active"
    """For `jacobians="basis"`: the active subspace of a pilot run, or the prior's KLE."""
    input_rank: int = Field(default=200, ge=1)
    output_rank: int | None = Field(default=None, ge=1)
    """Take Jacobians in this many POD directions of a pilot run. For a field it defaults to 64."""
    random_rows: int | None = Field(default=None, ge=1)
    """Keep only so many random combinations of the Jacobian's rows for each output part."""
    pilot_samples: int = Field(default=256, ge=2, le=LARGEST.samples)
    parameters: str | None = None
    """A file whose row i is the parameter of sample i."""
    max_failures: float = Field(default=0.1, ge=0, le=1)
    """The share of failed samples beyond which a run stops."""


@dataclass(frozen=True)
class Sampler:
    """Makes sample i from the seed and i alone."""

    model: Model
    header: Header
    settings: GenerationSettings
    seed: int
    supplied: LazyArray | np.ndarray | None = None
    pilot: bool = False
    """Pilot samples fit the bases, and so are kept apart from all that may become test samples."""
    measures_norms: bool = True

    def parameter(self, index: int) -> np.ndarray:
        """Return the parameter of a sample."""
        if self.supplied is not None:
            return self.supplied[len(self.supplied) - 1 - index if self.pilot else index]
        return self._draw(self._rng(index, *[_PILOT_STREAM] * self.pilot))

    def __call__(self, index: int) -> Sample:
        """Solve a sample, or raise `SolveError`."""
        m = self.parameter(index)
        at_m = self.model.linearize(m.copy())
        sample = {"parameters": m, "outputs": np.array(at_m.value, dtype=np.float64)}
        if sample["outputs"].ndim != 1:
            raise InputError(f"The model's value has the shape {np.shape(at_m.value)}, not (dQ,).")
        if self.settings.jacobians != "none":
            sample |= self._derivatives(at_m, m, index)
        for name, array in sample.items():
            if not np.isfinite(array).all():
                raise SolveError(f"The {name} hold NaN or infinity.")
        return sample

    def _rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        if self.model.prior is None:
            raise InputError("The problem has no prior. Give it one, or --set parameters=FILE.")
        return np.array(self.model.prior.sample(rng), dtype=np.float64)

    def _derivatives(self, at_m: Linearization, m: np.ndarray, index: int) -> dict[str, np.ndarray]:
        header, arrays = self.header, {}
        left = header.output_basis.encoder if header.output_basis else None
        if header.random_rows:
            arrays["directions"] = self._draw_directions(self._rng(index, _ROW_STREAM))
            left = arrays["directions"].T.astype(np.float64)
        jacobian, columns = self._stored_jacobian(at_m, m, left)
        if self.measures_norms and (header.input_basis or header.output_basis):
            arrays["jacobian_norms"] = self._norms(at_m, m, left, jacobian, columns, index)
        return arrays | {"jacobians": jacobian.astype(self._dtype, order="C")}

    @property
    def _dtype(self) -> str:
        return "float64" if self.header.needs_float64 else self.settings.jacobian_dtype

    @cached_property
    def _about(self) -> SizedDescription:
        """A header with bases or random rows knows the sizes."""
        about, own = self.header.description, self.model.prior
        if about.prior is not None and isinstance(own, Prior) and self.measures_norms:
            about = about.replace(prior=own)  # The stored one, but for its quicker solver.
        return about.sized(0, 0)

    @cached_property
    def _draw_directions(self) -> Callable[[np.random.Generator], np.ndarray]:
        return direction_sampler(self.header.random_rows or 1, self._about.outputs, self._dtype)

    @cached_property
    def _row_metrics(self) -> list[Any]:
        return [row_metric(self.header, self._about.outputs, part) for part in self._about.outputs]

    @cached_property
    def _has_whole_prior(self) -> bool:
        """Whether there is an input basis, and its coordinates are all of the prior's noise."""
        inputs = self.header.input_basis
        return inputs is not None and inputs.rank == self._about.spread.size

    def _stored_jacobian(
        self, at_m: Linearization, m: np.ndarray, left: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return left^T J in the input basis, by tangent or adjoint solves, whichever are fewer.

        Tangent solves also give all rows of J in that basis.
        """
        right = None
        if (inputs := self.header.input_basis) is not None:
            right = inputs.decoder
            right = (
                right
                if inputs.logarithmic is None
                else slopes(m, inputs.logarithmic)[:, None] * right
            )
        rows = len(at_m.value) if left is None else left.shape[1]
        size = len(m) if self.header.column_map is None else self.header.column_map.shape[0]
        if (size if right is None else right.shape[1]) < rows and not (left is right is None):
            columns = at_m.jacobian() if right is None else at_m.jvp(right)
            return (columns if left is None else left.T @ columns), columns
        whole = np.asarray(at_m.jacobian()) if left is None else at_m.vjp(left).T
        if whole.shape != (rows, size):
            raise InputError(f"The model's Jacobian is {whole.shape}, not {(rows, size)}.")
        return (whole if right is None else whole @ right), None

    def _norms(
        self,
        at_m: Linearization,
        m: np.ndarray,
        left: np.ndarray | None,
        stored: np.ndarray,
        columns: np.ndarray | None,
        index: int,
    ) -> np.ndarray:
        """Return |J C^(1/2)| for each part: exact for what is stored, from probes for the rest."""
        about, inputs, outputs = self._about, self.header.input_basis, self.header.output_basis
        white = self._rng(index, _PROBE_STREAM).standard_normal((_NORM_PROBES, about.spread.size))
        stretch = slopes(m, about.logarithmic)
        rows = stored if inputs or about.logarithmic is None else stored * stretch
        if self._has_whole_prior and columns is not None:
            kept, whole = rows @ white.T, columns @ white.T
        else:
            probes = about.spread.apply_root(white).T
            kept = rows @ (inputs.encoder.T @ probes if inputs else probes)
            whole = at_m.jvp(stretch[:, None] * probes)
        if outputs and len(about.outputs.parts) == 1 and (self._has_whole_prior or not inputs):
            # Only the output basis loses anything, and that is orthogonal to what it keeps.
            total = np.square(about.outputs.parts[0].norms(whole.T)).sum()
            lost = [max(0.0, total - np.vdot(kept, self._row_metrics[0] @ kept))]
        elif outputs:
            rest = (whole - outputs.decoder @ kept).T
            lost = [np.square(part.norms(rest[:, part.entries])).sum() for part in about.outputs]
        else:
            rest = (whole if left is None else left.T @ whole) - kept
            lost = [np.vdot(rest, metric @ rest) for metric in self._row_metrics]
        a, b = (rows, rows) if inputs else about.spread.gram_factors(rows)
        if outputs:
            gram = a @ b.T
            exact = [np.vdot(metric, gram) for metric in self._row_metrics]
        else:
            exact = [np.vdot(a, metric @ b) for metric in self._row_metrics]
        norms = np.sqrt(np.add(exact, np.divide(lost, _NORM_PROBES)))
        return norms if len(norms) > 1 else norms.reshape(())
