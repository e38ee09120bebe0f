"""A change in torch's private parts costs speed at most, or fails before the first step."""

import sys

import pytest
import torch

from dinokit import optim
from dinokit.optim.curvature import graph
from dinokit.optim.engine import torch_private
from launch import run

from . import zoo


@pytest.mark.parametrize("name", ["NGNMD", "DAN", "SOAP"])
def test_the_public_fallbacks_take_the_same_steps(name, monkeypatch):
    expected = zoo.trained(zoo.ALL[name])
    for function in ("join", "split", "copy_each"):
        fallback = getattr(torch_private, f"_{function}")
        monkeypatch.setattr(torch_private, function, torch_private._private("_gone.too", fallback))
    monkeypatch.setattr(graph, "may_have_hooks", lambda _: torch_private.may_have_hooks(object()))
    zoo.assert_close(zoo.trained(zoo.ALL[name]), expected)


def test_without_version_counts_the_constructor_fails(monkeypatch):
    monkeypatch.setattr(torch_private, "version", lambda tensor: tensor._renamed)
    with pytest.raises(RuntimeError, match="does not count a tensor's changes"):
        optim.NGNMD(zoo.network().parameters())


def test_a_scaler_whose_private_methods_are_renamed_still_unscales_the_loss():
    class Renamed(torch.amp.GradScaler):
        def _maybe_opt_step(self, optimizer, *_, **__):
            return self._called_otherwise(optimizer)

        def _called_otherwise(self, optimizer):
            return optimizer.step()

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        optimizer.backward(scaler.scale(zoo.loss_of(model, batch)))
        scaler.step(optimizer)
        scaler.update()

    scaler, build = Renamed("cpu"), zoo.ALL["NGNMD"]
    found, expected = (zoo.trained(build, s, dtype=torch.float32) for s in (step, zoo.plain_step))
    zoo.assert_close(found, expected, 1e-6)


def test_a_small_run_never_loads_the_compiler():
    script = """
import sys, torch
from dinokit.optim import SOAP
optimizer = SOAP([weight := torch.ones(3, 2, requires_grad=True)])
optimizer.zero_grad()
optimizer.backward(weight.square().sum())
optimizer.step()
optimizer.state_dict()
print((weight < 1).all().item(), "torch._dynamo" in sys.modules)
"""
    assert run(sys.executable, "-c", script).succeeded().out.split() == ["True", "False"]
