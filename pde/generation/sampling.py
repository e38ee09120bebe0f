"""From a sample's index to the arrays that a dataset stores for it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from dinokit.data import InputError
from dinokit.data.model import Linearization, Model, SolveError
from dinokit.data.store.header import Header
from dinokit.data.store.lazy import LazyArray
from dinokit.data.store.shards import Sample
from dinokit.data.support.limits import LARGEST
from dinokit.data.support.settings import Settings

_NORM_PROBES = 4
_PILOT_STREAM, _PROBE_STREAM = 1, 2


class Extent(Settings):
    """Which samples to make."""

    samples: int = Field(ge=1, le=LARGEST.samples)
    start: int = Field(default=0, ge=0, le=10**15)
    seed: int = Field(default=0, ge=0)


class GenerationSettings(Settings):
    """What a dataset stores."""

    jacobians: Literal["whole", "basis", "none"] = "whole"
    jacobian_dtype: Literal["float32", "float64"] = "float32"
    input_basis: Literal["active", "kle"] = "active"
    """For `jacobians="basis"`: the active subspace of a pilot run, or the prior's KLE."""
    input_rank: int = Field(default=200, ge=1)
    output_rank: int | None = Field(default=None, ge=1)
    """Take Jacobians in this many POD directions of a pilot run. For a field it defaults to 64."""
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
    supplied: LazyArray | None = None
    pilot: bool = False
    """Pilot samples fit the bases, and so are kept apart from all that may become test samples."""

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
            jacobian = self._stored_jacobian(at_m, len(m))
            sample["jacobians"] = jacobian.astype(self.settings.jacobian_dtype, order="C")
            if self.header.input_basis or self.header.output_basis:
                sample["jacobian_norms"] = self._norm(at_m, jacobian, index, len(m))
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

    def _stored_jacobian(self, at_m: Linearization, size: int) -> np.ndarray:
        """Return J in the header's bases, by tangent or adjoint solves, whichever are fewer."""
        inputs, outputs = self.header.input_basis, self.header.output_basis
        rows = outputs.rank if outputs else len(at_m.value)
        if (inputs.rank if inputs else size) < rows and (inputs or outputs):
            columns = at_m.jvp(inputs.decoder) if inputs else at_m.jacobian()
            return outputs.encoder.T @ columns if outputs else columns
        whole = at_m.vjp(outputs.encoder).T if outputs else np.asarray(at_m.jacobian())
        if whole.shape != (rows, size):
            raise InputError(f"The model's Jacobian is {whole.shape}, not {(rows, size)}.")
        return whole @ inputs.decoder if inputs else whole

    def _norm(self, at_m: Linearization, stored: np.ndarray, index: int, size: int) -> np.ndarray:
        """Return |J C^(1/2)|: exact for the stored part, from random probes for the rest."""
        description, rng = self.header.description, self._rng(index, _PROBE_STREAM)
        inputs, outputs = self.header.input_basis, self.header.output_basis
        if description.prior_mean is None:
            probes = rng.standard_normal((size, _NORM_PROBES))
        else:
            draws = [self._draw(rng) - description.prior_mean for _ in range(_NORM_PROBES)]
            probes = np.column_stack(draws)
        kept = stored @ (inputs.encoder.T @ probes if inputs else probes)
        rest = at_m.jvp(probes) - (outputs.decoder @ kept if outputs else kept)
        cut_off = np.sum(rest * description.apply_output_mass(rest)) / _NORM_PROBES
        exact = np.square(stored).sum() if inputs else description.prior_gram(stored).trace()
        return np.asarray(np.sqrt(exact + cut_off))
