"""The result of an inversion, and its file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data import Description
from dinokit.data.store.results import write_arrays
from dinokit.operators.inference.laplace import Laplace
from dinokit.operators.inference.mcmc.sampling import Diagnostics


@dataclass(frozen=True, repr=False)
class Posterior:
    """What the observations tell about m. What the method does not give is None."""

    map: np.ndarray
    """The most probable parameter, (dM,)."""
    outputs_at_map: np.ndarray
    observations: np.ndarray
    noise: np.ndarray
    """The standard deviation of each observation."""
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
    diagnostics: Diagnostics | None = None

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension), where it is known."""
        return self.description.parameter_coordinates

    def __repr__(self) -> str:
        return f"Posterior({self.summary})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an HDF5 file with each array under its name here, and `summary` as an attribute."""
        names = ["map", "mean", "variance", "prior_variance", "samples", "parameter_coordinates"]
        names += ["observations", "noise", "outputs_at_map"]
        arrays = {name: getattr(self, name) for name in names}
        arrays["output_coordinates"] = self.description.output_coordinates
        if self.laplace is not None:
            arrays["eigenvalues"] = self.laplace.eigenvalues
            arrays["eigenvectors"] = self.laplace.eigenvectors
        if self.diagnostics is not None:
            arrays |= {f"traces/{name}": rows for name, rows in self.diagnostics.traces.items()}
        summary = json.dumps(self.summary | {"warnings": self.warnings})
        write_arrays(Path(path), arrays, summary=summary)
