"""Gradients that can be differentiated again, and the forward passes that allow it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.torch_private import may_have_hooks
from ..ranks import refuse_sharded

_AS_FUNCTION = (
    "Pass a function, as in `optimizer.backward(lambda: loss_of(model(x)))`, or run the forward "
    "pass inside `with optimizer.forward_context():`."
)
_OBSTACLES = {
    "ScaledDotProduct": f"fused attention, which has no second derivative. {_AS_FUNCTION}",
    "CompiledFunction": f"compiled code, which has no second derivative. {_AS_FUNCTION}",
    "CheckpointFunction": "reentrant checkpointing. Pass `use_reentrant=False` to `checkpoint`.",
    "CudnnRnn": "cuDNN's RNN, which has no second derivative. Run that layer inside "
    "`with torch.backends.cudnn.flags(enabled=False):`.",
    "torch::autograd::Error": "a function marked `once_differentiable`. Write it in torch "
    "operations, or use an optimizer that needs no curvature, such as NGNMD.",
}


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """Make torch pick kernels that have a second derivative."""
    with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def buffers_restored() -> Iterator[None]:
    """Undo what forward passes do to modules' buffers, such as BatchNorm's running statistics."""
    saved: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}

    def save(module: nn.Module, _: Any) -> None:
        if module.training:
            for name, buffer in module.named_buffers(recurse=False):
                if (module, name) not in saved:
                    saved[module, name] = buffer, buffer.detach().clone()

    try:
        with nn.modules.module.register_module_forward_pre_hook(save):
            yield
    finally:
        for (module, name), (buffer, value) in saved.items():
            # Through `.data`, so that a graph which holds the buffer stays valid.
            buffer.data.copy_(value)
            setattr(module, name, buffer)


class GradientGraph:
    """The gradient of a loss in every leaf tensor, with the graph that gives Hessian products."""

    def __init__(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise RuntimeError(
                "The loss has no graph. Compute it with gradients enabled, and do not detach it."
            )
        self._loss = loss = loss.view_as(loss) if loss.is_leaf else loss
        nodes = _checked_nodes([loss])
        self.leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        if not self.leaves:
            raise RuntimeError(
                f"The weights behind this loss cannot be found in torch {torch.__version__}. "
                "Upgrade dinokit, or install an earlier torch."
            )
        refuse_sharded(self.leaves, "An optimizer that takes curvature")
        found = torch.autograd.grad(loss, self.leaves, create_graph=True, allow_unused=True)
        self.gradients = {p: g for p, g in zip(self.leaves, found, strict=True) if g is not None}
        if any(gradient.layout is not torch.strided for gradient in self.gradients.values()):
            raise RuntimeError(
                "Curvature cannot be taken through sparse gradients. Build the embedding with "
                "`sparse=False`."
            )
        _checked_nodes(self.gradients.values(), skip=nodes)
        # A tensor hook would run once above and again if the gradients were handed over.
        self._hooked = any(map(may_have_hooks, self.leaves))

    def hessian_product(
        self,
        params: Sequence[Tensor],
        vectors: Sequence[Tensor],
        *,
        last: bool,
        batch: int | None = None,
    ) -> Sequence[Tensor | None]:
        """Return H v, with None for parameters that the loss does not use. `last` frees the graph.

        With `batch`, vectors and products have a first dimension of that length.
        The loss joins in with weight 0, so that the pass reaches, and frees, all of its graph.
        """
        shape = self._loss.shape if batch is None else (batch, *self._loss.shape)
        outputs, weights = [self._loss], [self._loss.new_zeros(shape)]
        for param, vector in zip(params, vectors, strict=True):
            gradient = self.gradients.get(param)
            if gradient is not None and gradient.requires_grad:
                outputs.append(gradient)
                weights.append(vector)
        keep = not last or self._hooked
        return torch.autograd.grad(
            outputs,
            params,
            weights,
            retain_graph=keep,
            allow_unused=True,
            is_grads_batched=batch is not None,
        )

    def accumulate(self, taint: Tensor) -> None:
        """Add the gradients to `.grad` as `loss.backward()` does, DDP's averaging included.

        `taint` is 0, or NaN to show a GradScaler, on all ranks, that the curvature overflowed.
        """
        if self._hooked:
            self._loss.backward((1 + taint).to(self._loss).expand_as(self._loss))
            return
        leaves = list(self.gradients)
        gradients = [gradient.detach() for gradient in self.gradients.values()]
        self.gradients = {}
        gradients = [g + taint.to(g) for g in gradients]
        torch.autograd.backward(leaves, gradients)


def _checked_nodes(roots: Iterable[Tensor], skip: Sequence[Any] = ()) -> list[Any]:
    """Return the autograd nodes behind `roots`, after refusing those with no second derivative."""
    seen = {None, *skip}
    nodes = []
    stack: list[Any] = [root.grad_fn for root in roots]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            nodes.append(node)
            stack.extend(child for child, _ in node.next_functions)
    for name in {node.name() for node in nodes}:
        for prefix, obstacle in _OBSTACLES.items():
            if name.startswith(prefix):
                raise RuntimeError(f"The curvature probe met {obstacle}")
    return nodes
