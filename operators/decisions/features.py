"""Outputs in coordinates in which variances add up, for the analysis of sensitivities."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import scipy

from dinokit.data import Space
from dinokit.data.basis import logarithms, slopes
from dinokit.data.model import Model
from dinokit.operators.decisions.groups import Group
from dinokit.operators.decisions.networks import ReducedMap
from dinokit.operators.decisions.quantities import norm_root
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import require_outputs, try_to_solve


class Features(Protocol):
    """A model's outputs as numbers whose squares add up to each part's squared norm.

    A part that is not a field keeps its own entries.
    """

    sizes: list[int]
    """How many each part has."""
    at_once: int
    """The most pairs to evaluate between two reports of progress."""

    def exchanged(
        self, a: np.ndarray, b: np.ndarray, groups: Sequence[Group]
    ) -> Iterator[np.ndarray]:
        """Yield those of the parameters a, of b, and of a with each group's entries from b."""

    def derivatives(self, m: np.ndarray, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return them at one parameter, and the derivatives by m of rows that mix them."""


class OperatorFeatures:
    """Exchanges reduced coordinates, and decodes no field."""

    def __init__(self, operator: Operator, outputs: Space) -> None:
        self._map, self._inputs, blocks = ReducedMap(operator), operator.input_basis, []
        decoder = operator.output_basis.decoder
        for part in outputs:
            block = norm_root(outputs, part) @ decoder
            is_long = part.is_field and not scipy.sparse.issparse(block)
            blocks.append(np.asarray(np.linalg.qr(block, mode="r")) if is_long else block)
        self.at_once = self._map.at_once
        self.sizes = [block.shape[0] for block in blocks]
        self._matrix = (scipy.sparse.vstack if scipy.sparse.issparse(decoder) else np.vstack)(
            blocks
        )

    def exchanged(
        self, a: np.ndarray, b: np.ndarray, groups: Sequence[Group]
    ) -> Iterator[np.ndarray]:
        basis = self._inputs
        change = logarithms(b, basis.logarithmic) - logarithms(a, basis.logarithmic)
        yield self._at(z := basis.encode(a))
        yield self._at(basis.encode(b))
        for group in groups:
            yield self._at(z + change[:, group.entries] @ basis.encoder[group.entries])

    def derivatives(self, m: np.ndarray, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        basis = self._inputs
        rows = self._map.rows(z := basis.encode(m[None]), mixes @ self._matrix)
        return self._at(z)[0], rows @ basis.encoder.T / slopes(m, basis.logarithmic)

    def _at(self, z: np.ndarray) -> np.ndarray:
        return self._map(z) @ self._matrix.T


class TrueFeatures:
    """Solves every parameter. One that fails has NaN."""

    at_once = 4

    def __init__(self, model: Model, outputs: Space) -> None:
        self._model, self.sizes = model, [part.size for part in outputs]
        self._matrix = scipy.sparse.vstack([norm_root(outputs, part) for part in outputs], "csr")
        self.solves = 0

    def exchanged(
        self, a: np.ndarray, b: np.ndarray, groups: Sequence[Group]
    ) -> Iterator[np.ndarray]:
        yield from map(self._at, (a, b))
        for group in groups:
            (mixed := a.copy())[:, group.entries] = b[:, group.entries]
            yield self._at(mixed)

    def derivatives(self, m: np.ndarray, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if (at_m := self._solve(m)) is None:
            return None
        return self._matrix @ at_m.value, at_m.vjp(self._matrix.T @ mixes.T).T

    def _at(self, parameters: np.ndarray) -> np.ndarray:
        failed = np.full(sum(self.sizes), np.nan)
        q = [failed if (at_m := self._solve(m)) is None else at_m.value for m in parameters]
        return np.array(q) @ self._matrix.T

    def _solve(self, m: np.ndarray) -> Any | None:
        self.solves += 1
        if (at_m := try_to_solve(self._model, m.copy())) is not None:
            require_outputs(at_m.value, sum(self.sizes))
        return at_m
