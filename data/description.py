"""What a model tells about its spaces, so that nothing after generation needs the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from dinokit.data.gaussian import factor_definite


@dataclass(frozen=True)
class Description:
    """The mesh, nodes, inner products and prior of a model. Any part may be unknown.

    The prior is N(`prior_mean`, C) with C = K^-1 W K^-1, for K = `prior_stiffness` and
    W = `prior_weight`. A bi-Laplacian has the mass matrix as W, and K = W gives any precision K.
    Without a prior, C is taken as the identity.
    """

    parameter_coordinates: np.ndarray | None = None
    """(dM, dimension). The components of a vector at one node follow each other."""
    parameter_mass: scipy.sparse.csr_array | None = None
    output_coordinates: np.ndarray | None = None
    """(dQ, dimension): the sensor or the node of each output."""
    output_mass: scipy.sparse.csr_array | None = None
    """Given where the output is a field."""
    state_coordinates: np.ndarray | None = None
    mesh_points: np.ndarray | None = None
    mesh_cells: np.ndarray | None = None
    """(cells, vertices per cell), as rows of `mesh_points` in the vertex order of Basix."""
    prior_mean: np.ndarray | None = None
    prior_stiffness: scipy.sparse.csr_array | None = None
    prior_weight: scipy.sparse.csr_array | None = None

    @property
    def jacobian_norm(self) -> str:
        """The name of the norm in which Jacobians are measured."""
        return "Frobenius (no prior)" if self.prior_stiffness is None else "prior-weighted"

    def difference(self, other: Description, side: str) -> str | None:
        """Say how the other's "parameter" or "output" points differ from these, an operator's."""
        ours, theirs = (getattr(about, f"{side}_coordinates") for about in (self, other))
        if ours is None or theirs is None:
            return None
        if len(ours) != len(theirs):
            return f"it has {len(theirs)} {side} entries, and the operator has {len(ours)}"
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 1e-6 * np.abs(ours).max():
            return f"its {side}s lie at other points than the operator's, or in another order"
        return None

    def apply_covariance(self, block: np.ndarray) -> np.ndarray:
        """Return C @ block, for a block (dM, k)."""
        if self.prior_weight is None:
            return block
        return self._stiffness.solve(self.prior_weight @ self._stiffness.solve(block))

    def prior_gram(self, rows: np.ndarray) -> np.ndarray:
        """Return rows @ C @ rows.T, for rows (k, dM). Its trace is |rows C^(1/2)|^2."""
        block = rows.T.astype(np.float64)
        if self.prior_weight is None:
            return block.T @ block
        block = self._stiffness.solve(block)
        return block.T @ (self.prior_weight @ block)

    def apply_output_mass(self, block: np.ndarray) -> np.ndarray:
        """Apply the matrix of the outputs' inner product to a block (dQ, k)."""
        return block if self.output_mass is None else self.output_mass @ block

    @cached_property
    def _stiffness(self) -> Any:
        assert self.prior_stiffness is not None
        return factor_definite(self.prior_stiffness)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the factorization behind when a dataset goes to a worker process."""
        return {key: value for key, value in vars(self).items() if key != "_stiffness"}
