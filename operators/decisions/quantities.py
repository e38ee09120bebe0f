"""Functions of outputs and controls: the distance to a target, and a user's own."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import scipy
import torch

from dinokit.data import Basis, InputError, Part, Space
from dinokit.data.gaussian import sparse_root


class Quantity(Protocol):
    """One number for each row of outputs q, at the controls c."""

    def values(self, q: np.ndarray, c: np.ndarray) -> np.ndarray:
        """Return the numbers."""

    def gradients(self, q: np.ndarray, c: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the derivatives of `w @ values` by q and by c."""

    def in_basis(self, basis: Basis) -> Quantity:
        """Return the same quantity as one of the outputs' coordinates in a basis."""


@dataclass(frozen=True, eq=False)
class Distance:
    """|`matrix` q - `goal`|^2 + `floor`."""

    matrix: Any
    goal: np.ndarray
    floor: float = 0.0

    @classmethod
    def to(cls, target: np.ndarray, space: Space, weights: Mapping[str, float]) -> Distance:
        """Return the weighted sum of the parts' squared norms. A NaN in `target` leaves a gap."""
        wanted = ~np.isnan(target)
        roots = [np.sqrt(weights[part.name]) * norm_root(space, part) for part in space]
        matrix = scipy.sparse.vstack(roots) @ scipy.sparse.diags_array(wanted.astype(float))
        return cls(matrix.tocsr(), matrix @ np.where(wanted, target, 0.0))

    def values(self, q: np.ndarray, c: np.ndarray) -> np.ndarray:
        return np.square(q @ self.matrix.T - self.goal).sum(axis=1) + self.floor

    def gradients(self, q: np.ndarray, c: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, Any]:
        return 2 * w[:, None] * (q @ self.matrix.T - self.goal) @ self.matrix, 0.0

    def in_basis(self, basis: Basis) -> Distance:
        matrix, goal = self.matrix @ basis.decoder, self.goal - self.matrix @ basis.mean
        if scipy.sparse.issparse(matrix):
            return Distance(matrix, goal, self.floor)
        vectors, triangle = np.linalg.qr(matrix)  # Then no sample is ever decoded.
        rest = goal - vectors @ (reachable := goal @ vectors)
        return Distance(triangle, reachable, self.floor + rest @ rest)


def norm_root(space: Space, part: Part) -> scipy.sparse.csr_array:
    """Return a matrix that gives a vector of the space the length of its part's own norm."""
    picks = scipy.sparse.eye_array(space.size, format="csr")[part.entries]
    return picks if part.mass is None else sparse_root(part.inner_product).T.tocsr() @ picks


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A torch `function` of one sample, in float64 on the CPU, that returns one number.

    It gets the flat outputs and controls, or the flat controls alone if `outputs` is None. If all
    its arguments are named after parts, it gets those parts.
    """

    function: Callable[..., Any]
    role: str
    outputs: Space | None
    controls: Space
    basis: Basis | None = None

    @torch.no_grad()
    def values(self, q: np.ndarray, c: np.ndarray) -> np.ndarray:
        return self._apply(self._decoded(q), torch.tensor(c)).numpy()

    @torch.enable_grad()
    def gradients(self, q: np.ndarray, c: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, Any]:
        leaves = self._decoded(q).requires_grad_(), torch.tensor(c, requires_grad=True)
        if not (values := self._apply(*leaves)).requires_grad:
            raise InputError(
                f"The {self.role} has no derivative. Compute it from its arguments with torch's "
                "own functions, and without comparisons."
            )
        found = torch.autograd.grad(values, leaves, torch.tensor(w), materialize_grads=True)
        by_q, by_c = (gradient.numpy() for gradient in found)
        if not (np.isfinite(by_q).all() and np.isfinite(by_c).all()):
            raise InputError(f"The derivative of the {self.role} is NaN or infinite. Smooth it.")
        return by_q if self.basis is None else by_q @ self.basis.decoder, by_c

    def in_basis(self, basis: Basis) -> UserFunction:
        return replace(self, basis=basis)

    def _decoded(self, q: np.ndarray) -> torch.Tensor:
        return torch.tensor(q if self.basis is None else self.basis.decode(q))

    def _apply(self, q: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        try:
            values = torch.vmap(self._of_one, in_dims=(0, None))(q, c)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            parts = ", ".join([*(self.outputs.names if self.outputs else []), *self.controls.names])
            raise InputError(
                f"The {self.role} failed: {str(error).splitlines()[0]:.200} It must be a torch "
                f"function of one sample's {'outputs and ' * bool(self.outputs)}controls, which "
                f"are vectors, or of parts by name ({parts}). Use torch.where in place of `if`."
            ) from error
        if values.numel() != len(q):
            raise InputError(f"The {self.role} returned {values[0].numel()} numbers. Return one.")
        return values.double().reshape(len(q))

    def _of_one(self, q: torch.Tensor, c: torch.Tensor) -> Any:
        named = (self.outputs.split(q) if self.outputs else {}) | self.controls.split(c)
        arguments = inspect.signature(self.function).parameters.values()
        names = [argument.name for argument in arguments if argument.default is argument.empty]
        if names and set(names) <= named.keys():
            return self.function(**{name: named[name] for name in names})
        return self.function(q, c) if self.outputs else self.function(c)
