"""Replaying a function's CUDA kernels as one graph, which removes their launch overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]


class Graphed:
    """Captures a function of tensors once for each set of shapes.

    The function must not wait for the device or change anything. Its results are overwritten by the
    next call.
    """

    def __init__(self, function: Callable[[Tensors], Sequence[Tensor]]) -> None:
        self._function = function
        self._captured: dict[tuple, tuple[torch.cuda.CUDAGraph, Tensors, Sequence[Tensor]]] = {}

    def __call__(self, arguments: Tensors) -> Sequence[Tensor]:
        shapes = tuple(None if tensor is None else tensor.shape for tensor in arguments)
        if shapes not in self._captured:
            self._captured[shapes] = self._capture(arguments)
        graph, inputs, outputs = self._captured[shapes]
        for fixed, given in zip(inputs, arguments, strict=True):
            if fixed is not None and given is not None:
                fixed.copy_(given)
        graph.replay()
        return outputs

    def _capture(
        self, arguments: Tensors
    ) -> tuple[torch.cuda.CUDAGraph, Tensors, Sequence[Tensor]]:
        inputs = [None if tensor is None else tensor.clone() for tensor in arguments]
        # Libraries allocate their workspaces in the first calls, which a capture must not hold.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self._function(inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = self._function(inputs)
        return graph, inputs, outputs
