"""A posterior as the prior of whatever comes next, such as a decision."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from dinokit.data import DensePrior, Description, GaussianPrior, InputError, Prior
from dinokit.data.known import latent_of
from dinokit.data.readers.arrays import open_arrays

_log = logging.getLogger(__name__)
USED = ("map", "prior_variance", "samples", "eigenvalues", "white_map", "white_directions")


def read_updated_prior(path: Path, about: Description) -> Prior | None:
    """Return `updated_prior` for the result of `infer`, or None if the path is something else."""
    path = path / "posterior.h5" if path.is_dir() else path
    if path.suffix != ".h5" or not path.is_file():
        return None
    with open_arrays(path) as file:
        if not {"map", "outputs_at_map"} <= file.shapes.keys():
            return None
        names = (name for name in (*USED, "parameter_coordinates") if name in file.shapes)
        return updated_prior({name: file.pick(name)[:] for name in names}, about)


def updated_prior(arrays: Mapping[str, np.ndarray | None], about: Description) -> Prior:
    """Return a posterior, given by its arrays, with the controls as free as the model has them.

    It has the transform of the model's prior. Behind that is the Laplace approximation if this was
    the answer, and else the Gaussian with the moments of the samples.
    """
    found = {name: array for name, array in arrays.items() if array is not None}
    _require_fitting(found, about)
    if (prior := about.prior) is None:
        return _from_samples(found, None)
    is_control = np.full(prior.dimension, False)
    for part in about.parameters or ():
        is_control[part.entries] = part.control
    latent = _from_laplace(found, prior, is_control) or _from_samples(found, prior)
    return _Updated(
        prior, _Spliced(latent, prior.latent, is_control) if is_control.any() else latent
    )


def _require_fitting(found: Mapping[str, np.ndarray], about: Description) -> None:
    size = about.parameters.size if about.parameters else len(found["map"])
    nodes, theirs = about.parameter_coordinates, found.get("parameter_coordinates")
    fits = all(found[name].shape[-1:] == (size,) for name in USED[:3] if name in found)
    if fits and nodes is not None and theirs is not None:
        fits = not Description(parameter_coordinates=nodes).difference(Description(theirs))
    if not fits or not all(np.isfinite(array).all() for array in found.values()):
        raise InputError(
            "The posterior is not one of this model's parameter, or holds NaN. Give the result of "
            "`infer` with the same model, or with one on the same mesh."
        )


def _from_laplace(
    found: Mapping[str, np.ndarray], prior: Prior, is_control: np.ndarray
) -> GaussianPrior | None:
    """Return None unless the posterior is a Laplace approximation under this very prior."""
    white, base = found.get("white_map"), prior.latent
    if white is None or white.shape != (prior.size,) or "prior_variance" not in found:
        return None
    centre, varies = base.mean + base.apply_root(white), found["prior_variance"] > 0
    gaps = np.abs(prior.transform(centre) - found["map"])
    allowed = 1e-6 * np.sqrt(found["prior_variance"].clip(min=0)) + 1e-12 * np.abs(found["map"])
    if (gaps > allowed)[varies & ~is_control].any():
        return None
    centre = np.where(varies, centre, latent_of(prior, found["map"]))
    directions = found["white_directions"].reshape(-1, prior.size)
    return _Informed(base, centre, directions, found["eigenvalues"], varies)


def _from_samples(found: Mapping[str, np.ndarray], prior: Prior | None) -> GaussianPrior:
    samples = found.get("samples", np.empty((0, 0)))
    if len(samples) < 2:
        raise InputError("The posterior has no samples. Run `infer` with laplace or mcmc.")
    if prior is not None and not prior.is_smooth:
        raise InputError("Samples of a sharp level set cannot become a prior. Give it a `width`.")
    if len(samples) < min(1000, 10 * samples.shape[1]):
        _log.warning(
            "Warning: The posterior is taken as a Gaussian with the moments of only %d samples. "
            "Keep 1000 or more, with `infer --samples`.",
            len(samples),
        )
    return DensePrior.from_samples(samples if prior is None else latent_of(prior, samples))


class _Updated(Prior):
    """Another Gaussian behind the transform of `prior`."""

    def __init__(self, prior: Prior, latent: GaussianPrior) -> None:
        self._prior, self._latent = prior, latent
        self.is_gaussian, self.is_smooth = prior.is_gaussian, prior.is_smooth

    @property
    def latent(self) -> GaussianPrior:
        return self._latent

    def transform(self, g: np.ndarray) -> np.ndarray:
        return self._prior.transform(g)

    def slope(self, g: np.ndarray) -> np.ndarray:
        return self._prior.slope(g)

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._prior.moments(mean, variance)

    def smoothed(self) -> Prior:
        return self if self.is_smooth else _Updated(self._prior.smoothed(), self._latent)


class _Informed(GaussianPrior):
    """`base`, narrowed along orthonormal `directions` of its white noise by the data."""

    def __init__(
        self,
        base: GaussianPrior,
        mean: np.ndarray,
        directions: np.ndarray,
        eigenvalues: np.ndarray,
        varies: np.ndarray,
    ) -> None:
        self._base, self.mean, self._directions, self._varies = base, mean, directions, varies
        self._kept = 1 / np.sqrt(1 + eigenvalues)

    @property
    def size(self) -> int:
        return self._base.size

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        return self._base.apply_root(self._narrowed(rows)) * self._varies

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        return self._narrowed(self._base.apply_root_transposed(rows * self._varies))

    def variance(self) -> np.ndarray:
        return self._variance.copy()

    @cached_property
    def _variance(self) -> np.ndarray:
        whole = self._base.variance()
        pairs = zip(self._kept, self._directions, strict=True)
        lost = sum((1 - kept**2) * np.square(self._base.apply_root(row)) for kept, row in pairs)
        return np.maximum(whole - lost, whole * self._kept.min(initial=1) ** 2) * self._varies

    def _narrowed(self, rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ self._directions.T * (1 - self._kept)) @ self._directions


class _Spliced(GaussianPrior):
    """Two independent Gaussians: `second` in the entries of the mask, and `first` elsewhere."""

    def __init__(self, first: GaussianPrior, second: GaussianPrior, mask: np.ndarray) -> None:
        self._first, self._second, self._mask = first, second, mask
        self.mean = np.where(mask, second.mean, first.mean)

    @property
    def size(self) -> int:
        return self._first.size + self._second.size

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        first, second = np.split(rows, [self._first.size], axis=-1)
        return np.where(self._mask, self._second.apply_root(second), self._first.apply_root(first))

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        first = self._first.apply_root_transposed(rows * ~self._mask)
        return np.concatenate([first, self._second.apply_root_transposed(rows * self._mask)], -1)

    def variance(self) -> np.ndarray:
        return np.where(self._mask, self._second.variance(), self._first.variance())
