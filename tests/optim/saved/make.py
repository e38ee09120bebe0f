"""Saves each optimizer's state after some steps, and where it goes from there.

Run with the version whose states are wanted: python make.py FILE. The tests do not run it.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import torch

from dinokit.operators import TrainingSettings
from dinokit.operators.training.optimizers import build_optimizer

sys.path.insert(0, str(Path(__file__).parents[1]))
import zoo


def of_training(name, params):
    settings = TrainingSettings(optimizer=name, lr=0.01)
    return build_optimizer(list(params), settings, torch.float32)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    getattr(optimizer, "backward", torch.Tensor.backward)(loss := zoo.loss_of(model, batch))
    optimizer.step(**{"loss": loss} if getattr(optimizer, "_ngn", False) else {})


builds = {name: (build, zoo.network) for name, build in zoo.ALL.items()}
builds |= {n: (partial(of_training, n), zoo.mixed_network) for n in ("soap", "ngnsoap", "muon")}
saved = {}
for name, (build, network) in builds.items():
    model, (*earlier, last) = network(), zoo.batches(7)
    optimizer = build(model.parameters())
    for batch in earlier:
        step(model, optimizer, batch)
    saved[name] = copy.deepcopy({"model": model.state_dict(), "state": optimizer.state_dict()})
    step(model, optimizer, last)
    saved[name]["next"] = zoo.weights(model)
torch.save(saved, sys.argv[1])
