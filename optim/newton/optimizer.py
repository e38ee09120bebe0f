"""Hessian-averaged Newton as a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..curvature.dense import (
    DenseEstimate,
    flatten,
    real_size,
    refuse_oversized,
    unflatten,
    widest_dtype,
)
from ..curvature.graph import GradientGraph, buffers_restored
from ..curvature.probing import Probing
from ..engine.guard import check_step
from ..engine.torch_private import copy_each
from ..ranks import Distributed
from .averaging import Weighting, averaged, check_averaging, safeguarded_solve
from .line_search import Armijo, check_line_search

_ARMIJO = Armijo()


class _Evaluation(NamedTuple):
    x: Tensor
    value: float
    gradient: Tensor


class AveragedNewton(Probing):
    """x <- x - t lr M^-1 g for a small model, with M the average of the batches' dense Hessians.

    `weighting`, `power` and `min_eigenvalue` are as in `minimize`; `weighting="none"` is plain or
    subsampled Newton. `weight_decay` adds wd |x|^2 / 2 to the loss. Groups with different rates
    use S M^-1 S g for S = sqrt(lr), which stays a descent direction.

    t is 1, unless `step` gets a closure that evaluates the whole batch. The line search then calls
    it again, with the same random numbers and without changing buffers. Every step waits for the
    device.

    >>> x = torch.zeros(2, requires_grad=True)
    >>> optimizer = AveragedNewton([x])
    >>> _ = optimizer.step(lambda: optimizer.backward((x - 3).square().sum()))
    >>> x.detach().round()
    tensor([3., 3.])
    """

    _settings = (*Probing._settings, "_averaging", "_min_eigenvalue", "_line_search")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        weighting: Weighting = "weighted",
        power: float = 2.0,
        min_eigenvalue: float | None = None,
        line_search: Armijo | None = _ARMIJO,
        weight_decay: float = 0.0,
        hessian_every: int = 1,
        distributed: Distributed = True,
    ) -> None:
        check_averaging(weighting, power, min_eigenvalue)
        check_line_search(line_search)
        self._averaging, self._min_eigenvalue = (weighting, power), min_eigenvalue
        self._line_search = line_search
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, distributed=distributed)
        self._start_probing(hessian_every)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if params := [param for param in self._parameters() if param.requires_grad]:
            refuse_oversized(sum(map(real_size, params)), widest_dtype(params), params[0].device)

    @property
    def probe_due(self) -> bool:
        return not self._searching and (super().probe_due or self._average() is None)

    def _reset_transients(self) -> None:
        super()._reset_transients()
        self._searching = False
        self._replay: Callable[[], Any] | None = None

    def _end_step(self) -> None:
        super()._end_step()
        self._searching, self._replay = False, None

    def _new_estimate(self) -> DenseEstimate:
        return DenseEstimate()

    def _add_to(self, estimate: DenseEstimate, graph: GradientGraph) -> Tensor:
        return estimate.add(graph, self._trainable())

    def _call_closure(self, closure: Callable[[], Any], must_give_loss: bool) -> Any:
        if self._line_search is not None and self._ledger.loss is None:
            self._replay = _with_present_randomness(closure, self._trainable())
        return super()._call_closure(closure, must_give_loss)

    def _layout(self) -> list[int]:
        """Return how many rows of the Hessian each parameter has."""
        return [real_size(param) * param.requires_grad for param in self._parameters()]

    def _average(self) -> Tensor | None:
        """Return M, unless there is none yet for the parameters that are now trainable."""
        state = self.state.get(next(self._parameters()), {})
        return state["hessian"] if state.get("rows") == self._layout() else None

    def _update(self, loss: Tensor | None) -> None:
        if loss is None or all(param.grad is None for param in self._parameters()):
            return
        params = self._trainable()
        start, sampled = self._evaluation(params, loss), self.probe_due
        average, state = self._average(), self.state.get(next(self._parameters()), {})
        count = 0 if average is None else state["samples"]
        if average is not None:
            average = average.to(start.x)
        if sampled:
            hessian = self._ranks.average_(self._due_estimate().matrix)
            average = averaged(average, hessian, count, *self._averaging)
        assert average is not None
        check_step(start.value, float(start.gradient.sum() + average.sum()), -math.inf)
        length = self._advance(params, start, self._direction(params, average, start.gradient))
        self.state[next(self._parameters())].update(
            hessian=average, rows=self._layout(), samples=count + sampled
        )
        self._progress["steps_taken"] += 1
        self._progress["hessian_updates"] += sampled
        self._step_sizes = [length * group["lr"] for group in self.param_groups]

    def _per_entry(self, params: Sequence[Tensor], name: str) -> Tensor:
        """Return a hyperparameter for each real unknown, and 0 for those without a gradient."""
        values = {p: float(group[name]) for group in self.param_groups for p in group["params"]}
        dtype, device = widest_dtype(params), params[0].device
        each = torch.tensor([values[p] * (p.grad is not None) for p in params], dtype=dtype)
        return each.repeat_interleave(torch.tensor([real_size(p) for p in params])).to(device)

    def _evaluation(self, params: Sequence[Tensor], loss: Any) -> _Evaluation:
        dtype = widest_dtype(params)
        x, decay = flatten(params, dtype), self._per_entry(params, "weight_decay")
        gradient = flatten(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in params], dtype
        )
        (value,) = self._ranks.average_floats([float(loss)])
        return _Evaluation(x, value + float(decay @ x.square()) / 2, gradient + decay * x)

    def _direction(self, params: Sequence[Tensor], average: Tensor, gradient: Tensor) -> Tensor:
        root = self._per_entry(params, "lr").sqrt()
        moving = root.nonzero()[:, 0]
        direction = torch.zeros_like(gradient)
        if len(moving):
            matrix = average[moving[:, None], moving]
            matrix.diagonal().add_(self._per_entry(params, "weight_decay")[moving])
            direction[moving] = safeguarded_solve(
                matrix, (root * gradient)[moving], self._min_eigenvalue
            )
        return -root * direction

    def _advance(self, params: Sequence[Tensor], start: _Evaluation, direction: Tensor) -> float:
        """Move along the direction, and return how far."""

        def place(length: float) -> None:
            moved = unflatten(start.x + length * direction, params)
            copy_each(list(params), moved)

        replay, gradients = self._replay, [param.grad for param in params]
        if replay is None or self._line_search is None:
            place(1.0)
            return 1.0

        def trial(length: float) -> _Evaluation:
            place(length)
            self.zero_grad()
            with torch.enable_grad(), buffers_restored():
                returned = replay()
            return self._evaluation(params, self._loss_of_step(None, returned))

        self._searching, found = True, None
        precision = max(torch.finfo(param.dtype).eps for param in params)
        try:
            self.zero_grad()
            found = self._line_search.search(start, direction, trial, precision)
        finally:
            place(found[0] if found else 0.0)
            for param, gradient in zip(params, gradients, strict=True):
                param.grad = gradient
        return found[0] if found else 0.0


def _with_present_randomness(
    closure: Callable[[], Any], params: Sequence[Tensor]
) -> Callable[[], Any]:
    """Return a function that runs the closure on the random numbers that are next in line now."""
    devices = list({param.device for param in params if param.is_cuda})
    on_host, on_devices = torch.get_rng_state(), [torch.cuda.get_rng_state(d) for d in devices]

    def replay() -> Any:
        with torch.random.fork_rng(devices):
            torch.set_rng_state(on_host)
            for device, state in zip(devices, on_devices, strict=True):
                torch.cuda.set_rng_state(state, device)
            return closure()

    return replay
