"""Keeps a bad loss or gradient away from the weights, without waiting for an accelerator."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .scalars import Scalar, as_tensor, is_finite

_STEPS_AHEAD = 2


def check_step(loss: float, total: float, lower_bound: float) -> None:
    """Raise unless the loss, and a sum over the gradient and curvature, allow a step."""
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss is {loss}, so the step was not taken. Check the batch for missing values, "
            "or lower `lr` if the loss had been growing."
        )
    if not math.isfinite(total):
        raise FloatingPointError(
            "The gradient or the curvature is not finite, so the step was not taken. Look for a "
            "root, norm or logarithm at zero; in float16, use a GradScaler."
        )
    if loss < _with_rounding(lower_bound):
        raise ValueError(
            f"The loss is {loss:.6g}, below its lower bound {lower_bound:g}, so the step was not "
            "taken. Give the optimizer `lower_bound=`, a number that no batch's loss falls below."
        )


def _with_rounding(lower_bound: float) -> float:
    return lower_bound - 1e-6 * abs(lower_bound)


class _Verdict(NamedTuple):
    arrived: Any
    numbers: Tensor
    lower_bound: float
    undo: Callable[[], None]


class DeviceGuard:
    """Judges steps on the device, and raises on the host once the verdict has arrived there.

    From a bad step until the error, the device skips every step. The error therefore finds weights
    and state as they were before the bad step.

    Several processes must all raise in the same step, or some would wait for the others for ever.
    They wait for each verdict a fixed number of steps later, and never look sooner.
    """

    def __init__(self) -> None:
        self._healthy: Tensor | None = None
        self._verdicts: deque[_Verdict] = deque()

    def judge(self, loss: Tensor, total: Scalar, lower_bound: float) -> tuple[Tensor, Tensor]:
        """Return whether to take this step, and the numbers for `expect`."""
        if self._healthy is None or self._healthy.device != loss.device:
            self._healthy = torch.ones((), dtype=torch.bool, device=loss.device)
        # In place, so that a CUDA graph carries the flag from one replay to the next.
        self._healthy &= loss.isfinite() & is_finite(total) & (loss >= _with_rounding(lower_bound))
        return self._healthy, torch.stack([loss, as_tensor(total, loss.dtype, loss.device)])

    @contextlib.contextmanager
    def holding_still(self) -> Iterator[None]:
        """Have the device skip every step, as after a bad one. A step must have been judged."""
        assert self._healthy is not None
        self._healthy.fill_(False)
        try:
            yield
        finally:
            self._healthy.fill_(True)

    def expect(self, numbers: Tensor, lower_bound: float, undo: Callable[[], None]) -> None:
        """Send for a step's verdict. `undo` takes back the host's count of that step."""
        arrived = None
        if (device := numbers.device).type != "cpu":
            numbers = numbers.to("cpu", non_blocking=True)
            arrived = torch.Event(device)
            arrived.record(torch.accelerator.current_stream(device))
        self._verdicts.append(_Verdict(arrived, numbers, lower_bound, undo))

    def raise_for_skipped_step(self, *, wait: bool = False, together: bool = False) -> None:
        """Raise for the verdicts that have arrived; with `wait`, for all."""
        while len(self._verdicts) > (_STEPS_AHEAD if together and not wait else 0):
            arrived, numbers, lower_bound, _ = self._verdicts[0]
            if arrived is not None:
                if wait or together:
                    arrived.synchronize()
                elif not arrived.query():
                    return
            loss, total = numbers.tolist()
            try:
                check_step(loss, total, lower_bound)
            except (FloatingPointError, ValueError) as error:
                error.add_note(f"The device has skipped the last {len(self._verdicts)} step(s).")
                while self._verdicts:
                    self._verdicts.pop().undo()
                assert self._healthy is not None
                self._healthy.fill_(True)
                raise
            self._verdicts.popleft()
