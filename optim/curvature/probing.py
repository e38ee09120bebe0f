"""When a diagonal optimizer takes its curvature probes, and from which loss."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..base import RIGHT_CALL, Loss, check_count
from ..blocks import Block
from ..diagonal import DiagonalOptimizer
from ..kernel import Form
from ..ranks import Distributed, refuse_sharded
from .graph import GradientGraph, buffers_restored, twice_differentiable
from .hutchinson import DiagonalEstimate


class ProbingOptimizer(DiagonalOptimizer):
    """A diagonal optimizer whose preconditioner averages estimates of the Hessian's diagonal.

    Every `hessian_every` steps it takes the mean of `probes` probes, with fresh signs that `seed`
    determines. All ranks must use the same seed.
    """

    _settings: tuple[str, ...] = (*DiagonalOptimizer._settings, "_every", "_probes")

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        form: Form,
        probing: tuple[int, int, int],
        lower_bound: float,
        compile: bool | None,
        distributed: Distributed,
    ) -> None:
        self._every, self._probes, seed = probing
        check_count("hessian_every", self._every)
        check_count("probes", self._probes)
        super().__init__(params, defaults, form, lower_bound, compile, distributed)
        self._progress.update(seed=seed, hessian_updates=0, awaiting_probe=False)

    @property
    def hessian_updates(self) -> int:
        """How many curvature estimates have entered the average."""
        return self._progress["hessian_updates"]

    @property
    def probe_due(self) -> bool:
        """Whether the coming step takes a curvature estimate."""
        return self._progress["steps_taken"] % self._every == 0 or self._progress["awaiting_probe"]

    def probe(self, loss: Loss) -> None:
        """Take this step's curvature from a separate batch, if a probe is due. Call it first.

        Gradients are left alone. Pass a function that returns the loss: it is called only when
        needed, and buffers such as BatchNorm's are put back afterwards. Several calls in one step
        are averaged. The loss is never scaled by a GradScaler.
        """
        if not self.probe_due:
            return
        with torch.enable_grad(), twice_differentiable(), buffers_restored():
            graph = GradientGraph(loss if isinstance(loss, Tensor) else loss())
            self._estimate(graph, self._separate)
        self._separate_batches += 1

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return twice_differentiable() if self._backward_probes else super().forward_context()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        refuse_sharded(self.param_groups[-1]["params"], type(self).__name__)

    @property
    def _backward_probes(self) -> bool:
        return self.probe_due and not self._separate_batches

    def _reset_transients(self) -> None:
        super()._reset_transients()
        self._separate, self._separate_batches = DiagonalEstimate(), 0

    def _end_step(self) -> None:
        super()._end_step()
        self._separate, self._separate_batches = DiagonalEstimate(), 0

    def _differentiate(self, loss: Tensor) -> None:
        if not self._backward_probes:
            super()._differentiate(loss)
            return
        graph = GradientGraph(loss)
        estimate = self._ledger.curvature or DiagonalEstimate()
        graph.accumulate(self._estimate(graph, estimate))
        self._ledger.curvature = estimate

    def _estimate(self, graph: GradientGraph, estimate: DiagonalEstimate) -> Tensor:
        params = [param for param in self._parameters() if param.requires_grad]
        refuse_sharded(params, type(self).__name__)
        if not params:
            raise RuntimeError(f"All of {type(self).__name__}'s parameters are frozen.")
        position = self._progress["seed"], self.hessian_updates
        return estimate.add(graph, params, self._probes, *position)

    def _diagonals(self, active: list[list[Tensor]]) -> Mapping[Tensor, Tensor] | None:
        params = [param for group in active for param in group]
        new = {p for p in params if p not in self.state or not self.state[p].get("samples")}
        if not self.probe_due:
            # Without an estimate there is no divisor: such a parameter waits for the next step.
            if new:
                active[:] = [[param for param in group if param not in new] for group in active]
                self._progress["awaiting_probe"] = True
            return None
        estimate = self._ledger.curvature
        if self._separate_batches:
            estimate = self._separate
            estimate.divide(self._separate_batches)
        if estimate is None:
            raise RuntimeError(
                f"{type(self).__name__} needs the loss's graph for its curvature probe, and "
                f"`loss.backward()` frees that. Write, in a closure too,\n{RIGHT_CALL}"
            )
        if new:
            self._progress["awaiting_probe"] = False
        return estimate.mean_over_ranks(params, self._ranks)

    def _count(self, blocks: list[Block], sampled: bool, steps: int) -> None:
        super()._count(blocks, sampled, steps)
        self._progress["hessian_updates"] += steps * sampled
