"""One optimizer step on a batch, shared among the processes of a job."""

import contextlib
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from dinokit.operators.devices import has_bfloat16
from dinokit.operators.operator import Operator
from dinokit.operators.training.graphs import GraphedSteps, Tensors, send, take_step
from dinokit.operators.training.losses import Samples, derivative_informed_loss, random_directions
from dinokit.operators.training.optimizers import build_optimizer
from dinokit.operators.training.processes import Processes
from dinokit.operators.training.settings import TrainingSettings
from dinokit.optim import GradientNoise, LossOptimizer, NoiseEstimate
from dinokit.optim.seeding import generator_at

logger = logging.getLogger(__name__)

_SHARE_OF_GPU_MEMORY = 0.6
_PARTS_FOR_NOISE = 2
_STEPS_THAT_REPAY_COMPILING = 100_000


class Stepper:
    """Holds the samples and the optimizer. Its randomness depends on the seed and the step alone,
    so any number of processes, and a resumed run, take the same steps."""

    def __init__(
        self, operator: Operator, samples: Samples, settings: TrainingSettings, processes: Processes
    ) -> None:
        self._model, self._settings, self._processes = operator.reduced, settings, processes
        self._params: list[Tensor] = [p for p in self._model.parameters() if p.requires_grad]
        device, built_in = processes.device, operator.architecture
        is_dense = built_in is not None and getattr(self._model.network, "is_real", False)
        automatic = settings.precision == "auto" and is_dense and has_bfloat16(device)
        low = automatic or settings.precision == "bfloat16"
        self.products = torch.bfloat16 if low else torch.float32
        batches = len(samples.inputs) / (settings.batch_size or 1)
        steps = (settings.epochs or 1) * math.ceil(batches)
        self.optimizer = build_optimizer(self._params, settings, self.products, steps=steps)
        self._samples = samples.to(device) if _fits(samples, device) else samples
        self._is_users = built_in is None
        self._noise = None
        if settings.batch_growth == "norm-test":
            self._noise = GradientNoise(self._params, distributed=False)
        self._graphs = None
        steady = is_dense and self._noise is None and GraphedSteps.suits(self.optimizer)
        if settings.cuda_graphs and steady and processes.can_capture:
            self._graphs = GraphedSteps(self._differentiate, self.optimizer, device)
        self._compiled = None
        if self._graphs is not None and not getattr(self.optimizer, "takes_curvature", False):
            is_small = not settings.network_kind.is_full_resolution  # The others take minutes.
            repays = is_small and steps >= _STEPS_THAT_REPAY_COMPILING
            if repays if settings.compile is None else settings.compile:
                self._compiled = torch.compile(self._loss, dynamic=False)

    def __call__(self, rows: Tensor, step: int) -> tuple[Tensor, NoiseEstimate | None]:
        """Step on the samples `rows`. Return their loss, and their noise if that is measured."""
        generator = generator_at(self._settings.seed, "step", step)
        if self._is_users:  # It may have dropout.
            torch.manual_seed(generator.initial_seed() + self._processes.rank)
        directions, whole = self._directions(len(rows), generator), torch.arange(len(rows))
        if self._graphs is not None:
            return self._graphs(self._arguments(rows, whole, directions), len(rows)), None
        self.optimizer.zero_grad()
        losses, device = [], self._processes.device
        for part in whole.chunk(_PARTS_FOR_NOISE if self._noise else 1):
            arguments = self._arguments(rows, part, directions)
            losses.append(
                self._differentiate([t if t is None else send(t, device) for t in arguments])
            )
            if self._noise:
                self._noise.add(len(part))
        loss = torch.stack(losses).sum()
        noise = self._noise.estimate() if self._noise else None
        take_step(self.optimizer, loss)
        return loss, noise

    def synchronize(self) -> None:
        """Raise if the device has skipped a step that was not finite. All processes must call."""
        if isinstance(self.optimizer, LossOptimizer):
            self.optimizer.synchronize()

    def _directions(self, samples: int, generator: torch.Generator) -> Tensor | None:
        known = (
            self._samples.outputs if self._samples.jacobians is None else self._samples.jacobians
        )
        count, outputs = self._settings.directions or 1, known.shape[1]
        if self._settings.jacobian_loss != "sketched" or count >= outputs:
            return None
        return random_directions(samples, count, outputs, generator=generator)

    def _arguments(self, rows: Tensor, part: Tensor, directions: Tensor | None) -> Tensors:
        """Return, on the host, what this process needs for its share of a part of the batch."""
        processes = self._processes
        own = part[processes.rank :: processes.size]
        share = torch.tensor(len(own) * processes.size / len(rows))
        own = own if len(own) else part[:1]  # It counts for nothing, and keeps all in step.
        is_resident = self._samples.inputs.device == processes.device
        batch = [rows[own]] if is_resident else self._samples.take(rows[own])
        return [None if directions is None else directions[own], share, *batch]

    def _differentiate(self, arguments: Tensors) -> Tensor:
        """Add to the gradients, and return the loss. Both are means over the processes."""
        try:
            loss = self._backward(self._compiled or self._loss, arguments)
        except Exception as error:  # The compiler's errors have no public base class.
            if self._compiled is None:
                raise
            logger.warning("Warning: The loss runs uncompiled, and slower: %s", error)
            self._compiled = None
            loss = self._backward(self._loss, arguments)
        loss = loss.detach().clone()
        self._processes.average([loss, *(p.grad for p in self._params if p.grad is not None)])
        return loss

    def _backward(self, loss_of: Callable[[Tensors], Tensor], arguments: Tensors) -> Tensor:
        if isinstance(self.optimizer, LossOptimizer):
            return self.optimizer.backward(lambda: loss_of(arguments))
        (loss := loss_of(arguments)).backward()
        return loss

    def _loss(self, arguments: Tensors) -> Tensor:
        directions, share, *batch = arguments
        if len(batch) == 1 and batch[0] is not None:
            batch = list(self._samples.take(batch[0]))
        precision: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self.products != torch.float32:
            cache = self._graphs is None
            precision = torch.autocast(
                self._processes.device.type, self.products, cache_enabled=cache
            )
        with precision:
            samples, root = Samples._make(batch), self._settings.takes_roots
            loss = derivative_informed_loss(self._model, samples, directions, root=root)
        return loss * share  # type: ignore[operator]


def _fits(samples: Samples, device: torch.device) -> bool:
    size = sum(tensor.nbytes for tensor in samples if tensor is not None)
    return device.type == "cpu" or size <= _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
