"""States that version 0.2.0 saved (`saved/make.py`) load, and go on as they did there."""

from functools import partial
from pathlib import Path

import pytest
import torch

from dinokit.operators import TrainingSettings
from dinokit.operators.training.optimizers import build_optimizer

from . import zoo

SAVED = torch.load(Path(__file__).parent / "saved" / "0.2.0.pt", weights_only=True)
OF_TRAINING = ("soap", "ngnsoap", "muon")


def next_step(name, model, build):
    model.load_state_dict(SAVED[name]["model"])
    before, optimizer = zoo.weights(model), build(list(model.parameters()))
    optimizer.load_state_dict(SAVED[name]["state"])
    zoo.plain_step(model, optimizer, zoo.batches(7)[-1])
    return zoo.weights(model) - before, SAVED[name]["next"] - before


@pytest.mark.parametrize("name", [name for name in SAVED if name not in OF_TRAINING])
def test_a_state_goes_on_exactly(name):
    build = partial(zoo.ALL[name], **{"safeguard": False} if name in zoo.HUTCHINSON else {})
    zoo.assert_close(*next_step(name, zoo.network(), build), 1e-12)


@pytest.mark.parametrize(("name", "tolerance"), [("soap", 1e-5), ("ngnsoap", 0.05), ("muon", 0.2)])
def test_a_state_of_training_goes_on_alike(name, tolerance):
    """NGN's slope is now the batch's own, and Muon has one corrected average for all weights."""
    settings = TrainingSettings(optimizer=name, lr=0.01)
    build = partial(build_optimizer, settings=settings, products=torch.float32)
    found, expected = next_step(name, zoo.mixed_network(), build)
    rest = slice(16 if name == "muon" else 0, None)  # Muon used to leave convolutions to AdamW.
    assert (found - expected)[rest].norm() < tolerance * expected[rest].norm()
