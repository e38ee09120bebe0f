"""Adding directions to an operator's bases, without changing what it computes."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from dinokit.data import Basis
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.operator import Operator

_MOST_NEW, _NEGLIGIBLE = 128, 1e-8


def widened(operator: Operator, gradients: np.ndarray, outputs: np.ndarray) -> Operator:
    """Return a copy whose bases also hold most of these rows (k, dM) and outputs (k, dQ).

    Only a network that `can_widen` gets other bases. Its new weights are zero.
    """
    can_widen = getattr(operator.reduced.network, "can_widen", False)
    if operator.architecture is None or not can_widen:
        return copy.deepcopy(operator)
    about, left, right = operator.description, operator.input_basis, operator.output_basis
    encoder, decoder = _more(left.encoder, left.decoder, gradients, about.spread.apply_covariance)
    left, metric = _with(left, encoder, decoder), about.outputs.inner_product
    decoder, encoder = _more(right.decoder, right.encoder, outputs - right.mean, metric.dot)
    with torch.random.fork_rng(devices=[]):
        wide = Operator(operator.architecture, Spaces(about, left, _with(right, encoder, decoder)))
    old = operator.reduced.state_dict()
    for name, tensor in wide.reduced.state_dict().items():
        tensor.fill_(old[name].min().item() if name.endswith("_scale") else 0)
        tensor[tuple(map(slice, old[name].shape))] = old[name].cpu()
    for name in ("training_record", "seen", "tested", "failures", "held_out"):
        setattr(wide, name, getattr(operator, name))
    if (held := operator.held_out) is not None:
        room = (0, 0), (0, left.rank - held.inputs.shape[1])
        wide.held_out = held._replace(inputs=np.pad(held.inputs, room))
    return wide.to(operator.input_mean.device)


def _more(
    own: np.ndarray, dual: np.ndarray, rows: np.ndarray, metric: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return further columns of `own` and of its dual: the principal ones of what `rows` add."""
    rest = rows.T
    for _ in range(2):  # The stored bases are rounded.
        rest = rest - own @ (dual.T @ rest)
    values, vectors = np.linalg.eigh(rest.T @ metric(rest))
    count = int(np.sum(values > _NEGLIGIBLE * np.vdot(rows.T, metric(rows.T))))
    kept = slice(-1, -1 - min(count, _MOST_NEW, len(own) - own.shape[1]), -1)
    unit = np.sqrt(np.vdot(own[:, :1], metric(own[:, :1])))
    new = rest @ (vectors[:, kept] * unit / np.sqrt(values[kept]))
    if new.size == 0:
        return new, new
    duals = metric(new) / unit**2
    return new, duals - dual @ (own.T @ duals)


def _with(basis: Basis, encoder: np.ndarray, decoder: np.ndarray) -> Basis:
    return replace(
        basis,
        encoder=np.hstack([basis.encoder, encoder]),
        decoder=np.hstack([basis.decoder, decoder]),
        eigenvalues=np.pad(basis.eigenvalues, (0, encoder.shape[1]), "minimum"),
    )
