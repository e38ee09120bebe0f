"""The Fourier neural operator (FNO) of the `neuraloperator` library, trained for a given time."""

import itertools
import math
import time

import torch
from neuralop import H1Loss
from neuralop.models import FNO
from torch import Tensor

SIZES = {
    "64 channels": {"n_modes": (12, 12), "hidden_channels": 64},
    "24 channels": {"n_modes": (16, 16), "hidden_channels": 24},
}
"""The first is that of the library's documentation. The second takes more steps in a short time."""
_RATE, _DECAY, _BATCH = 5e-3, 1e-4, 8


def fno_error(
    training: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], size: str, seconds: float
) -> tuple[float, float]:
    """Return the mean relative error on `test`, and the epochs that fit in so many CPU seconds.

    It has the library's H1 loss and AdamW. The rate falls as a cosine over the time.
    """
    (m, q), start = training, time.process_time()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = FNO(in_channels=m.shape[1], out_channels=q.shape[1], **SIZES[size])
        centre, spread, mean, std = m.mean(), m.std(), q.mean(dim=0), q.std(dim=0)

        def predict(parameters: Tensor) -> Tensor:
            return mean + std * network((parameters - centre) / spread)

        optimizer = torch.optim.AdamW(network.parameters(), lr=_RATE, weight_decay=_DECAY)
        loss, used = H1Loss(d=2, periodic_in_x=False, periodic_in_y=False), 0
        for rows in (b for _ in itertools.count() for b in torch.randperm(len(m)).split(_BATCH)):
            if (done := (time.process_time() - start) / seconds) >= 1 and used:
                break
            optimizer.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * min(done, 1))) / 2
            optimizer.zero_grad()
            loss(predict(m[rows]), q[rows]).backward()
            optimizer.step()
            used += len(rows)
    with torch.no_grad():
        found = torch.cat([predict(some) for some in test[0].split(_BATCH)])
    errors = (found - test[1]).flatten(1).norm(dim=1) / test[1].flatten(1).norm(dim=1)
    return float(errors.mean()), used / len(m)
