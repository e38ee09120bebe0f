"""Observations as maps from the state's and the parameter's numbers to the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ufl
from scipy import sparse

from dinokit.data import Part
from dinokit.data.model import SolveError
from dinokit.pde.fem.complex_numbers import complex_part, real_matrix


@dataclass(frozen=True, eq=False)
class Discretized:
    """An observation of one state: q = `matrix` @ u, whose entries are the `parts`."""

    matrix: Any
    parts: list[Part]
    forms: Sequence[ufl.Form] = ()
    """Those whose constants and functions it holds."""

    @property
    def size(self) -> int:
        """The number of outputs."""
        return sum(part.size for part in self.parts)

    def value(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        """Return q."""
        return self.matrix @ u

    def derivatives(
        self, u: np.ndarray, m: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """Return dq/du, and dq/dm at a fixed u if that is not zero."""
        return self.matrix, None

    def of_complex_state(self) -> Discretized:
        """Return the same matrix's observation of a complex state."""
        return Discretized(real_matrix(self.matrix), [complex_part(part) for part in self.parts])


@dataclass(frozen=True, eq=False)
class Nonlinear(Discretized):
    """An observation without a `matrix`. Each of its `maps` gives some outputs in turn."""

    maps: Sequence[Any] = ()

    def value(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        q = np.concatenate([one.value(u, m) for one in self.maps])
        for part in self.parts:
            if not np.isfinite(q[part.entries]).all():
                raise SolveError(
                    f"The output {part.name} is NaN or infinite. Look for a logarithm, a root or a "
                    "quotient whose argument leaves its range."
                )
        return q

    def derivatives(
        self, u: np.ndarray, m: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        pairs = [one.derivatives(u, m) for one in self.maps]
        by_state = sparse.vstack([own for own, _ in pairs], format="csr")
        if all(by_m is None for _, by_m in pairs):
            return by_state, None
        blocks = [sparse.csr_array((a.shape[0], len(m))) if b is None else b for a, b in pairs]
        return by_state, sparse.vstack(blocks, format="csr")


def joined(observations: Sequence[Discretized]) -> Discretized:
    """Return the observation whose outputs are those of these, one after another."""
    if len(observations) == 1:
        return observations[0]
    starts = np.cumsum([0, *(one.size for one in observations)])
    parts = [
        replace(part, entries=start + part.entries)
        for one, start in zip(observations, starts, strict=False)
        for part in one.parts
    ]
    forms = [form for one in observations for form in one.forms]
    if any(one.matrix is None for one in observations):
        return Nonlinear(None, parts, forms, observations)
    return Discretized(sparse.vstack([one.matrix for one in observations], "csr"), parts, forms)
