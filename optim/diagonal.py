"""One step of any optimizer that has a diagonal preconditioner, or none."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import scalars
from .base import LossOptimizer
from .blocks import Block, Kinship, by_kinship, make_blocks
from .compilation import worth_compiling
from .guard import check_step
from .kernel import Coefficients, Form
from .passes import Passes
from .ranks import Distributed
from .scalars import Scalar, as_tensor, positive_part, ratio, select
from .step_sizes import GroupSums, Move, decoupled_moves

Group = dict[str, Any]


class DiagonalOptimizer(LossOptimizer):
    """Runs the update in `kernel`. A subclass picks its form, coefficients and step-size rule."""

    _settings: tuple[str, ...] = ("_form", "_lower_bound", "_compile")

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        form: Form,
        lower_bound: float,
        compile: bool | None,
        distributed: Distributed,
    ) -> None:
        if form.step_size == "constant":
            lower_bound = -math.inf
        elif not math.isfinite(lower_bound):
            raise ValueError(f"`lower_bound` must be finite, but is {lower_bound}.")
        self._form, self._lower_bound, self._compile = form, lower_bound, compile
        super().__init__(params, defaults, distributed=distributed)

    def _momentum(self, group: Group) -> float | None:
        """Return the weight of the last displacement in the next, or None to keep none."""
        return None

    def _mean_weights(self, group: Group, step: int) -> tuple[float, float] | None:
        """Return the weights of the old gradient average and the gradient, or None to keep none."""
        return None

    def _sample_weight(self, group: Group, samples: int) -> float:
        """Return the weight of the newest of `samples` samples in the preconditioner's average."""
        return newest_weight(group["betas"][1] if "betas" in group else group["beta2"], samples)

    def _moves(self, loss: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
        """Apply the step-size rule to the loss above its lower bound."""
        return decoupled_moves(1.0, groups)

    def _decay_share(self, momentum: float) -> float:
        """Return how much of the decay enters the displacement; momentum then multiplies it."""
        return 1 - momentum

    def _diagonals(self, active: list[list[Tensor]]) -> Mapping[Tensor, Tensor] | None:
        """Return this step's curvature samples, if any. May take parameters out of `active`."""
        return None

    def _adjust(self, jobs: Sequence[Passes]) -> None:
        """Change the coefficients in the light of all blocks, before the first pass."""

    def _rule(self) -> str:
        average = self._form.average
        return super()._rule() + (f" ({average} average)" if average else "")

    def _reset_transients(self) -> None:
        super()._reset_transients()
        self._blocks: list[Block] = []
        self._kinships: list[Kinship] = []
        self._weights = 0
        self._layout: Any = None
        self._proposed: dict[str, Scalar] = {}
        """Entries of `_progress` that `_moves` wants set if the step is taken."""

    def _update(self, loss: Tensor | None) -> None:
        active = [[p for p in g["params"] if p.grad is not None] for g in self.param_groups]
        if loss is None:
            self._arrange(active)
            return
        stateless = [] if self._layout else [p for ps in active for p in ps if p not in self.state]
        diagonals = self._diagonals(active)
        try:
            self._step(loss, self._arrange(active), diagonals)
        except FloatingPointError, ValueError:
            for param in stateless:
                self.state.pop(param, None)
            self._layout = None
            raise

    def _step(
        self, loss: Scalar, kinships: list[Kinship], diagonals: Mapping[Tensor, Tensor] | None
    ) -> None:
        if not kinships:
            return
        firsts, blocks = [alike.first for alike in kinships], self._blocks
        device = next((b.device for b in firsts if not scalars.on_host(b.device)), None)
        home = device or firsts[0].device
        widest = torch.float64 if any(b.dtype == torch.float64 for b in firsts) else torch.float32

        def read(number: Scalar) -> Scalar:
            return float(number) if device is None else as_tensor(number, widest, device)

        (loss,) = self._ranks.average([read(loss)], home)
        excess = positive_part(loss - self._lower_bound) if self._lower_bound > -math.inf else loss
        sampled = diagonals is not None or not self._form.curvature
        jobs = [
            Passes(
                self._form,
                alike,
                self._coefficients(alike.first, excess, sampled),
                diagonals,
                compiled=self._compiles(alike.first.device),
            )
            for alike in kinships
        ]
        self._adjust(jobs)
        groups = self._measure(jobs, read, home)
        total = sum(group.slope + group.inner for group in groups)
        healthy: Scalar = True
        if device is None:
            check_step(loss, total, self._lower_bound)
        else:
            healthy = self._guard.judge(
                loss, total, self._lower_bound, lambda: self._count(blocks, sampled, -1)
            )
        moves = self._moves(excess, groups)
        for job, block in zip(jobs, firsts, strict=True):
            job.coefficients |= self._move_coefficients(block, moves[block.group], healthy)
            job.move()
        self._count(blocks, sampled, 1)
        for name, value in self._proposed.items():
            self._progress[name] = select(healthy, value, self._progress[name])
        self._step_sizes = [move.size for move in moves]
        if self._form.step_size == "coordinate":
            self._step_sizes = [g.lr * ratio(g.inner, g.slope) for g in groups]

    def _compiles(self, device: torch.device) -> bool:
        if self._compile is not None:
            return self._compile
        return worth_compiling(device, self._weights, self._progress["steps_taken"])

    def _coefficients(self, block: Block, excess: Scalar, sampled: bool) -> Coefficients:
        group, counts = self.param_groups[block.group], block.states[0]
        c: Coefficients = {"lr": float(group["lr"])}
        if mean_weights := self._mean_weights(group, counts["step"] + 1):
            c["keep"], c["take"] = mean_weights
        if self._form.average is not None:
            c["eps"] = max(group["eps"], 1e-37)
            if sampled:
                c["new"] = self._sample_weight(group, counts["samples"] + 1)
                c["old"] = 1 - c["new"]
        if self._form.step_size == "coordinate":
            c["loss"] = _for_block(excess, block)
        return c

    def _measure(
        self, jobs: Sequence[Passes], read: Callable[[Scalar], Scalar], home: torch.device
    ) -> list[GroupSums]:
        sums: list[Scalar] = [0.0] * (2 * len(self.param_groups))
        for job in jobs:
            block = job.kinship.first
            for part in job.measure():
                for index, value in enumerate(part, 2 * block.group):
                    # The mean over the ranks counts every shard 1 / shards times.
                    number = read(value) if block.shards == 1 else read(value) * block.shards
                    sums[index] = sums[index] + number
        totals = self._ranks.average(sums, home)
        return [
            GroupSums(float(group["lr"]), group["weight_decay"], *totals[2 * k : 2 * k + 2])
            for k, group in enumerate(self.param_groups)
        ]

    def _move_coefficients(self, block: Block, move: Move, healthy: Scalar) -> Coefficients:
        group = self.param_groups[block.group]
        momentum = self._momentum(group) or 0.0
        c = {"momentum": momentum, "size": (momentum - 1) * move.size}
        if group["weight_decay"]:
            c["decay"] = -self._decay_share(momentum) * move.decay
        if healthy is not True:
            c["healthy"] = healthy
        return {name: _for_block(value, block) for name, value in c.items()}

    def _count(self, blocks: list[Block], sampled: bool, steps: int) -> None:
        self._progress["steps_taken"] += steps
        for block in blocks:
            for state in block.states:
                state["step"] += steps
                state["samples"] += steps * sampled

    def _arrange(self, active: list[list[Tensor]]) -> list[Kinship]:
        """Return, by kinship, the blocks of the parameters that have gradients. Allocates state."""
        kinds = [self._state_kinds(group) for group in self.param_groups]
        layout = [list(map(id, params)) for params in active], kinds
        if layout != self._layout or not all(b.is_current(self.state) for b in self._blocks):
            earlier = {block.key: block for block in self._blocks}
            self._blocks, self._kinships = [], []
            for index, params in enumerate(active):
                for param in params:
                    self.state[param].setdefault("step", 0)
                    self.state[param].setdefault("samples", 0)
                self._blocks += make_blocks(index, params, self.state, kinds[index], earlier)
            self._kinships = by_kinship(self._blocks)
            self._weights = sum(block.size for block in self._blocks)
            self._release_idle_state(active)
            self._layout = layout
        return self._kinships

    def _release_idle_state(self, active: list[list[Tensor]]) -> None:
        """Copy out the state of parameters without a gradient, which would pin its old pack."""
        before = {key for keys in self._layout[0] for key in keys} if self._layout else set()
        idle = before - {id(param) for params in active for param in params}
        for param, state in self.state.items():
            if id(param) in idle:
                state.update({k: v.clone() for k, v in state.items() if torch.is_tensor(v)})

    def _state_kinds(self, group: Group) -> list[str]:
        kept = {
            "mean": self._mean_weights(group, 1),
            "scale": self._form.average,
            "displacement": self._momentum(group),
        }
        return [kind for kind, setting in kept.items() if setting is not None]


def newest_weight(beta: float, count: int) -> float:
    """Return the weight of the newest of `count` values in a bias-corrected moving average."""
    return (1 - beta) / (1 - beta**count)


def _for_block(value: Scalar, block: Block) -> Scalar:
    return as_tensor(value, block.dtype, block.device) if isinstance(value, Tensor) else value
