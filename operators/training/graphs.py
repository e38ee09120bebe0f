"""Replaying a training step's CUDA kernels as one graph, which removes their launch overhead."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dinokit.optim import Composed, LossOptimizer
from dinokit.optim.recording import Recording, state_owner, step_kind

Tensors = Sequence[Tensor | None]

# Libraries allocate their workspaces in the first calls, which a capture must not hold.
_STEPS_BEFORE_CAPTURE = 2


def take_step(optimizer: Optimizer, loss: Tensor) -> None:
    """Step on the gradients that belong to this loss."""
    if isinstance(optimizer, LossOptimizer):
        optimizer.step(loss=loss)
    else:
        optimizer.step()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device, so that the host prepares one batch while another runs."""
    if tensor.device == device:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    loss: Tensor
    gradients: Tensors
    recording: Recording | None


class GraphedSteps:
    """Captures each kind of step once, after it has run a few times as usual.

    `differentiate` takes tensors on the device, sets the gradients and returns the loss, without
    waiting for the device. A composed optimizer's update is part of the graph. One of torch's,
    which is a few fused kernels, follows it.
    """

    def __init__(
        self, differentiate: Callable[[Tensors], Tensor], optimizer: Optimizer, device: torch.device
    ) -> None:
        self._differentiate, self._optimizer, self._device = differentiate, optimizer, device
        self._composed = optimizer if isinstance(optimizer, Composed) else None
        self._params = [param for group in optimizer.param_groups for param in group["params"]]
        self._stream = torch.cuda.Stream()
        self._owner: object = None
        self._captured: dict[Hashable, _Captured] = {}
        self._seen: Counter[Hashable] = Counter()

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        """Return whether this optimizer's steps never wait for the device."""
        return isinstance(optimizer, Composed) or not isinstance(optimizer, LossOptimizer)

    def __call__(self, arguments: Tensors, size: int) -> Tensor:
        """Step on tensors from the host. `size` decides their shapes, in all processes alike."""
        composed = self._composed
        if composed is not None and state_owner(composed) is not self._owner:
            self._owner, self._captured, self._seen = state_owner(composed), {}, Counter()
        kind = size, composed and step_kind(composed)
        self._seen[kind] += 1
        if self._seen[kind] <= _STEPS_BEFORE_CAPTURE:
            return self._as_usual(arguments)
        if kind not in self._captured:
            self._captured[kind] = self._capture(arguments)
        graph, inputs, loss, gradients, recording = self._captured[kind]
        for fixed, given in zip(inputs, arguments, strict=True):
            if fixed is not None and given is not None:
                fixed.copy_(given.pin_memory(), non_blocking=True)
        with recording.replaying() if recording else contextlib.nullcontext():
            graph.replay()
        if recording is None:
            for param, gradient in zip(self._params, gradients, strict=True):
                param.grad = gradient
            self._optimizer.step()
        return loss.clone()

    def _sent(self, arguments: Tensors) -> Tensors:
        return [tensor if tensor is None else send(tensor, self._device) for tensor in arguments]

    def _as_usual(self, arguments: Tensors) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                self._optimizer.zero_grad()
                take_step(self._optimizer, loss := self._differentiate(self._sent(arguments)))
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture(self, arguments: Tensors) -> _Captured:
        inputs, graph = self._sent(arguments), torch.cuda.CUDAGraph()
        recording = Recording(self._composed, self._device) if self._composed else None
        self._optimizer.zero_grad()
        with (
            recording.capturing() if recording else contextlib.nullcontext(),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            loss = self._differentiate(inputs)
            if recording:
                take_step(self._optimizer, loss)
        return _Captured(graph, inputs, loss, [param.grad for param in self._params], recording)
