"""`AutoNGN` against its formula, and on problems of very different scales."""

import math

import pytest
import torch

from dinokit.optim import AutoNGN

from . import zoo


def descend(function, x, steps, total=None):
    optimizer, sizes = AutoNGN([x.requires_grad_()], total_steps=total or steps), []
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(function(x))
        optimizer.step()
        sizes.append(optimizer.step_size)
    return sizes


def test_it_follows_its_formula():
    x, total = torch.tensor([1.0], dtype=torch.float64), 20
    sizes = descend(lambda x: (x - 1.1).square().sum() + 0.001, x, total)
    y, log_scale, m, v = 1.0, 0.0, 0.0, 0.0
    for t, size in enumerate(sizes, 1):
        f, g = (y - 1.1) ** 2 + 0.001, 2 * (y - 1.1)
        m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g**2
        divisor = math.sqrt(v / (1 - 0.95**t)) + 1e-12
        if 0.1 * total < t <= 0.4 * total:
            r = g * (1 - y) / min(abs(0.011 - f), 2 * f)
            log_scale += 0.4 * min(max(r - 0.05, -1), 1)
        c, k = 0.03 * math.exp(log_scale), min(max(math.exp(log_scale), 1), 10)
        share = min(t / (0.1 * total), (total + 1 - t) / (0.6 * total), 1)
        assert size == pytest.approx(share * 2 * c * k * f / (2 * k * f + c * g**2 / divisor))
        y -= size * m / (1 - 0.9**t) / divisor
    assert x.item() == pytest.approx(y)


@pytest.mark.parametrize("distance", [1e-4, 1.0, 100.0])
def test_it_finds_a_minimum_that_is_near_or_far(distance):
    generator = torch.Generator().manual_seed(0)
    target, x = distance * torch.randn(4, 5, generator=generator), torch.zeros(4, 5)
    features = torch.randn(5, 30, generator=generator)
    descend(lambda x: ((x - target) @ features).square().mean(), x, 400)
    assert (x - target).norm() < 0.01 * target.norm()


def test_the_units_of_the_loss_do_not_matter():
    def scaled(factor):
        def step(model, optimizer, batch):
            optimizer.zero_grad()
            optimizer.backward(factor * zoo.loss_of(model, batch))
            optimizer.step()

        return zoo.trained(zoo.ALL["AutoNGN"], step, steps=12)

    zoo.assert_close(scaled(1e6), scaled(1e-2), 1e-6)


def test_steps_beyond_the_end_stay_short():
    sizes = descend(lambda x: x.square().sum() + 1e6, torch.ones(3), 30, total=20)
    assert sizes[19:] == pytest.approx([sizes[19]] * 11, rel=1e-4)
    assert sizes[19] < 0.1 * max(sizes)
