"""Linearized posteriors at many draws from the prior, which take sensors one at a time."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

_MOST_SWAPPED, _PASSES = 20, 3


class Posteriors:
    """For each draw, N(0, I - V V^T) over white noise w, of which sensors read `matrix` R w.

    `jacobians` holds each draw's R, (draws, d, r), and `matrix` has equally many rows for each of
    `count` sensors. Their noise is standard normal. With `weights` W (draws, r, r), a sensor is
    worth what it takes off the mean of w^T W w. Without, it is worth the information it gives.
    """

    def __init__(
        self, jacobians: np.ndarray, matrix: Any, count: int, weights: np.ndarray | None
    ) -> None:
        self._jacobians, self._matrix, self._weights = jacobians, matrix, weights
        self.count, self._block = count, matrix.shape[0] // count
        self._root = np.empty((len(jacobians), jacobians.shape[2], 0))
        # For a sensor's rows A and the posterior's covariance C: A C A^T, and A C W C A^T.
        self._spread = np.empty((len(jacobians), count, self._block, self._block))
        self._reach = np.empty_like(self._spread)
        for n, jacobian in enumerate(jacobians):
            rows = (matrix @ jacobian).reshape(count, self._block, -1)
            self._spread[n] = rows @ rows.mT
            if weights is not None:
                self._reach[n] = (matrix @ (jacobian @ weights[n])).reshape(rows.shape) @ rows.mT
        self.information, self.removed = np.zeros((2, len(jacobians)))
        """What the sensors so far have gained in each draw: nats, and variance."""

    def worth(self) -> np.ndarray:
        """Return what each sensor would add, averaged over the draws."""
        values, vectors = _spectrum(self._spread)
        if self._weights is None:
            return np.log1p(values).sum(axis=2).mean(axis=0) / 2
        along = (vectors * _product(self._reach, vectors)).sum(axis=2)
        return (along / (1 + values)).sum(axis=2).mean(axis=0)

    def given(self, sensor: int) -> Self:
        """Return the posteriors with one more sensor."""
        picks = np.zeros((self._matrix.shape[0], self._block))
        picks[sensor * self._block : (sensor + 1) * self._block] = np.eye(self._block)
        rows = (self._matrix.T @ picks).T @ self._jacobians
        values, vectors = _spectrum(rows @ (left := self._remaining(rows.mT)))
        new = left @ vectors / np.sqrt(1 + values[:, None])
        after, seen = copy.copy(self), self._read(new)
        after._root = np.concatenate([self._root, new], axis=2)
        after._spread = self._spread - _product(seen, seen.mT)
        after.information = self.information + np.log1p(values).sum(axis=1) / 2
        if self._weights is not None:
            own = new.mT @ (weighted := self._weights @ new)
            cross = self._read(self._remaining(weighted)) - _product(seen, own[:, None]) / 2
            change = _product(seen, cross.mT)
            after._reach = self._reach - change - change.mT
            after.removed = self.removed + np.trace(own, axis1=1, axis2=2)
        return after

    def given_all(self, sensors: Sequence[int]) -> Self:
        """Return the posteriors with all these sensors."""
        posteriors = self
        for sensor in sensors:
            posteriors = posteriors.given(sensor)
        return posteriors

    def _remaining(self, block: np.ndarray) -> np.ndarray:
        return block - self._root @ (self._root.mT @ block)

    def _read(self, block: np.ndarray) -> np.ndarray:
        """Return each sensor's rows times each draw's block, (draws, count, rows, columns)."""
        inner = (self._jacobians @ block).transpose(1, 0, 2)
        read = self._matrix @ inner.reshape(len(inner), -1)
        return read.reshape(self.count, self._block, len(block), -1).transpose(2, 0, 1, 3)


def choose(
    start: Posteriors, allowed: np.ndarray, count: int, report: Callable[[int], object]
) -> list[int]:
    """Return `count` of the sensors that the mask allows, the most useful first.

    Each is the best addition to those before it. In a small set, each is then exchanged for a
    better one where there is one, since early choices are made without the later ones.
    """
    chosen = _greedy(start, allowed, count, report)
    if not 1 < count <= _MOST_SWAPPED:
        return chosen
    numbers = np.arange(start.count)
    for _ in range(_PASSES):
        earlier, before = start, list(chosen)
        for place, own in enumerate(before):
            worth = earlier.given_all(chosen[place + 1 :]).worth()
            best = np.where(allowed & ~np.isin(numbers, chosen), worth, -np.inf)
            chosen[place] = int(best.argmax()) if best.max() > (1 + 1e-9) * abs(worth[own]) else own
            earlier = earlier.given(chosen[place])
        if chosen == before:
            break
    return _greedy(start, np.isin(numbers, chosen), count, lambda done: None)


def _greedy(
    posteriors: Posteriors, allowed: np.ndarray, count: int, report: Callable[[int], object]
) -> list[int]:
    chosen, allowed = [], allowed.copy()
    for done in range(count):
        report(done)
        chosen.append(best := int(np.where(allowed, posteriors.worth(), -np.inf).argmax()))
        allowed[best], posteriors = False, posteriors.given(best)
    return chosen


def _spectrum(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if blocks.shape[-1] == 1:
        return blocks[..., 0].clip(min=0), np.ones_like(blocks)
    values, vectors = np.linalg.eigh(blocks)
    return values.clip(min=0), vectors


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply stacks of matrices. Those of one number are far quicker as numbers."""
    return left * right if left.shape[-1] == 1 else left @ right
