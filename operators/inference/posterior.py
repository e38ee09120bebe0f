"""The result of an inversion, and its files."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data import Description, InputError, Prior, Space
from dinokit.data.store.results import write_arrays
from dinokit.data.support.files import write_atomically
from dinokit.operators.inference.laplace import Laplace
from dinokit.operators.inference.mcmc.diagnostics import Diagnostics
from dinokit.operators.inference.updating import USED, updated_prior
from dinokit.operators.operator import Operator

_SAVED = (
    *("map", "modes", "mode_weights", "mean", "variance", "prior_variance", "samples"),
    *("observations", "noise", "total_noise", "fitted", "outputs_at_map", "parameter_coordinates"),
)


@dataclass(frozen=True, repr=False)
class Posterior:
    """What the observations tell about m. What the method does not give is None.

    >>> from dinokit.operators import infer
    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("wells", cells=4)
    >>> observations = problem.linearize(problem.prior.mean + 0.3).value
    >>> posterior = infer(problem, observations, 0.01)
    >>> bool((posterior.variance < posterior.prior_variance).all())
    True
    >>> posterior.save("posterior.h5")
    """

    map: np.ndarray
    """The most probable parameter, (dM,). Its density is taken in the prior's white noise."""
    modes: np.ndarray
    """Each separate maximum that was found, (modes, dM), with `map` first."""
    mode_weights: np.ndarray
    """The probability of each: counted in the chains, or else by Laplace's approximation."""
    outputs_at_map: np.ndarray
    fitted: np.ndarray
    """What would be observed at `map`: the outputs there, or their values at some points."""
    observations: np.ndarray
    observed: Space | None
    """The parts and the points of the observations."""
    noise: np.ndarray
    """The standard deviation of each observation, and NaN where it is missing."""
    total_noise: np.ndarray
    """The same with the operator's error added, if the answer is the operator's."""
    description: Description
    summary: dict[str, Any]
    """The method, its counts and its diagnostics, as JSON values."""
    warnings: tuple[str, ...] = ()
    mean: np.ndarray | None = None
    variance: np.ndarray | None = None
    prior_variance: np.ndarray | None = None
    samples: np.ndarray | None = None
    """(samples, dM)."""
    laplace: Laplace | None = None
    """The Gaussian at `map`."""
    chains: np.ndarray | None = None
    """(chains, kept draws, dM), thinned evenly."""
    diagnostics: Diagnostics | None = None
    operator: Operator | None = None
    """The operator after it was trained on near this posterior, if it was."""

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension), where it is known."""
        return self.description.parameter_coordinates

    def __repr__(self) -> str:
        return f"Posterior({self.summary})"

    def as_prior(self) -> Prior:
        """Return the posterior as the `prior` of `optimize`, `design` and the like.

        Controls are free again. Unless the answer is one Laplace approximation, the result is a
        Gaussian with the moments of `samples`, behind the transform of the model's prior.
        """
        arrays = {name: own for name, own in self._arrays().items() if name in USED}
        return updated_prior(arrays, self.description)

    def save(self, path: str | os.PathLike[str], **attributes: str) -> None:
        """Write an HDF5 file with each array under its name here, and `summary` as an attribute."""
        summary = json.dumps(self.summary | {"warnings": self.warnings})
        write_arrays(Path(path), self._arrays(), summary=summary, **attributes)

    def save_for_arviz(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `arviz.from_netcdf`, with a variable for each part of m.

        Samples of the Laplace approximation are one chain.
        """
        import h5netcdf

        if self.samples is None:
            raise InputError("The method map gives no samples. Use laplace or mcmc.")
        draws = self.samples[None] if self.chains is None else self.chains
        space = self.description.sized(len(self.map), 1).parameters
        with h5netcdf.File(image := io.BytesIO(), "w") as file:
            _write_group(file, "posterior", ("chain", "draw"), space.split(draws))
            if self.diagnostics is not None:
                _write_group(file, "sample_stats", ("chain", "draw"), self.diagnostics.traces)
            _write_group(file, "observed_data", (), {"observations": self.observations})
        write_atomically(Path(path), image.getbuffer())

    def _arrays(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in _SAVED}
        arrays["output_coordinates"] = self.description.output_coordinates
        arrays["observation_coordinates"] = self.observed and self.observed.coordinates
        if self.laplace is not None:
            arrays["eigenvalues"] = self.laplace.eigenvalues
            arrays["eigenvectors"] = self.laplace.eigenvectors
        if self.diagnostics is not None:
            arrays |= {f"traces/{name}": rows for name, rows in self.diagnostics.traces.items()}
        if self.laplace is not None and self.diagnostics is None and len(self.modes) == 1:
            arrays["white_map"], arrays["white_directions"] = self.laplace.in_white_noise()
        return arrays


def _write_group(file: Any, title: str, axes: tuple[str, ...], arrays: dict[str, Any]) -> None:
    group = file.create_group(title)
    for name, array in arrays.items():
        name = name + "_" * (name in axes)
        names = (*axes, f"{name}_entry")[: array.ndim]
        for axis, size in zip(names, array.shape, strict=True):
            if axis not in group.dimensions:
                group.dimensions[axis] = size
                group.create_variable(axis, (axis,), data=np.arange(size))
        group.create_variable(name, names, data=array)
