"""Makes timed calls wait for the work that they queue on an accelerator."""

from collections.abc import Callable

import torch


def waiting(call: Callable[[], object], device: str) -> Callable[[], object]:
    """Return `call`, followed by a wait for the device."""
    if torch.device(device).type == "cpu":
        return call

    def call_and_wait() -> None:
        call()
        torch.accelerator.synchronize(device)

    return call_and_wait
