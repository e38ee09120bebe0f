"""An epoch of the paper's recipe in dinokit's training loop, beside the same epoch in JAX."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dinokit.data.support.progress import no_progress
from dinokit.experiments.benchmarks.devices import waiting
from dinokit.experiments.benchmarks.step import paper_problem, paper_settings
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.operators import Operator, Samples, derivative_informed_loss
from dinokit.operators.devices import choose_device
from dinokit.operators.training.loop import Loop
from dinokit.operators.training.processes import Processes

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # It shares the GPU with torch.

import jax
import optax

_BATCH = 32


def run(*, quick: bool = False, device: str = "cpu") -> list[Row]:
    """Time Adam's steps on the whole Jacobian, and on 8 random directions.

    The first epoch also compiles. JAX has its default products, which on a recent GPU are TF32.
    """
    steps, epochs = (2, 2) if quick else (140, 3 if device == "cpu" else 30)
    paper = paper_settings(quick).replace(epochs=epochs)
    operator, samples = paper_problem(paper, device, steps * _BATCH)
    peer = JaxTraining(operator, samples, device)
    with torch.no_grad():
        ours = float(derivative_informed_loss(operator.reduced, samples.take(peer.first_rows)))
    difference = abs(peer.first_loss() / ours - 1)
    peers = {"JAX, a jitted step": peer.by_steps, "JAX, a jitted epoch": peer.by_scan}
    first = median_seconds(peers, rounds=1, warmup=0)
    seconds = median_seconds(peers, rounds=epochs)
    ways = [
        ("float32", False),
        ("auto", False),
        *[("auto", True)] * (device != "cpu" and not quick),
    ]
    for loss, jacobian in (("whole", "whole Jacobian"), ("sketched", "8 directions")):
        for precision, compiles in ways:
            settings = paper.replace(jacobian_loss=loss, precision=precision, compile=compiles)
            operator = paper_problem(settings, device, 1)[0]
            loop = Loop(operator, samples, None, settings, Processes(choose_device(device)))
            waiting(lambda: loop.run(log=lambda _: None, progress=no_progress), device)()  # noqa: B023
            products = str(loop.stepper.products).removeprefix("torch.")
            ends = np.array([row["seconds"] for row in loop.history])
            name = f"dinokit, {jacobian}, {products}{', compiled' * compiles}"
            seconds[name], first[name] = max(1e-3, np.median(np.diff(ends))), ends[0]
    return [
        {
            "method": name,
            "ms for a step": 1e3 * time / steps,
            "first epoch s": first[name],
            "against a jitted step": seconds["JAX, a jitted step"] / time,
            "against a jitted epoch": seconds["JAX, a jitted epoch"] / time,
            "losses differ by": difference,
        }
        for name, time in seconds.items()
    ]


class JaxTraining:
    """The operator's network and samples in JAX, with `vmap(jacrev)` and optax's Adam."""

    def __init__(self, operator: Operator, samples: Samples, device: str) -> None:
        def sent(tensor: Any) -> Any:
            return jax.device_put(
                tensor.numpy(force=True), jax.devices(torch.device(device).type)[0]
            )

        self._data = [sent(tensor) for tensor in samples[:3]]
        self._weights = [sent(weight) for weight in operator.reduced.network.parameters()]
        self._adam, self._rng = optax.adam(1e-3), np.random.default_rng(0)
        self._state = self._adam.init(self._weights)
        self._jitted: Callable[..., Any] = jax.jit(self._step, donate_argnums=0)
        self._scanned: Callable[..., Any] = jax.jit(self._epoch, donate_argnums=0)
        self.first_rows = torch.arange(_BATCH, device=device)

    def first_loss(self) -> float:
        """Return the loss of `first_rows`."""
        return float(_loss(self._weights, *(array[:_BATCH] for array in self._data)))

    def by_steps(self) -> None:
        """Take an epoch with one call for each step."""
        both = self._weights, self._state
        for rows in self._batches():
            both = self._jitted(both, self._data, rows)
        self._weights, self._state = jax.block_until_ready(both)

    def by_scan(self) -> None:
        """Take an epoch in one call."""
        both = self._scanned((self._weights, self._state), self._data, self._batches())
        self._weights, self._state = jax.block_until_ready(both)

    def _batches(self) -> np.ndarray:
        return self._rng.permutation(len(self._data[0])).reshape(-1, _BATCH)

    def _step(self, both: Any, data: Any, rows: Any) -> Any:
        weights, state = both
        gradient = jax.grad(_loss)(weights, *(array[rows] for array in data))
        updates, state = self._adam.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    def _epoch(self, both: Any, data: Any, batches: Any) -> Any:
        return jax.lax.scan(lambda held, rows: (self._step(held, data, rows), None), both, batches)[
            0
        ]


def _loss(weights: Any, x: Any, q: Any, jacobians: Any) -> Any:
    def network(z: Any) -> Any:
        for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            z = jax.nn.gelu(matrix @ z + bias, approximate=False)
        return (y := weights[-2] @ z + weights[-1]), y

    rows, y = jax.vmap(jax.jacrev(network, has_aux=True))(x)
    return (((y - q) ** 2).sum() + ((rows - jacobians) ** 2).sum()) / len(x)
