"""Training an operator on with new solves, where some task needs it to be accurate."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dinokit.data import InputError, Model, SolveError
from dinokit.data.basis import slopes
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.devices import has_bfloat16
from dinokit.operators.held_out import reduced_outputs
from dinokit.operators.operator import Operator, ReducedOperator
from dinokit.operators.pairing import Models, require_outputs, try_to_solve
from dinokit.operators.training.building import mean_jacobian
from dinokit.operators.training.losses import Samples, random_directions
from dinokit.operators.training.optimizers import build_optimizer, rate_factor
from dinokit.operators.training.settings import TrainingSettings
from dinokit.operators.training.split import signatures_of
from dinokit.operators.training.widening import widened

_MOST_ROWS, _NUMBERS_IN_ROWS, _FOR_BASES, _ROWS_FOR_BASES = 64, 2**17, 64, 4
_BATCH, _DIRECTIONS, _RATE, _JACOBIAN_WEIGHT = 64, 6, 3e-3, 0.5
_REHEARSED, _REHEARSAL_BATCH, _REHEARSAL_WEIGHT = 512, 32, 0.1


def refine(
    operator: Operator, model: Model, parameters: ArrayLike, *, steps: int = 500, seed: int = 0
) -> Operator:
    """Return a copy of `operator` that is more accurate near `parameters` (samples, dM).

    The true `model` is solved at each, with derivatives, and the copy takes `steps` optimizer
    steps on these. Elsewhere under its prior it keeps close to what it knew.

        >>> from dinokit.operators import train
        >>> from dinokit.pde import generate, load_problem
        >>> problem = load_problem("wells", cells=4)
        >>> data = generate(problem, "data", samples=20)
        >>> operator = train(data, epochs=1, depth=1).operator
        >>> refine(operator, problem, data.parameters[:] + 1, steps=5)(data.parameters[0]).shape
        torch.Size([50])
    """
    refinement = Refinement(operator, model, seed=seed)
    refinement.solve(parameters)
    return refinement.train(steps)


class _Solved(NamedTuple):
    m: np.ndarray
    q: np.ndarray
    directions: np.ndarray
    """V, (rows, dQ)."""
    rows: np.ndarray
    """V J, by the logarithms of m where the input basis takes them."""


class Refinement:
    """Rounds of `solve` and `train`, which leave the given operator as it is.

    `weights` is a matrix or a `LinearOperator` (k, dQ) that turns errors of the outputs into
    numbers that matter from 1 on, as the whitening of a noise does. Without it, errors count in the
    outputs' own norm. The first round adds to the bases what they lack of its solves.
    """

    def __init__(
        self, operator: Operator, model: Model, *, weights: Any = None, seed: int = 0
    ) -> None:
        operator = Models(operator, model).operator or operator
        self.operator, self._first, self._model = operator, operator, model
        self._weights, self._rng = weights, np.random.default_rng(seed)
        self._pending: list[_Solved] = []
        self._rounds: list[Samples] = []
        self._signatures = [operator.seen] if len(operator.seen) else []
        self.solves = self.failures = 0

    def solve(self, parameters: ArrayLike, progress: Progress = no_progress) -> np.ndarray:
        """Keep solves at rows (k, dM) for the next round. Return q, with NaN where one failed."""
        rows, operator = np.asarray(parameters, dtype=np.float64), self.operator
        if rows.shape[1:] != operator.input_mean.shape or not np.isfinite(rows).all():
            raise InputError(
                f"The parameters have the shape {rows.shape}. They must be finite rows of "
                f"{len(operator.input_mean)} values."
            )
        outputs, basis = (
            np.full((len(rows), len(operator.output_mean)), np.nan),
            operator.output_basis,
        )
        left = basis.encoder if self._weights is None else self._weights.T
        mask = operator.input_basis.logarithmic
        for number, m in enumerate(rows):
            if (at_m := try_to_solve(self._model, m)) is not None:
                outputs[number] = q = require_outputs(at_m.value, outputs.shape[1])
                directions = left @ self._mixture(left.shape[1], basis.rank)
                found = at_m.vjp(directions).T * slopes(m, mask)
                if np.isfinite(found).all():
                    self._pending.append(_Solved(m, q, directions.T, found))
            self.solves, self.failures = self.solves + 1, self.failures + (at_m is None)
            if len(self._pending) == _FOR_BASES:
                self._reduce()
            progress("Solving", number + 1, len(rows))
        return outputs

    def train(self, steps: int, progress: Progress = no_progress) -> Operator:
        """Train on all solves so far, and return the result, which is also `operator` from now."""
        self._reduce()
        if not self._rounds:
            raise SolveError("No solve succeeded. Check the problem with `dinokit check`.")
        operator = copy.deepcopy(self.operator).float().requires_grad_()
        operator.seen, device = np.concatenate(self._signatures), operator.input_mean.device
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            generator = torch.Generator().manual_seed(int(self._rng.integers(2**62)))
            near, far = self._new_loss(operator, generator), self._old_loss(operator, generator)
            products = torch.bfloat16 if has_bfloat16(device) else torch.float32
            settings = TrainingSettings(optimizer="soap", lr=_RATE, weight_decay=0.0)
            optimizer = build_optimizer(list(operator.parameters()), settings, products)
            for step in range(steps):
                for group in optimizer.param_groups:
                    group["lr"] = _RATE * rate_factor(None, step / steps, (step + 1) / steps)
                optimizer.zero_grad()
                if (loss := near() + far()).isfinite():
                    loss.backward()
                    optimizer.step()
                progress("Training on", step + 1, steps)
        optimizer.zero_grad()
        self.operator = operator.eval()
        return operator

    def _mixture(self, rows: int, rank: int) -> np.ndarray:
        """Return columns V with E[V V^T] = I: all of the identity, if it is small."""
        width = max(rank, len(self.operator.reduced.input_scale))
        count = min(_MOST_ROWS, max(_ROWS_FOR_BASES, _NUMBERS_IN_ROWS // width))
        count = self._rounds[0].directions.shape[1] if self._rounds else min(count, rows)  # type: ignore[union-attr]
        if rows == count:
            return np.eye(rows)
        return self._rng.choice([-1.0, 1.0], (rows, count)) / np.sqrt(count)

    def _reduce(self) -> None:
        if not self._pending:
            return
        m, q, directions, rows = map(np.array, zip(*self._pending, strict=True))
        if not self._rounds:
            mixed = self._rng.standard_normal((len(m), _ROWS_FOR_BASES, rows.shape[1])) @ rows
            self.operator = widened(self.operator, np.vstack(mixed), q)
        inputs, outputs = self.operator.input_basis, self.operator.output_basis
        arrays = {
            "inputs": inputs.encode(m),
            "outputs": outputs.encode(q),
            "jacobians": np.array([own @ inputs.decoder for own in rows]),
            "directions": np.array([own @ outputs.decoder for own in directions]),
        }
        self._rounds.append(Samples(**{k: torch.tensor(a).float() for k, a in arrays.items()}))
        self._signatures.append(signatures_of(m, self.operator.description.parameters))
        self._pending = []

    def _new_loss(self, operator: Operator, generator: torch.Generator) -> Callable[[], Tensor]:
        """Return what draws a batch of the solves and gives its loss.

        Under `weights`, a Jacobian counts in proportion to how far a posterior reaches along each
        direction. Each sample counts by the root of its error, so that a few far ones do no harm.
        """
        parts = zip(*self._rounds, strict=True)
        samples = Samples._make(None if own[0] is None else torch.cat(own) for own in parts)
        z, y, rows, *_, directions = samples.to(device := operator.input_mean.device)
        assert rows is not None
        assert directions is not None
        if self._weights is None:
            with torch.no_grad():
                unit = (operator.reduced(z) - y).norm(dim=1).median().clamp(min=1e-30) / 3
            left, rows, directions = None, rows / unit, directions / unit
            narrowing = rows.new_zeros(0, z.shape[1])
        else:
            matrix = self._weights @ operator.output_basis.decoder
            if len(matrix) > y.shape[1]:
                matrix = np.asarray(np.linalg.qr(matrix, mode="r"))
            left, narrowing = torch.tensor(matrix.T).to(y), _narrowing(rows)
            _refit_affine(operator.reduced, z, y, rows, directions)

        def loss() -> Tensor:
            some = torch.randperm(len(z), generator=generator)[:_BATCH].to(device)
            mix = random_directions(len(some), _DIRECTIONS, rows.shape[1], generator=generator)
            value, own = operator.reduced(z[some], (mix := mix.to(z)) @ directions[some])
            errors, wrong = value - y[some], own - mix @ rows[some]
            squares = (errors / unit if left is None else errors @ left).square().sum(dim=1)
            wrong = wrong - wrong @ narrowing.T @ narrowing
            squares = squares + _JACOBIAN_WEIGHT * wrong.square().sum(dim=(1, 2))
            return 2 * (1 + squares).sqrt().mean()

        return loss

    def _old_loss(self, operator: Operator, generator: torch.Generator) -> Callable[[], Any]:
        """Return the same for the drift from the first operator, in units of its own error."""
        first, prior, basis = self._first, self._first.description.prior, operator.input_basis
        if prior is not None:
            blocks = (self._rng.standard_normal((32, prior.size)) for _ in range(_REHEARSED // 32))
            pool = np.vstack([basis.encode(prior.from_white(white)) for white in blocks])
        elif operator.held_out is not None:
            pool = operator.held_out.inputs
        else:
            return lambda: 0.0
        teacher = copy.deepcopy(first.reduced).float().eval().requires_grad_(False)
        z, ranks = torch.tensor(pool).to(operator.input_mean), (first.input_basis.rank, basis.rank)
        unit, centre = _typical_error(first, pool[:, : ranks[0]]), z.mean(dim=0)

        def loss() -> Tensor:
            # Sums of two draws are new draws, so that the pool cannot be learnt by heart.
            pairs = torch.randint(len(z), (2, _REHEARSAL_BATCH), generator=generator).to(z.device)
            x = centre + (z[pairs] - centre).sum(dim=0) / 2**0.5
            known, value = teacher(x[:, : ranks[0]]), operator.reduced(x)
            drift = value - torch.nn.functional.pad(known, (0, value.shape[1] - known.shape[1]))
            return _REHEARSAL_WEIGHT * 2 * (1 + (drift / unit).square().sum(dim=1)).sqrt().mean()

        return loss


@torch.no_grad()
def _refit_affine(
    reduced: ReducedOperator, z: Tensor, y: Tensor, rows: Tensor, directions: Tensor
) -> None:
    """Mend the mean errors of values and Jacobians at once, so that steps go to what is left."""
    if reduced.linear is not None:
        last = slice(-_FOR_BASES, None)
        wrong = rows[last] - reduced(z[last], directions[last])[1]
        reduced.linear += mean_jacobian(wrong.cpu(), directions[last].cpu()).to(z)
    reduced.offset += (y - reduced(z)).median(dim=0).values


def _narrowing(rows: Tensor) -> Tensor:
    """Return N with I - N^T N = (I + A^T A)^(-1/2), for the mean A^T A of the last samples."""
    last = rows[-min(_FOR_BASES, max(1, 2**22 // rows[0].numel())) :]
    stacked = last.flatten(0, 1).double().numpy(force=True) / np.sqrt(len(last))
    _, singular, directions = scipy.linalg.svd(stacked, full_matrices=False)
    return torch.tensor(np.sqrt(1 - 1 / np.hypot(1, singular))[:, None] * directions).to(rows)


def _typical_error(operator: Operator, z: np.ndarray) -> float:
    """Return the median error in reduced outputs, or a hundredth of their variation over z."""
    y = reduced_outputs(operator, z)
    size = 0.01 * float(np.median(np.linalg.norm(y - y.mean(axis=0), axis=1))) or 1.0
    if (held := operator.held_out) is None:
        return size
    errors = held.outputs @ operator.output_basis.encoder - reduced_outputs(operator, held.inputs)
    return max(0.01 * size, float(np.median(np.linalg.norm(errors, axis=1))))
