"""Decisions with an operator on all nodes, and with one on a GPU."""

import copy

import numpy as np
import pytest
import torch

from blurred import Blurred
from dinokit.operators import design, optimize, sensitivity, train
from dinokit.pde import generate
from linear import linearization
from parted import Parted


def decide(model, noise, **task):
    best = optimize(model, samples=32, test_samples=32, solves=32, **task)
    sensors = design(model, sensors=2, noise=noise, samples=8, solves=8)
    shares = sensitivity(model, samples=64, map_samples=2)
    return np.r_[best.control, sensors.information[1:], shares.total[0, 0]]


def test_a_full_resolution_operator_decides_as_its_values_and_jacobians_do(tmp_path):
    model = Blurred(side=5)
    data = generate(model, tmp_path, samples=12, random_rows=4)
    small = {"width": 8, "depth": 1, "modes": 3, "epochs": 3, "batch_size": 4, "device": "cpu"}
    operator = train(data, architecture="spectral", precision="float32", **small).operator
    target = operator(np.append(np.zeros(25), 0.3)).detach().numpy()

    @torch.no_grad()
    def linearize(m):
        return linearization(*(part.double().numpy() for part in operator.value_and_jacobian(m)))

    model.linearize = linearize
    ours, theirs = (decide(one, 0.02, target=target, cost=0.01) for one in (operator, model))
    assert ours == pytest.approx(theirs, rel=1e-2)


@pytest.mark.cuda
def test_a_gpu_gives_the_same_decisions(parted_operator):
    task = {"objective": lambda q, c: (q - 2).square().sum(), "risk": "cvar:0.9"}
    on_gpu = copy.deepcopy(parted_operator).cuda()
    assert decide(on_gpu, 0.02, **task) == pytest.approx(
        decide(parted_operator, 0.02, **task), abs=1e-2
    )
    steps = {"refine": 1, "refine_samples": 16, "refine_steps": 2, "samples": 32, "solves": 16}
    assert optimize(on_gpu, correct=Parted(), **task, **steps).operator.input_mean.is_cuda
