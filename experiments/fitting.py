"""Trains one network on a task, on one process or several, and can resume."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import update_bn

from dinokit.data import InputError
from dinokit.data.support.settings import Settings
from dinokit.experiments.contenders import build_contender
from dinokit.experiments.study import Count
from dinokit.experiments.sweep import Trial
from dinokit.operators.training.checkpoints import Checkpoint
from dinokit.operators.training.processes import Processes
from dinokit.optim import LossOptimizer
from dinokit.optim.seeding import generator_at

Batch = tuple[Tensor, Tensor]
Part = Literal["validation", "test"]

_RECORDS = 60
_CHECKPOINT_SECONDS = 120.0
_BATCHES_FOR_STATISTICS = 20
_WARMUP, _LAST_SHARE = 0.1, 0.01


class FitSettings(Settings):
    """What every optimizer gets alike."""

    batch_size: Count = 128
    micro_batches: Count = 1
    """Each process accumulates its share of a batch in so many parts."""
    schedule: Literal["constant", "cosine"] = "constant"
    weight_decay: float = Field(default=0.0, ge=0)
    beta2: float = Field(default=0.999, ge=0, lt=1)
    clip: float = Field(default=0.0, ge=0)
    """The largest norm of a gradient. 0 is no limit."""
    hessian_every: Count = 1
    safeguard: bool = False
    """Whether the Newton family guards against missing curvature, or runs as published."""
    precision: Literal["float32", "bfloat16"] = "float32"


class Task:
    """Examples and their network. Unless `judge` is replaced, the network is a classifier."""

    examples: int
    checksum: str

    def network(self) -> nn.Module:
        raise NotImplementedError

    def training(self, batches: Iterator[tuple[Tensor, int]]) -> Iterator[Batch]:
        """Return the examples of each list of indices, changed at random by the seed beside it."""
        raise NotImplementedError

    def held_out(self, part: Part, size: int, share: slice) -> Iterator[Batch]:
        """Return a share of the batches of examples that training never sees."""
        raise NotImplementedError

    def judge(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return a batch's mean loss and, without gradients, each answer's error."""
        scores, labels = model(inputs).flatten(0, -2).float(), labels.flatten()
        loss = cross_entropy(scores, labels)
        return loss, loss if torch.is_grad_enabled() else scores.argmax(dim=1) != labels


def fit(
    task: Task,
    steps: int,
    settings: FitSettings,
    processes: Processes,
    trial: Trial,
    checkpoint: Path,
) -> dict[str, Any]:
    """Train with the trial's `optimizer`, `lr` and `seed`. A run that diverges has no last metrics.

    The metrics are the mean `loss` and the share of wrong answers, `error`, on validation samples.
    """
    parts = processes.size * settings.micro_batches
    if settings.batch_size % parts or settings.batch_size > task.examples:
        raise InputError(
            f"batch_size = {settings.batch_size} must be at most the {task.examples} training "
            f"examples, and a multiple of processes times micro_batches, which is {parts}."
        )
    run = _Run(task, steps, settings, processes, trial)
    saving = Checkpoint(checkpoint, processes, _CHECKPOINT_SECONDS, run.state)
    if saved := saving.load():
        run.restore(saved)
    else:
        run.first = run.metrics("validation")
    last: dict[str, float | None] = dict.fromkeys(["loss", "error", "test_loss", "test_error"])
    devices = [processes.device] * (processes.device.type == "cuda")
    with contextlib.suppress(FloatingPointError), torch.random.fork_rng(devices):
        run.train(saving)
        last |= run.metrics("validation") | {f"test_{k}": v for k, v in run.metrics("test").items()}
    result: dict[str, Any] = last | {f"first_{name}": value for name, value in run.first.items()}
    for name in ("iteration_ms", "update_ms"):
        times = [record.pop(name) for record in run.records]
        result[name] = statistics.median(times[len(times) // 2 :]) if times else None
    weights = sum(param.numel() for param in run.params)
    return result | {"training_ms": 1e3 * run.seconds, "weights": weights, "records": run.records}


def rate_share(schedule: str, step: int, steps: int) -> float:
    """Return 1, or for "cosine" a linear rise over a tenth of the run and a fall to a hundredth."""
    rise = math.ceil(_WARMUP * steps)
    if schedule == "constant" or step < rise:
        return 1.0 if schedule == "constant" else (step + 1) / rise
    wave = (1 + math.cos(math.pi * (step + 1 - rise) / (steps - rise))) / 2
    return _LAST_SHARE + (1 - _LAST_SHARE) * wave


class _Run:
    def __init__(
        self, task: Task, steps: int, s: FitSettings, processes: Processes, trial: Trial
    ) -> None:
        self._task, self._steps, self._s, self._processes, self._trial = (
            task,
            steps,
            s,
            processes,
            trial,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(trial["seed"])
            # Convolutions are quicker so, by a third on a CPU.
            network = task.network().to(processes.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network = self._model = network
        if processes.size > 1:
            self._model = nn.parallel.DistributedDataParallel(self._network)
        self.params = list(self._network.parameters())
        offered = s.model_dump(include={"weight_decay", "beta2", "hessian_every", "safeguard"})
        offered |= {"total_steps": steps, "products": getattr(torch, s.precision)}
        self._optimizer = build_contender(trial["optimizer"], self.params, trial["lr"], **offered)
        is_scheduled = not getattr(self._optimizer, "schedules_itself", False)
        self._schedule = s.schedule if is_scheduled else "constant"
        self._rate, self._step = self._optimizer.param_groups[0]["lr"], 0
        self.first: dict[str, float] = {}
        self.records: list[dict[str, float]] = []
        self.seconds = 0.0
        """The time of the steps alone."""

    def restore(self, saved: dict[str, Any]) -> None:
        self._network.load_state_dict(saved["weights"])
        self._optimizer.load_state_dict(saved["optimizer"])
        self._step, self.first, self.records, self.seconds = saved["progress"]

    def train(self, checkpoint: Checkpoint) -> None:
        self._network.train()
        optimizer: Any = self._optimizer
        # Such an optimizer trains one set of weights, and is judged by their average.
        if averages := hasattr(optimizer, "eval"):
            optimizer.train()
        every, start = math.ceil(self._steps / _RECORDS), self._clock()
        for batch in self._task.training(self._indices(self._step)):
            if self._step % every:
                self._gradients(batch)
                optimizer.step()
            else:
                self.seconds += self._clock() - start
                self.records.append(self._recorded_step(batch))
                self.seconds, start = (
                    self.seconds + self.records[-1]["iteration_ms"] / 1e3,
                    self._clock(),
                )
            self._step += 1
            if self._step % math.gcd(every, 10) == 0 and checkpoint.is_due():
                checkpoint.save()
        self.seconds += self._clock() - start
        if isinstance(optimizer, LossOptimizer):
            optimizer.synchronize()
        if averages:
            optimizer.eval()
            batches = itertools.islice(self._indices(0), _BATCHES_FOR_STATISTICS)
            update_bn(self._task.training(batches), self._network, self._processes.device)

    @torch.no_grad()
    def metrics(self, part: Part) -> dict[str, float]:
        self._network.eval()
        processes = self._processes
        sums = torch.zeros(3, dtype=torch.float64, device=processes.device)
        size = self._s.batch_size // (processes.size * self._s.micro_batches)
        share = slice(processes.rank, None, processes.size)
        for batch in self._task.held_out(part, size, share):
            loss, errors = self._judged(self._network, *batch)
            sums[0] += loss * len(errors)
            sums[1] += errors.sum()
            sums[2] += len(errors)
        processes.average([sums])
        mean_loss, error = (sums[:2] / sums[2]).tolist()
        if not math.isfinite(mean_loss):
            raise FloatingPointError
        return {"loss": mean_loss, "error": error}

    def _indices(self, first: int) -> Iterator[tuple[Tensor, int]]:
        """Go through the examples in a new order for each epoch, less a last short batch."""
        size, seed, processes = self._s.batch_size, self._trial["seed"], self._processes
        per_epoch = self._task.examples // size
        for epoch, steps in itertools.groupby(range(first, self._steps), lambda k: k // per_epoch):
            generator = generator_at(seed, "epoch", epoch)
            order = torch.randperm(self._task.examples, generator=generator)
            for step in steps:
                start = step % per_epoch * size
                own = order[start + processes.rank : start + size : processes.size]
                yield own, seed * self._steps + step

    def _judged(self, model: nn.Module, *batch: Tensor) -> tuple[Tensor, Tensor]:
        device = self._processes.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self._s.precision == "bfloat16"):
            return self._task.judge(model, *(part.to(device, non_blocking=True) for part in batch))

    def _gradients(self, batch: Batch) -> Tensor:
        """Set this step's rate and gradients, and return its loss."""
        s, optimizer, device = self._s, self._optimizer, self._processes.device
        share = rate_share(self._schedule, self._step, self._steps)
        # For dropout, which then repeats in a resumed run.
        seed = generator_at(self._trial["seed"], self._step, self._processes.rank).initial_seed()
        (torch.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        optimizer.param_groups[0]["lr"] = self._rate * share
        optimizer.zero_grad()
        pieces = zip(*(tensor.chunk(s.micro_batches) for tensor in batch), strict=True)
        total = torch.zeros((), device=device)
        for number, piece in enumerate(pieces, 1):
            with contextlib.ExitStack() as stack:
                if number < s.micro_batches and self._model is not self._network:
                    stack.enter_context(self._model.no_sync())
                if isinstance(optimizer, LossOptimizer):
                    stack.enter_context(optimizer.forward_context())
                loss = self._judged(self._model, *piece)[0] / s.micro_batches
                getattr(optimizer, "backward", Tensor.backward)(loss)
            total += loss.detach()
        if s.clip:
            nn.utils.clip_grad_norm_(self.params, s.clip)
        return total

    def _recorded_step(self, batch: Batch) -> dict[str, float]:
        before = [param.detach().clone() for param in self.params]
        start = self._clock()
        loss = self._gradients(batch)
        middle = self._clock()
        self._optimizer.step()
        end = self._clock()
        self._processes.average([loss])
        moves = [old.sub_(new.detach()) for old, new in zip(before, self.params, strict=True)]
        update = float(nn.utils.get_total_norm(moves))
        if not math.isfinite(float(loss) + update):
            raise FloatingPointError
        scheduled = self._trial["lr"] * rate_share(self._schedule, self._step, self._steps)
        return {
            "step": self._step,
            "loss": float(loss),
            "step_size": getattr(self._optimizer, "step_size", scheduled),
            "update_norm": update,
            "iteration_ms": 1e3 * (end - start),
            "update_ms": 1e3 * (end - middle),
        }

    def _clock(self) -> float:
        """Return the time that has passed, or on one thread the time that it has run."""
        if self._processes.device.type == "cuda":
            torch.cuda.synchronize(self._processes.device)
        elif torch.get_num_threads() == self._processes.size == 1:
            return time.process_time()
        return time.perf_counter()

    def state(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"optimizer": self._optimizer.state_dict()}
        saved["weights"] = dict(self._network.state_dict())
        return saved | {"progress": (self._step, self.first, self.records, self.seconds)}
