"""The step of every optimizer that is made of a direction, a step size, momentum and decay."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .arguments import Group, require
from .curvature.graph import GradientGraph
from .curvature.hutchinson import DiagonalEstimate, random_bytes
from .curvature.probing import Probing
from .engine import scalars
from .engine.bundles import Bundle, Layout
from .engine.compilation import worth_compiling
from .engine.guard import check_step
from .engine.kernel import Coefficients
from .engine.passes import Update
from .engine.scalars import Scalar, as_tensor, positive_part, ratio
from .parts.decays import Decay, GroupSums, Move
from .parts.directions import Curvature, Direction, Plain
from .parts.momenta import Momentum
from .parts.step_sizes import Fixed, Step, StepSize
from .ranks import Distributed

_PLAIN, _FIXED, _NO_MOMENTUM, _NO_DECAY = Plain(), Fixed(), Momentum(), Decay()


class Composed(Probing):
    """An optimizer made of four parts from `dinokit.optim.parts`.

    `direction` turns the gradient into a direction, and `step_size` is the rule that says how much
    of `lr` to take along it. `momentum` averages the gradients or the steps, and `decay` shrinks
    the weights. `compile` forces or forbids compiling the update, which by default starts once the
    job is large enough to repay it. For `distributed`, see `LossOptimizer`.

    Muon's direction with Polyak's step size:

    >>> from dinokit.optim import parts
    >>> x = torch.eye(3, requires_grad=True)
    >>> optimizer = Composed(
    ...     [x], lr=1.0, direction=parts.Orthogonal(), step_size=parts.Polyak(),
    ...     momentum=parts.HeavyBall(0.5), decay=parts.Decay(0.01),
    ... )
    >>> for _ in range(20):
    ...     optimizer.zero_grad()
    ...     loss = optimizer.backward(x.square().sum())
    ...     _ = optimizer.step()
    >>> bool(loss < 1e-3)
    True
    """

    _settings: tuple[str, ...] = (
        *Probing._settings,
        *("_direction", "_size_rule", "_momentum", "_decay", "_options", "_compile"),
        *("needs_loss", "takes_curvature", "schedules_itself"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        direction: Direction = _PLAIN,
        step_size: StepSize = _FIXED,
        momentum: Momentum = _NO_MOMENTUM,
        decay: Decay = _NO_DECAY,
        compile: bool | None = None,
        distributed: Distributed = True,
    ) -> None:
        for name, part, kind in (
            ("direction", direction, Direction),
            ("step_size", step_size, StepSize),
            ("momentum", momentum, Momentum),
            ("decay", decay, Decay),
        ):
            require(name, part, isinstance(part, kind), f"a {kind.__name__} from `optim.parts`")
        step_size.check(momentum, decay)
        self._direction, self._size_rule = direction, step_size
        self._momentum, self._decay, self._compile = momentum, decay, compile
        allows_for_decay = decay.proximal and step_size.kind == "global"
        self._options = direction.options()._replace(
            step_size=step_size.kind,
            inner="weights" if allows_for_decay else step_size.inner,
            batch_slope=step_size.batch_slope,
        )
        self.takes_curvature, self._every = direction.takes_curvature, 1
        self.needs_loss = self.takes_curvature or step_size.kind != "constant"
        self.schedules_itself = step_size.schedules_itself
        defaults = {"lr": lr} | momentum.defaults() | direction.defaults()
        if {"momentum", "beta2"} <= defaults.keys():
            defaults["betas"] = defaults.pop("momentum"), defaults.pop("beta2")
        defaults["weight_decay"] = decay.weight_decay
        super().__init__(params, defaults, distributed=distributed)
        self._progress.update(dict.fromkeys(self._remembered, 0.0))
        if isinstance(direction, Curvature):
            self._start_probing(direction.hessian_every)
            self._progress["seed"] = int(direction.seed)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._direction.check(self.param_groups[-1]["params"])

    @property
    def _remembered(self) -> tuple[str, ...]:
        return self._direction.memory + self._size_rule.memory

    def _rule(self) -> str:
        name, average = super()._rule(), self._options.average
        if name == Composed.__name__:
            parts = self._direction, self._size_rule, self._momentum
            name += f" of {', '.join(type(part).__name__ for part in parts)}"
        return name + (f" ({average} average)" if average else "")

    def _reset_transients(self) -> None:
        super()._reset_transients()
        self._layout = Layout()
        self._recording: Any = None
        """The `Recording` that is being made, if any."""

    def _plan(self) -> Hashable:
        """Return what decides which operations the coming step runs."""
        steps = [(each[0].group, each[0].states[0]["step"] + 1) for each in self._layout.alike]
        plans = [self._direction.plan(self.param_groups[index], step) for index, step in steps]
        return self.probe_due, self._compiles(self._layout.bundles[0].device), *plans

    # Curvature

    def _new_estimate(self) -> DiagonalEstimate:
        return DiagonalEstimate()

    def _draws(self) -> list[Tensor]:
        """Return the random bytes of each of this step's probes."""
        if not (isinstance(self._direction, Curvature) and self.probe_due):
            return []
        params, position = self._trainable(), (self._progress["seed"], self.hessian_updates)
        return [random_bytes(params, *position, k) for k in range(self._direction.probes)]

    def _add_to(self, estimate: DiagonalEstimate, graph: GradientGraph) -> Tensor:
        draws = self._draws() if self._recording is None else self._recording.draws
        return estimate.add(graph, self._trainable(), draws)

    def _diagonals(self, active: list[list[Tensor]]) -> Mapping[Tensor, Tensor] | None:
        """Return this step's curvature samples, if any. May take parameters out of `active`."""
        params = [param for group in active for param in group]
        new = {param for param in params if not self.state.get(param, {}).get("samples")}
        if self.probe_due:
            diagonals = self._due_estimate().mean_over_ranks(params, self._ranks) if params else {}
            if new:
                self._progress["awaiting_probe"] = False
            return diagonals
        if new:
            # Without an estimate there is no divisor: hold still, and probe until there is one.
            active[:] = [[param for param in group if param not in new] for group in active]
            self._progress["awaiting_probe"] = True
        return None

    # The step

    def _update(self, loss: Tensor | None) -> None:
        active = [[p for p in g["params"] if p.grad is not None] for g in self.param_groups]
        if loss is None:
            self._arrange(active)
            return
        stateless = [p for params in active for p in params if p not in self.state]
        diagonals = self._diagonals(active) if self.takes_curvature else None
        try:
            if self._arrange(active):
                self._step(loss, diagonals)
        except FloatingPointError, ValueError:
            for param in stateless:
                self.state.pop(param, None)
            raise

    def _arrange(self, active: list[list[Tensor]]) -> list[Bundle]:
        kinds = [self._state_kinds(group) for group in self.param_groups]
        self._layout.arrange(self._direction, self.param_groups, active, kinds, self.state)
        return self._layout.bundles

    def _state_kinds(self, group: Group) -> list[str]:
        kept = {
            "mean": self._momentum.weights(group, 1),
            "scale": self._options.average,
            "displacement": self._momentum.carried(group),
            "origin": self._options.inner == "origin" or None,
        }
        return [kind for kind, setting in kept.items() if setting is not None]

    def _step(self, loss: Scalar, diagonals: Mapping[Tensor, Tensor] | None) -> None:
        alike, bound = self._layout.alike, self._size_rule.bound
        firsts = [bundles[0] for bundles in alike]
        device = next((b.device for b in firsts if not scalars.on_host(b.device)), None)
        home = device or firsts[0].device
        widest = torch.float64 if any(b.dtype == torch.float64 for b in firsts) else torch.float32

        def read(number: Scalar) -> Scalar:
            return float(number) if device is None else as_tensor(number, widest, device)

        (loss,) = self._ranks.average([read(loss)], home)
        excess = positive_part(loss - bound) if bound > -math.inf else loss
        sampled = diagonals is not None or not self.takes_curvature
        *rates, later, more = self._clock()
        number = self._progress["steps_taken"] + later + 1
        memory = {name: read(self._progress[name]) for name in self._remembered}
        updates = []
        for bundles in alike:
            first, counts = bundles[0], bundles[0].states[0]
            group = self.param_groups[first.group]
            samples = counts["samples"] + more + 1 if sampled else None
            c = self._direction.coefficients(group, samples, excess)
            if weights := self._momentum.weights(group, counts["step"] + later + 1):
                c["keep"], c["take"] = weights
            if self._options.step_size == "coordinate":
                c["lr"], c["loss"] = rates[first.group], excess
            c, compiled = _for_bundle(c, first), self._compiles(first.device)
            updates.append(
                self._direction.update(self._options, c, group, bundles, diagonals, compiled)
            )
        self._direction.adjust(updates, number, memory)
        sums = self._measure(updates, rates, read, home)
        total = sum(group.slope + group.inner for group in sums)
        flag, verdict = {}, None
        if device is None:
            check_step(loss, total, bound)
        parts = self._momentum, self._decay
        step = Step(number, excess, sums, self.param_groups, self._layout.weights, *parts, memory)
        factor = self._size_rule.factor(step)
        if device is not None:
            flag["healthy"], verdict = self._guard.judge(loss, total, bound)
        moves = [self._decay.move(factor, group) for group in sums]
        for update, first in zip(updates, firsts, strict=True):
            c = self._move_coefficients(self.param_groups[first.group], moves[first.group])
            update.coefficients |= _for_bundle(c | flag, first)
            update.move()
        for name, value in memory.items():
            self._remember(name, read(value), flag.get("healthy"))
        sizes = [move.size for move in moves]
        if self._options.step_size == "coordinate":
            sizes = [group.lr * ratio(group.inner, group.slope) for group in sums]
        conclude = partial(self._conclude, sampled, sizes, flag, verdict)
        if self._recording is None:
            conclude()
        else:
            self._recording.conclude = conclude

    def _clock(self) -> Sequence[Scalar]:
        """Return each group's rate, and how many steps and samples the counts lag behind."""
        if self._recording is not None:
            return self._recording.clock.unbind()
        return [*(float(group["lr"]) for group in self.param_groups), 0, 0]

    def _compiles(self, device: torch.device) -> bool:
        if self._compile is not None:
            return self._compile
        return worth_compiling(device, self._layout.weights, self._progress["steps_taken"])

    def _measure(
        self,
        updates: Sequence[Update],
        rates: Sequence[Scalar],
        read: Callable[[Scalar], Scalar],
        home: torch.device,
    ) -> list[GroupSums]:
        sums: list[Scalar] = [0.0] * (2 * len(self.param_groups))
        for update, (first, *_) in zip(updates, self._layout.alike, strict=True):
            for part in update.measure():
                for index, value in enumerate(part, 2 * first.group):
                    # The mean over the ranks counts every shard 1 / shards times.
                    number = read(value) if first.shards == 1 else read(value) * first.shards
                    sums[index] = sums[index] + number
        totals = self._ranks.average(sums, home)
        return [
            GroupSums(rates[k], group["weight_decay"], *totals[2 * k : 2 * k + 2])
            for k, group in enumerate(self.param_groups)
        ]

    def _move_coefficients(self, group: Group, move: Move) -> Coefficients:
        momentum = self._momentum.carried(group) or 0.0
        c = {"momentum": momentum, "size": (momentum - 1) * move.size}
        if group["weight_decay"]:
            c["decay"] = -self._decay.share(momentum) * move.decay
        return c

    def _remember(self, name: str, value: Scalar, healthy: Tensor | None) -> None:
        if healthy is None:
            self._progress[name] = value
            return
        kept = self._progress[name]
        if not (isinstance(kept, Tensor) and kept.device == value.device):
            kept = self._progress[name] = as_tensor(kept, value.dtype, value.device)
        kept.copy_(torch.where(healthy, value, kept))  # In place, for a CUDA graph.

    def _conclude(
        self, sampled: bool, sizes: list[Scalar], flag: Coefficients, verdict: Tensor | None
    ) -> None:
        """Do the host's part of a step, which the replay of a CUDA graph leaves out."""
        count = partial(self._count, self._layout.bundles, sampled)
        if verdict is not None:
            self._guard.expect(verdict, self._size_rule.bound, partial(count, -1))
        count(1)
        self._step_sizes = sizes
        for bundles in self._layout.alike:
            c = {name: value.to(bundles[0].device) for name, value in flag.items()}
            self._direction.upkeep(self.param_groups[bundles[0].group], bundles, c)

    def _count(self, bundles: list[Bundle], sampled: bool, steps: int) -> None:
        self._progress["steps_taken"] += steps
        if self.takes_curvature:
            self._progress["hessian_updates"] += steps * sampled
        for bundle in bundles:
            for state in bundle.states:
                state["step"] += steps
                state["samples"] += steps * sampled


def _for_bundle(c: Coefficients, bundle: Bundle) -> Coefficients:
    return {
        name: as_tensor(value, bundle.dtype, bundle.device) if isinstance(value, Tensor) else value
        for name, value in c.items()
    }
