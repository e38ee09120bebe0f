"""Replaying a training step's CUDA kernels as one graph, which removes their launch overhead."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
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


class _FusedRecording:
    """Does for a fused optimizer of torch's what `Recording` does for a composed one."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._groups, self._known = optimizer.param_groups, list[float]()
        self._state = [tensor for own in optimizer.state.values() for tensor in own.values()]
        self._rates = torch.zeros(len(self._groups), dtype=torch.float32, device=device)

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        return all(own.get("fused") and "capturable" in own for own in optimizer.param_groups)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Whatever runs inside has the rate 0, and leaves the state as it was."""
        before, state = [dict(group) for group in self._groups], [t.clone() for t in self._state]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, own in zip(self._groups, before, strict=True):
                group.update(own)
        for tensor, kept in zip(self._state, state, strict=True):
            tensor.copy_(kept)

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        if (rates := [group["lr"] for group in self._groups]) != self._known:
            for fixed, rate in zip(self._rates, rates, strict=True):
                fixed.fill_(rate)
            self._known = rates
        return contextlib.nullcontext()


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    loss: Tensor
    gradients: Tensors
    recording: Recording | _FusedRecording | None


class GraphedSteps:
    """Captures each kind of step once, after it has run a few times as usual.

    `differentiate` takes tensors on the device, sets the gradients and returns the loss, without
    waiting for the device. The update of a composed optimizer or of torch's fused Adam is part of
    the graph. Any other follows it.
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
        owner = self._optimizer.state if composed is None else state_owner(composed)
        if owner is not self._owner:
            self._owner, self._captured, self._seen = owner, {}, Counter()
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
        recording: Recording | _FusedRecording | None = None
        if self._composed:
            recording = Recording(self._composed, self._device)
        elif _FusedRecording.suits(self._optimizer):
            recording = _FusedRecording(self._optimizer, self._device)
        self._optimizer.zero_grad()
        with (
            recording.capturing() if recording else contextlib.nullcontext(),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            loss = self._differentiate(inputs)
            if recording:
                take_step(self._optimizer, loss)
        return _Captured(graph, inputs, loss, [param.grad for param in self._params], recording)
