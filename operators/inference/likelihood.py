"""Observations with their noise, and how they follow from a model's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
import torch

from dinokit.data import InputError, Noise, Part, Space
from dinokit.data.covariance import Scatter
from dinokit.data.noise import noise_for

_PLAUSIBLE = 1e-3


@dataclass(frozen=True)
class Likelihood:
    """observations = matrix q + noise. Without a matrix, the outputs themselves are observed."""

    observations: np.ndarray
    """NaN where one is missing."""
    noise: Noise
    matrix: Any = None
    space: Space | None = None
    """The parts of the observations."""

    @property
    def count(self) -> int:
        """The number of observations that were made."""
        return int(self.noise.observed.sum())

    @property
    def output_size(self) -> int:
        """The length of q."""
        return len(self.observations) if self.matrix is None else int(self.matrix.shape[1])

    def plus(self, error: Scatter | None) -> Likelihood:
        """Return the likelihood with a model's error in the observed values added to the noise."""
        return self if error is None else replace(self, noise=self.noise.plus(error))

    def observe(self, block: np.ndarray) -> np.ndarray:
        """Return what would be observed of outputs (dQ,) or columns (dQ, k)."""
        return block if self.matrix is None else self.matrix @ block

    def residual(self, q: np.ndarray) -> np.ndarray:
        """Return r, which is white noise for the true outputs."""
        return self.noise.whiten(self.observe(q) + self.noise.mean - self.observations)

    def is_plausible(self, outputs: np.ndarray) -> np.ndarray:
        """Return which rows of outputs the observations could have come from."""
        r = self.noise.whiten((self.observe(outputs.T).T - self.observations).T)
        return np.square(r).sum(axis=0) < scipy.special.chdtri(self.count, _PLAUSIBLE)

    def weights(self) -> scipy.sparse.linalg.LinearOperator:
        """Return dr/dq."""
        forward, adjoint, shape = self.apply, self.apply_transposed, (self.count, self.output_size)
        return scipy.sparse.linalg.LinearOperator(shape, forward, adjoint, forward, float, adjoint)

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Return dr/dq @ block."""
        return self.noise.whiten(self.observe(block))

    def apply_transposed(self, block: np.ndarray) -> np.ndarray:
        """Return (dr/dq)^T @ block."""
        weights = self.noise.whiten_transposed(block)
        return weights if self.matrix is None else self.matrix.T @ weights


def likelihood_of(observations: Any, noise: Any, outputs: Space | None, points: Any) -> Likelihood:
    """Check the arguments of `Inversion.solve`."""
    matrix, space = getattr(observations, "matrix", None), getattr(observations, "space", outputs)
    noise = getattr(observations, "noise", None) if noise is None else _as_array(noise)
    if points is not None:
        matrix, space = _at_points(outputs, points)
    values = _checked(_as_array(observations), None if space is None else space.size)
    likelihood = Likelihood(values, noise_for(noise, values, space), matrix, space)
    if outputs is not None and likelihood.output_size != outputs.size:
        raise InputError(
            f"The observations were read for {likelihood.output_size} outputs, and the model has "
            f"{outputs.size}. Read them for this model's `description.outputs`."
        )
    return likelihood


def _checked(given: Any, size: int | None) -> np.ndarray:
    try:
        array = np.ma.filled(np.ma.asarray(given).astype(np.float64), np.nan)
    except TypeError, ValueError:
        raise InputError(f"The observations must be numbers, not {given!r:.60}.") from None
    if array.size == 0 or array.squeeze().ndim > 1:
        raise InputError(
            f"The observations have the shape {array.shape}. Give one row or one column."
        )
    if size is not None and array.size != size:
        raise InputError(
            f"There are {array.size} observations, and the model has {size} outputs. Give one "
            "value for each, in the model's order, and NaN where it is missing."
        )
    if np.isinf(array).any() or np.isnan(array).all():
        raise InputError("The observations must be finite, with NaN for some that are missing.")
    return np.asarray(array).ravel()


def _at_points(outputs: Space | None, points: Any) -> tuple[Any, Space]:
    fields = [part.name for part in outputs or () if part.is_field]
    if outputs is None or not (isinstance(points, Mapping) or len(fields) == 1):
        raise InputError(
            f"`points` are places in one field, and the outputs have {len(fields)}. "
            + (
                f"Give them by name, as in points={{{fields[0]!r}: ...}}."
                if fields
                else "Leave them out."
            )
        )
    blocks, parts = [], []
    for name, given in (points if isinstance(points, Mapping) else {fields[0]: points}).items():
        part, at = outputs[name], np.asarray(_as_array(given), dtype=np.float64)
        picks = scipy.sparse.eye_array(outputs.size, format="csr")[part.entries]
        blocks.append(part.interpolation(at) @ picks)
        frames: dict[str, Any] = {"times": part.times, "experiments": part.experiments}
        parts.append(Part(name, blocks[-1].shape[0], at, (part.nodal or part).components, **frames))
    return scipy.sparse.vstack(blocks, format="csr"), Space(parts)


def _as_array(values: Any) -> Any:
    return values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values
