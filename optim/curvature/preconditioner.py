"""Feeds Hutchinson estimates into a diagonal optimizer's preconditioner."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..arguments import check_count
from ..blocks import Block
from ..diagonal import DiagonalOptimizer
from ..kernel import Form
from ..ranks import Distributed
from .graph import GradientGraph
from .hutchinson import DiagonalEstimate
from .probing import Probing


class HutchinsonOptimizer(Probing, DiagonalOptimizer):
    """A diagonal optimizer whose preconditioner averages estimates of the Hessian's diagonal.

    Every `hessian_every` steps it takes the mean of `probes` probes, with fresh signs that `seed`
    determines. All ranks must use the same seed.
    """

    _settings = (*Probing._settings, *DiagonalOptimizer._settings, "_probes")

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
        hessian_every, self._probes, seed = probing
        check_count("probes", self._probes)
        DiagonalOptimizer.__init__(self, params, defaults, form, lower_bound, compile, distributed)
        self._start_probing(hessian_every)
        self._progress["seed"] = int(seed)

    def _new_estimate(self) -> DiagonalEstimate:
        return DiagonalEstimate()

    def _add_to(self, estimate: DiagonalEstimate, graph: GradientGraph) -> Tensor:
        position = self._progress["seed"], self.hessian_updates
        return estimate.add(graph, self._trainable(), self._probes, *position)

    def _diagonals(self, active: list[list[Tensor]]) -> Mapping[Tensor, Tensor] | None:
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

    def _count(self, blocks: list[Block], sampled: bool, steps: int) -> None:
        super()._count(blocks, sampled, steps)
        self._progress["hessian_updates"] += steps * sampled
