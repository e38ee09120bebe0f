import pytest
import torch

from dinokit.optim.curvature import hutchinson
from dinokit.optim.engine import scalars


@pytest.fixture
def probes(monkeypatch):
    """The signs of every curvature probe so far, each as one vector."""
    seen, draw = [], hutchinson.random_signs

    def recording(*arguments):
        signs = draw(*arguments)
        seen.append(torch.cat([sign.flatten() for sign in signs]))
        return signs

    monkeypatch.setattr(hutchinson, "random_signs", recording)
    return seen


@pytest.fixture
def as_on_accelerator(monkeypatch):
    """A function after which the CPU takes an accelerator's path, where numbers stay tensors."""
    return lambda: monkeypatch.setattr(scalars, "on_host", lambda device: False)
