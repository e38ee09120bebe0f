"""An operator or a true model as a function of random white noise x and of the controls c."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import scipy
import torch

from dinokit.data import IndependentPrior, Prior, Space
from dinokit.data.basis import logarithms, slopes
from dinokit.data.known import given_parts
from dinokit.data.model import Model
from dinokit.operators.decisions.controls import Controls
from dinokit.operators.decisions.networks import ReducedMap
from dinokit.operators.decisions.quantities import Quantity
from dinokit.operators.decisions.sampling import pieces
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models, require_outputs, try_to_solve

PullBack = Callable[[np.ndarray], np.ndarray]
"""From weights (samples, k) to the derivatives (k, controls) of k weighted sums of values."""


class Response(Protocol):
    """Evaluates quantities in fixed scenarios, which are draws of all that is random."""

    space: Coordinates
    decoder: Any
    """The matrix to the outputs from the coordinates in which `directions` are given."""

    def scenarios(self, x: np.ndarray) -> Any:
        """Return rows of white noise in the form that `evaluate` takes."""

    def expressed(self, quantities: Sequence[Quantity]) -> list[Quantity]:
        """Return quantities of the outputs in the form that `evaluate` takes."""

    def evaluate(
        self, scenarios: Any, c: np.ndarray, quantities: Sequence[Quantity]
    ) -> tuple[np.ndarray, PullBack]:
        """Return the values (samples, k), NaN where a solve failed, and their derivatives."""

    def white_rows(self, x: np.ndarray, c: np.ndarray, directions: np.ndarray) -> np.ndarray | None:
        """Return the derivatives by x of rows that mix them, or None where a solve failed."""


def sized_spaces(models: Models) -> tuple[Space, Space]:
    """Return the parameter's and the output's space. A model that tells no sizes is solved once."""
    about = models.description.sized(models.require_prior().dimension, models.outputs().size)
    return about.parameters, about.outputs


def held_prior(prior: Prior, space: Space, known: Mapping[str, Any]) -> Prior:
    """Return the prior in which the parts `known` are constant, even if that is all of them."""
    if set(known) == set(space.names):
        return IndependentPrior(space.join(dict(known)), 0.0)
    return given_parts(prior, space, known)


class OperatorResponse:
    """The operator's coordinates z are a sum: of a scenario's, and of the controls'.

    `prior` holds the `controls` constant at their centre.
    """

    def __init__(self, operator: Operator, prior: Prior, controls: Controls | None) -> None:
        self.surrogate, self._controls = Surrogate(operator, prior), controls
        self.space, self._basis = self.surrogate.space, self.surrogate.basis
        self.decoder, self._map = self._basis.decoder, ReducedMap(operator)
        if controls is not None:
            inputs, at = operator.input_basis, controls.entries
            self._encoder = (
                scipy.sparse.eye_array(prior.dimension, format="csr")[at] @ inputs.encoder
            )
            self._mask = None if inputs.logarithmic is None else inputs.logarithmic[at]

    @torch.no_grad()
    def scenarios(self, x: np.ndarray) -> torch.Tensor:
        surrogate, rows = self.surrogate, pieces(len(x), self.space.prior.dimension)
        return torch.cat([surrogate.inputs(surrogate.tensor(x[some])) for some in rows])

    def expressed(self, quantities: Sequence[Quantity]) -> list[Quantity]:
        return [quantity.in_basis(self._basis) for quantity in quantities]

    def shift(self, c: np.ndarray) -> torch.Tensor:
        """Return what the controls add to z."""
        if self._controls is None:
            return self.surrogate.tensor(np.zeros(1))
        change = logarithms(c, self._mask) - logarithms(self._controls.centre, self._mask)
        return self.surrogate.tensor(change @ self._encoder)

    @torch.no_grad()
    def evaluate(
        self, scenarios: torch.Tensor, c: np.ndarray, quantities: Sequence[Quantity]
    ) -> tuple[np.ndarray, PullBack]:
        shift, width = self.shift(c), len(self._basis.mean)
        values = np.empty((len(scenarios), len(quantities)))
        for some in pieces(len(scenarios), width, most=self._map.at_once):
            y = self.surrogate.values(scenarios[some] + shift).numpy(force=True)
            values[some] = np.column_stack([quantity.values(y, c) for quantity in quantities])

        @torch.enable_grad()
        def pull_back(n: int, weights: np.ndarray) -> np.ndarray:
            rows, total = np.flatnonzero(weights), np.zeros(len(c))
            for some in pieces(len(rows), width, most=self._map.at_once):
                leaf = shift.clone().requires_grad_()
                y = self.surrogate.values(scenarios[rows[some]] + leaf)
                by_y, by_c = quantities[n].gradients(y.numpy(force=True), c, weights[rows[some]])
                size = np.abs(by_y).max() or 1.0  # Any unit then fits the network's precision.
                (by_z,) = torch.autograd.grad(y, leaf, self.surrogate.tensor(by_y / size))
                by_logarithms = size * (self._encoder @ by_z.numpy(force=True))
                total += by_c + by_logarithms / slopes(c, self._mask)
            return total

        return values, lambda weights: np.array([pull_back(*own) for own in enumerate(weights.T)])

    def white_rows(self, x: np.ndarray, c: np.ndarray, directions: np.ndarray) -> np.ndarray | None:
        z = self.scenarios(x[None]) + self.shift(c)
        rows = self._map.rows(z.numpy(force=True), directions)
        return self.surrogate.pull_back(x, rows)


class TrueResponse:
    """Solves each scenario, and an adjoint only where its weight is not zero."""

    def __init__(self, model: Model, prior: Prior, controls: Controls | None, outputs: int) -> None:
        self.model, self.space = model, Coordinates(prior)
        self.decoder = scipy.sparse.eye_array(outputs, format="csr")
        self._entries = np.empty(0, dtype=int) if controls is None else controls.entries
        self.solves = self.failures = 0

    def scenarios(self, x: np.ndarray) -> np.ndarray:
        return np.vstack([self.space.parameters(x[some]) for some in pieces(*x.shape)])

    def expressed(self, quantities: Sequence[Quantity]) -> list[Quantity]:
        return list(quantities)

    def evaluate(
        self, scenarios: np.ndarray, c: np.ndarray, quantities: Sequence[Quantity]
    ) -> tuple[np.ndarray, PullBack]:
        solutions, width = [self._solve(m, c) for m in scenarios], self.decoder.shape[0]
        solved = np.flatnonzero([at_m is not None for at_m in solutions])
        values = np.full((len(scenarios), len(quantities)), np.nan)

        def outputs(rows: np.ndarray) -> np.ndarray:
            return np.array([solutions[row].value for row in rows], dtype=np.float64)

        for some in pieces(len(solved), width):
            q = outputs(solved[some])
            values[solved[some]] = np.column_stack([one.values(q, c) for one in quantities])

        def pull_back(weights: np.ndarray) -> np.ndarray:
            totals, rows = np.zeros((len(quantities), len(c))), np.flatnonzero(weights.any(axis=1))
            for own in (rows[some] for some in pieces(len(rows), width)):
                q = outputs(own)
                found = [one.gradients(q, c, weights[own, n]) for n, one in enumerate(quantities)]
                totals += [np.broadcast_to(by_c, len(c)) for _, by_c in found]
                for row, seeds in zip(own, np.stack([by_q for by_q, _ in found], 2), strict=True):
                    totals += solutions[row].vjp(seeds)[self._entries].T
                    solutions[row] = None  # With it go its factors.
            return totals

        return values, pull_back

    def white_rows(self, x: np.ndarray, c: np.ndarray, directions: np.ndarray) -> np.ndarray | None:
        if (at_m := self._solve(self.space.parameters(x), c)) is None:
            return None
        return self.space.pull_back(x, at_m.vjp(directions.T).T)

    def _solve(self, scenario: np.ndarray, c: np.ndarray) -> Any:
        (m := scenario.copy())[self._entries] = c
        if (at_m := try_to_solve(self.model, m)) is not None:
            require_outputs(at_m.value, self.decoder.shape[0])
        self.solves, self.failures = self.solves + 1, self.failures + (at_m is None)
        return at_m
