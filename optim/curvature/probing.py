"""When an optimizer takes its curvature estimates, and from which loss."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..arguments import check_count
from ..base import IN_FRAMEWORKS, RIGHT_CALL, Loss, LossOptimizer
from ..ranks import refuse_sharded
from .graph import GradientGraph, buffers_restored, twice_differentiable


class Probing(LossOptimizer):
    """An optimizer that estimates curvature every `hessian_every` steps, inside `backward`."""

    _settings: tuple[str, ...] = ("_every",)
    takes_curvature = True

    @property
    def hessian_updates(self) -> int:
        """How many curvature estimates have entered the average."""
        return self._progress.get("hessian_updates", 0)

    @property
    def probe_due(self) -> bool:
        """Whether the coming step takes a curvature estimate."""
        progress = self._progress
        return self.takes_curvature and (
            progress["steps_taken"] % self._every == 0 or progress["awaiting_probe"]
        )

    def probe(self, loss: Loss) -> None:
        """Take this step's curvature from a separate batch, if it is due. Call before `backward`.

        Gradients are left alone. Pass a function that returns the loss: it is called only when
        needed, and buffers such as BatchNorm's are put back afterwards. Several calls in one step
        are averaged. Do not scale this loss with a GradScaler.
        """
        if not self.probe_due:
            return
        with torch.enable_grad(), twice_differentiable(), buffers_restored():
            value = loss if isinstance(loss, Tensor) else loss()
            self._add_to(self._separate, GradientGraph(value))
        self._separate.batches += 1

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return twice_differentiable() if self._backward_probes else super().forward_context()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.takes_curvature:
            refuse_sharded(self.param_groups[-1]["params"], type(self).__name__)

    def _new_estimate(self) -> Any:
        raise NotImplementedError

    def _add_to(self, estimate: Any, graph: GradientGraph) -> Tensor:
        """Add this loss's curvature, and return 0, or NaN if it is not finite."""
        raise NotImplementedError

    def _start_probing(self, hessian_every: int) -> None:
        check_count("hessian_every", hessian_every)
        self._every = hessian_every
        self._progress.update(hessian_updates=0, awaiting_probe=False)

    @property
    def _backward_probes(self) -> bool:
        return self.probe_due and not self._separate.batches

    def _trainable(self) -> list[Tensor]:
        params = [param for param in self._parameters() if param.requires_grad]
        if not params:
            raise RuntimeError(f"All of {type(self).__name__}'s parameters are frozen.")
        return params

    def _reset_transients(self) -> None:
        super()._reset_transients()
        self._separate = self._new_estimate()

    def _end_step(self) -> None:
        super()._end_step()
        self._separate = self._new_estimate()

    def _differentiate(self, loss: Tensor) -> None:
        if not self._backward_probes:
            super()._differentiate(loss)
            return
        graph = GradientGraph(loss)
        estimate = self._ledger.curvature or self._new_estimate()
        graph.accumulate(self._add_to(estimate, graph))
        self._ledger.curvature = estimate

    def _due_estimate(self) -> Any:
        """Return this step's curvature on this process. Call once."""
        if self._separate.batches:
            self._separate.divide(self._separate.batches)
            return self._separate
        if self._ledger.curvature is None:
            raise RuntimeError(
                f"{type(self).__name__} needs the loss's graph for its curvature, and "
                f"`loss.backward()` frees that. Write, in a closure too,\n{RIGHT_CALL}\n"
                + IN_FRAMEWORKS
            )
        return self._ledger.curvature
