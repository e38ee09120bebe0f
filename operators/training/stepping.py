"""One optimizer step on a batch, shared among the processes of a job."""

import contextlib

import torch
from torch import Tensor

from dinokit.operators.devices import has_bfloat16
from dinokit.operators.operator import Operator
from dinokit.operators.training.graphs import Graphed, Tensors
from dinokit.operators.training.losses import Samples, derivative_informed_loss, random_directions
from dinokit.operators.training.optimizers import build_optimizer
from dinokit.operators.training.processes import Processes
from dinokit.operators.training.settings import TrainingSettings
from dinokit.operators.training.soap import SOAP
from dinokit.optim import GradientNoise, LossOptimizer, NoiseEstimate
from dinokit.optim.seeding import generator_at

_SHARE_OF_GPU_MEMORY = 0.6
_PARTS_FOR_NOISE = 2


class Stepper:
    """Holds the samples and the optimizer. Its randomness depends on the seed and the step alone,
    so any number of processes, and a resumed run, take the same steps."""

    def __init__(
        self, operator: Operator, samples: Samples, settings: TrainingSettings, processes: Processes
    ) -> None:
        self._model, self._settings, self._processes = operator.reduced, settings, processes
        self._params: list[Tensor] = [p for p in self._model.parameters() if p.requires_grad]
        device, built_in = processes.device, operator.architecture
        is_dense = built_in is not None and built_in.kind != "fno"
        automatic = settings.precision == "auto" and is_dense and has_bfloat16(device)
        low = automatic or settings.precision == "bfloat16"
        self.products = torch.bfloat16 if low else torch.float32
        self.optimizer = build_optimizer(self._params, settings, self.products)
        self._samples = samples.to(device) if _fits(samples, device) else samples
        self._is_users = built_in is None
        self._noise = None
        if settings.batch_growth == "norm-test":
            self._noise = GradientNoise(self._params, distributed=False)
        self._graph = None
        steady = settings.batch_growth == "fixed" and not hasattr(self.optimizer, "probe_due")
        if device.type == "cuda" and settings.cuda_graphs and is_dense and steady:
            self._graph = Graphed(self._loss_and_gradients)

    def __call__(self, rows: Tensor, step: int) -> tuple[Tensor, NoiseEstimate | None]:
        """Step on the samples `rows`. Return their loss, and their noise if that is measured."""
        optimizer, processes = self.optimizer, self._processes
        generator = generator_at(self._settings.seed, "step", step)
        if self._is_users:  # It may have dropout.
            torch.manual_seed(generator.initial_seed() + processes.rank)
        directions = self._directions(len(rows), generator)
        for param in self._params:
            param.grad = None
        losses = []
        for part in torch.arange(len(rows)).chunk(_PARTS_FOR_NOISE if self._noise else 1):
            own = part[processes.rank :: processes.size]
            share = torch.tensor(len(own) * processes.size / len(rows))
            own = own if len(own) else part[:1]  # It counts for nothing, and keeps all in step.
            batch = self._samples.take(self._send(rows[own], self._samples.inputs.device))
            arguments = [*batch, None if directions is None else directions[own], share]
            loss = self._backward([t if t is None else self._send(t) for t in arguments])
            processes.average([loss, *(p.grad for p in self._params if p.grad is not None)])
            losses.append(loss)
            if self._noise:
                self._noise.add(len(part))
        loss = torch.stack(losses).sum()
        noise = self._noise.estimate() if self._noise else None
        if isinstance(optimizer, LossOptimizer | SOAP):
            optimizer.step(loss=loss)
        else:
            optimizer.step()
        return loss, noise

    def _directions(self, samples: int, generator: torch.Generator) -> Tensor | None:
        known = (
            self._samples.outputs if self._samples.jacobians is None else self._samples.jacobians
        )
        count, outputs = self._settings.directions or 1, known.shape[1]
        if self._settings.jacobian_loss != "sketched" or count >= outputs:
            return None
        return random_directions(samples, count, outputs, generator=generator)

    def _send(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """Queue a copy to the device, so that the host prepares one batch while another runs."""
        device = device or self._processes.device
        if tensor.device == device:
            return tensor
        return tensor.pin_memory().to(device, non_blocking=True)

    def _backward(self, arguments: Tensors) -> Tensor:
        if self._graph is not None:
            loss, *gradients = self._graph(arguments)
            for param, gradient in zip(self._params, gradients, strict=True):
                param.grad = gradient
        elif isinstance(self.optimizer, LossOptimizer):
            loss = self.optimizer.backward(lambda: self._loss(arguments))
        else:
            (loss := self._loss(arguments)).backward()
        return loss.detach().clone()

    def _loss_and_gradients(self, arguments: Tensors) -> list[Tensor]:
        loss = self._loss(arguments)
        return [loss.detach(), *(g.contiguous() for g in torch.autograd.grad(loss, self._params))]

    def _loss(self, arguments: Tensors) -> Tensor:
        *batch, directions, share = arguments
        precision: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self.products != torch.float32:
            cache = self._graph is None
            precision = torch.autocast(
                self._processes.device.type, self.products, cache_enabled=cache
            )
        with precision:
            loss = derivative_informed_loss(self._model, Samples._make(batch), directions)
        return loss * share  # type: ignore[operator]


def _fits(samples: Samples, device: torch.device) -> bool:
    size = sum(tensor.nbytes for tensor in samples if tensor is not None)
    return device.type == "cpu" or size <= _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
