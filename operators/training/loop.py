"""The loop over epochs, and the state from which it resumes."""

import copy
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dinokit.data import DinokitError
from dinokit.data.support.errors import StoppedError
from dinokit.data.support.progress import Progress
from dinokit.data.support.signals import StopRequest
from dinokit.operators.operator import Operator, times
from dinokit.operators.training.checkpoints import Checkpoint
from dinokit.operators.training.losses import Samples
from dinokit.operators.training.optimizers import rate_factor
from dinokit.operators.training.processes import Processes
from dinokit.operators.training.settings import TrainingSettings
from dinokit.operators.training.stepping import Stepper
from dinokit.optim import GeometricGrowth, GrowingBatchSampler, NormTest

Row = dict[str, float | None]

logger = logging.getLogger(__name__)

_VALIDATIONS = 20
_STEPS_BETWEEN_CHECKS = {"cpu": 10, "cuda": 50}  # A check empties a GPU's queue.
_BLOW_UP = 100.0
_RESTARTS = 3
_LARGEST_GROWTH = 8


class DivergedError(DinokitError):
    """The loss has blown up.

    >>> from dinokit.operators import train
    >>> m = torch.linspace(-1, 1, 20)[:, None].numpy()
    >>> train({"parameters": m, "outputs": m**2}, optimizer="sgd", lr=1e9, epochs=9)
    Traceback (most recent call last):
    dinokit.operators.training.loop.DivergedError: Training diverged in epoch ...
    """


class Loop:
    """Trains an operator in place. A checkpoint's `state` puts it back at any step."""

    def __init__(
        self,
        operator: Operator,
        samples: Samples,
        validation: Samples | None,
        settings: TrainingSettings,
        processes: Processes,
    ) -> None:
        self._operator, self._settings, self._processes = operator, settings, processes
        self._validation = None if validation is None else validation.to(processes.device)
        self._count, self._epochs = len(samples.inputs), settings.epochs or 1
        self.stepper = Stepper(operator, samples, settings, processes)
        self._rates = [group["lr"] for group in self.stepper.optimizer.param_groups]
        self._sampler = GrowingBatchSampler(
            self._count, self._growth(), seed=settings.seed, distributed=False
        )
        self.history: list[Row] = []
        self._step = self._used = 0
        self._seconds = self._first_loss = 0.0
        self._loss_sum = torch.zeros((), device=processes.device)
        self._restarts, self._first_weights = 0, copy.deepcopy(dict(operator.reduced.state_dict()))
        self._start = copy.deepcopy(self._progress())

    def state(self) -> dict[str, Any]:
        """Return all that a resumed run needs beside the operator."""
        return self._progress() | {"restarts": (self._restarts, self._first_weights)}

    def restore(self, state: dict[str, Any]) -> None:
        """Undo `state`."""
        self._restarts, self._first_weights = state["restarts"]
        self._go_to(state)

    def _progress(self) -> dict[str, Any]:
        return {
            "optimizer": self.stepper.optimizer.state_dict(),
            "sampler": self._sampler.state_dict(),
            "history": self.history,
            "counts": (self._step, self._used, self._seconds, self._first_loss),
            "loss_sum": self._loss_sum,
        }

    def _go_to(self, state: dict[str, Any]) -> None:
        self.stepper.optimizer.load_state_dict(state["optimizer"])
        self._sampler.load_state_dict(state["sampler"])
        self.history, self._loss_sum = (
            state["history"],
            state["loss_sum"].to(self._processes.device),
        )
        self._step, self._used, self._seconds, self._first_loss = state["counts"]

    def run(
        self,
        *,
        checkpoint: Checkpoint | None = None,
        log: Callable[[Row], None],
        progress: Progress,
    ) -> None:
        """Train to the end. The checkpoint is saved now and then, while the run is healthy.

        A run that diverges at a rate which the user did not choose starts again at half of it.
        """
        s = self._settings
        checkpoint = checkpoint or Checkpoint(None, self._processes, s.checkpoint_seconds)
        is_usual = s.lr in (None, s.network_kind.soap.get("lr")) and "lr" not in s.optimizer_options
        is_chosen = not is_usual or s.recipe == "paper"
        while True:
            try:
                try:
                    return self._attempt(checkpoint, log, progress)
                except (FloatingPointError, torch.linalg.LinAlgError) as error:
                    raise self._diverged("the loss or its gradient is not finite") from error
            except DivergedError as error:
                if is_chosen or self._restarts == _RESTARTS:
                    rate = self._rates[0] / 2**self._restarts
                    raise DivergedError(f"{error} Use a lower --lr than {rate:g}.") from error
                if self._processes.rank == 0:
                    logger.warning("%s It starts again at half the rate.", error)
            self._restarts += 1
            self._operator.reduced.load_state_dict(self._first_weights)
            self._go_to(copy.deepcopy(self._start))

    def _attempt(
        self, checkpoint: Checkpoint, log: Callable[[Row], None], progress: Progress
    ) -> None:
        self._operator.train()
        total = self._count * self._epochs
        ticked_at, every = time.monotonic(), _STEPS_BETWEEN_CHECKS[self._processes.device.type]
        with StopRequest() as stop:
            while self._used < total:
                for batch in self._sampler:
                    self._take_step(torch.tensor(batch), total)
                    self._seconds += (now := time.monotonic()) - ticked_at
                    ticked_at, ends_epoch = now, self._used % self._count == 0
                    if not ends_epoch and self._step % every:
                        continue
                    loss = self._healthy_loss()
                    if ends_epoch:
                        self.history.append(self._end_epoch(loss))
                        log(self.history[-1])
                    progress("Training", self._used // self._count, self._epochs)
                    stopping = self._processes.anyone(stop.requested) and self._used < total
                    if checkpoint.is_due() or stopping:
                        self._require_finite_weights()
                        checkpoint.save()
                    if stopping:
                        raise StoppedError("Stopped by a signal.")
        self._require_finite_weights()
        if (last := self.history[-1]["loss"] or 0.0) > 10 * (self._first_loss or math.inf):
            raise self._diverged(f"the loss ended at {last:.3g}, far above its start")
        self._operator.eval()

    def _take_step(self, rows: Tensor, total: int) -> None:
        span = self._used / total, (self._used + len(rows)) / total
        is_scheduled = not getattr(self.stepper.optimizer, "schedules_itself", False)
        share = rate_factor(self._settings.schedule, *span) if is_scheduled else 1.0
        factor = share / 2**self._restarts
        for group, rate in zip(self.stepper.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        loss, noise = self.stepper(rows, self._step)
        loss = loss * loss if self._settings.takes_roots else loss  # The limits are on squares.
        self._sampler.step(noise)
        self._first_loss = self._first_loss or float(loss)
        self._loss_sum.add_(loss, alpha=len(rows))
        self._step, self._used = self._step + 1, self._used + len(rows)

    def _healthy_loss(self) -> float:
        """Return this epoch's mean loss so far, or raise if it has blown up."""
        self.stepper.synchronize()
        loss = float(self._loss_sum) / (self._used % self._count or self._count)
        if not loss <= _BLOW_UP * max(self._first_loss, 1.0):
            raise self._diverged(f"the loss went from {self._first_loss:.3g} to {loss:.3g}")
        return loss

    def _require_finite_weights(self) -> None:
        if not all(param.isfinite().all() for param in self._operator.parameters()):
            raise self._diverged("some weights are not finite")

    def _diverged(self, sign: str) -> DivergedError:
        epoch = min(len(self.history) + 1, self._epochs)
        return DivergedError(f"Training diverged in epoch {epoch}: {sign}.")

    def _end_epoch(self, loss: float) -> Row:
        epoch, optimizer = len(self.history) + 1, self.stepper.optimizer
        self._loss_sum.zero_()
        is_due = epoch == self._epochs or (epoch - 1) % math.ceil(self._epochs / _VALIDATIONS) == 0
        output_error, jacobian_error = self._validate() if is_due else (None, None)
        return {
            "epoch": epoch,
            "step": self._step,
            "seconds": round(self._seconds, 3),
            "batch_size": self._sampler.batch_size,
            "step_size": getattr(optimizer, "step_size", optimizer.param_groups[0]["lr"]),
            "loss": loss,
            "validation_output_error": output_error,
            "validation_jacobian_error": jacobian_error,
        }

    @torch.no_grad()
    def _validate(self) -> tuple[float | None, float | None]:
        """Return both relative errors within the bases."""
        if self._validation is None:
            return None, None
        (z, y, jacobians, *_, directions), operator = self._validation, self._operator.eval()
        origin = times(operator.output_mean, operator.output_encoder)
        output_error = _relative(operator.reduced(z) - y, y + origin)
        jacobian_error = None
        if jacobians is not None:
            if directions is None:
                directions = torch.eye(y.shape[1], device=y.device).expand(len(z), -1, -1)
            pieces = z.split(16), directions.split(16)
            rows = torch.cat([operator.reduced(*piece)[1] for piece in zip(*pieces, strict=True)])
            jacobian_error = _relative(rows - jacobians, jacobians)
        operator.train()
        return output_error, jacobian_error

    def _growth(self) -> GeometricGrowth | NormTest:
        size = min(self._settings.batch_size or 1, self._count)
        if self._settings.batch_growth == "norm-test":
            return NormTest(max(2, size), largest=_LARGEST_GROWTH * size)
        if self._settings.batch_growth == "fixed":
            return GeometricGrowth(size, 1.0)
        # Doubling at equal numbers of steps, the last of the four sizes ends with the run.
        every = math.ceil(self._count * self._epochs / (size * (2 * _LARGEST_GROWTH - 1)))
        return GeometricGrowth(size, 2.0, every=every, largest=_LARGEST_GROWTH * size)


def _relative(errors: Tensor, values: Tensor) -> float:
    error, size = (part.flatten(1).square().sum(dim=1) for part in (errors, values))
    return float((error / size.clamp(min=1e-30)).mean().sqrt())
