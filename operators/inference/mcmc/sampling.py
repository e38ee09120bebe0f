"""Running chains, and keeping their moments, some whole parameters and a few traces."""

import itertools
import time
from typing import NamedTuple

import numpy as np
import torch

from dinokit.data.support.progress import Progress
from dinokit.operators.inference.coordinates import Coordinates, Subspace
from dinokit.operators.inference.mcmc.chains import Chains
from dinokit.operators.inference.mcmc.diagnostics import Diagnostics, diagnose

_TRACED, _ALL_TRACED, _LONGEST_TRACE = 8, 24, 2000
_NUMBERS_AT_ONCE = _NUMBERS_KEPT = 2**21


class Draws(NamedTuple):
    """What is kept of the chains."""

    mean: np.ndarray
    variance: np.ndarray
    samples: np.ndarray
    chains: np.ndarray
    mode_weights: np.ndarray
    diagnostics: Diagnostics


def draw(
    chains: Chains,
    directions: np.ndarray,
    modes: int,
    *,
    draws: int,
    samples: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Draws:
    """Move the chains `draws` times, and keep `samples` parameters from all over them.

    Longer chains than the traces are thinned. States leave the device a block at a time.
    """
    space, start, count = chains.space, time.perf_counter(), len(chains.state.x)
    wanted, width = -(-samples // count), count * space.prior.dimension
    noted = _evenly(draws, max(_LONGEST_TRACE, wanted))
    kept = noted[_evenly(len(noted), max(wanted, _NUMBERS_KEPT // width, 1))]
    moments, probes = _Moments(space, rng), _Probes(space, directions)
    acceptance, done, rows, wholes = torch.zeros_like(chains.state.misfit), 0, [], []
    for block in itertools.batched(noted, max(1, _NUMBERS_AT_ONCE // width), strict=False):
        states = []
        for last in block:
            while done <= last:
                acceptance += chains.step()
                progress("Sampling", done := done + 1, draws)
            states.append((chains.state.x, chains.state.misfit, chains.nearest_modes()))
        x, misfit, labels = (torch.stack(p).numpy(force=True) for p in zip(*states, strict=True))
        moments.add(x.reshape(-1, space.size))
        rows.append(np.dstack([misfit, labels, probes(x)]))
        wholes.append(x[np.isin(block, kept)])
    seconds = time.perf_counter() - start
    misfit, labels, *others = np.concatenate(rows).T
    traces = {"misfit": misfit} | dict(zip(probes.names, others, strict=True))
    weights = np.bincount(labels.astype(int).ravel(), minlength=modes) / labels.size
    if weights.max() < 0.99:
        traces["mode"] = labels
    m = space.complete(np.concatenate(wholes).reshape(-1, space.size), rng)
    m = m.reshape(len(kept), count, -1)
    some = np.arange(samples := min(samples, len(kept) * count))
    chosen = m[len(kept) - 1 - some * len(kept) // max(samples, 1), some % count]
    found = diagnose(traces, float(acceptance.mean()) / draws, seconds)
    return Draws(*moments.result(), chosen, m.swapaxes(0, 1), weights, found)


def _evenly(count: int, most: int) -> np.ndarray:
    """Return up to `most` rising numbers below `count`, of which the last is `count - 1`."""
    return np.arange(1, min(count, most) + 1) * count // min(count, most) - 1


class _Moments:
    """The mean and the variance of m. In a subspace of a Gaussian, the rest is known exactly."""

    def __init__(self, space: Coordinates, rng: np.random.Generator) -> None:
        self._space, self._rng, self._count = space, rng, 0
        self._fields = space.fields if isinstance(space, Subspace) else None
        self._fields = self._fields if space.prior.is_gaussian else None
        self._origin = self._first = self._second = np.zeros(())

    def add(self, x: np.ndarray) -> None:
        rows = self._space.complete(x, self._rng) if self._fields is None else x
        self._origin = self._origin if self._count else rows[0]
        rows, self._count = rows - self._origin, self._count + len(rows)
        squares = np.square(rows).sum(axis=0) if self._fields is None else rows.T @ rows
        self._first, self._second = self._first + rows.sum(axis=0), self._second + squares

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        shift, second, space = self._first / self._count, self._second / self._count, self._space
        if self._fields is None:
            return self._origin + shift, (second - shift**2).clip(min=0)
        change = second - np.outer(shift, shift) - np.eye(space.size)
        added = np.einsum("ij,ij->j", change @ self._fields, self._fields)
        variance = (space.prior.latent.variance() + added).clip(min=0)
        return space.parameters(self._origin + shift), variance


class _Probes:
    """The traced quantities: the best-informed directions, and entries of the Gaussian g."""

    def __init__(self, space: Coordinates, directions: np.ndarray) -> None:
        latent = space.prior.latent
        free = np.flatnonzero(latent.deviations > 0)
        spread = ((np.arange(_TRACED) + 0.5) / _TRACED * len(free)).astype(int)
        entries = free if len(free) <= _ALL_TRACED else free[spread]
        rows = space.pull_back_latent(1.0 * (np.arange(len(latent.mean)) == entries[:, None]))
        entries, rows = entries[rows.any(axis=1)], rows[rows.any(axis=1)]
        first = directions[:_TRACED]
        self.names = [f"direction_{n}" for n in range(len(first))] + [f"entry_{n}" for n in entries]
        self._matrix = np.vstack([first, rows]).T
        self._shifts = np.append(np.zeros(len(first)), latent.mean[entries])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self._matrix + self._shifts
