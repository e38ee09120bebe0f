"""The update rules against test vectors, their formulas in numpy, peers and the theory."""

import math
from collections import defaultdict

import momo
import numpy as np
import pytest
import pytorch_optimizer
import torch

from dinokit import optim

from . import zoo


def descend(build, function, start, steps):
    x = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer, path = build([x]), []
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(function(x))
        optimizer.step()
        path.append(x.detach().clone())
    return torch.stack(path), optimizer


def bowl(x):
    return (x[0] ** 2 + 10 * x[1] ** 2) / 2 + 1


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("NGN", {}, (0.5576282204, -0.2786516179)),
        ("NGNM", {}, (0.9503081508, -1.0741996366)),
        ("NGNM", {"version": 2}, (0.8208686965, 0.6425745490)),
        ("NGND", {}, (0.1333378220, -0.2555918785)),
        ("NGNMD", {}, (0.7791265115, -1.7769150674)),
        ("NGNMD", {"version": 2}, (0.7292521276, -1.7748938016)),
        ("NGNMD", {"weight_decay": 0.1, "decay": "decoupled"}, (0.5264421458, -1.2553780560)),
        ("NGNMD", {"weight_decay": 0.1, "decay": "coupled"}, (0.5543930516, -1.2959908484)),
    ],
)
def test_vectors(name, options, expected):
    path, _ = descend(lambda p: getattr(optim, name)(p, lr=0.5, **options), bowl, [1.0, -2.0], 3)
    assert path[-1].tolist() == pytest.approx(expected, abs=1e-9, rel=0)


# Each formula maps (state, step, x, loss above its bound, gradient, Hessian sample) to the next x.
C, WD, BOUND = 0.3, 0.05, -0.25


def ngn_size(c, f, q):
    return 2 * c * f / (2 * f + c * q)


def adam_divisor(s, t, g):
    s["v"] = 0.999 * s["v"] + 0.001 * g**2
    return 1e-8 + np.sqrt(s["v"] / (1 - 0.999**t))


def heavy_ball(s, x, step, decay=0.0):
    s["u"] = 0.9 * s["u"] - 0.1 * step - decay
    return x + s["u"]


def ngnd_preconditioned(s, t, x, f, g, h):
    return x - ngn_size(C / adam_divisor(s, t, g), f, g**2) * g


def ngnmd_with_adamw_decay(s, t, x, f, g, h):
    divisor = adam_divisor(s, t, g)
    return heavy_ball(s, x, ngn_size(C, f, g @ (g / divisor)) * g / divisor + C * WD * x)


def alr_smag(s, t, x, f, g, h):
    d = s["d"] = 0.9 * s["d"] + g
    tau = min(C, f / (d @ d))
    return (1 - WD * tau) * x - tau * d


def iam(s, t, x, f, g, h):
    z = s.get("z", x)
    s["z"] = z - min(C, max(f + g @ (z - x), 0) / (g @ g)) * g
    return (9 * x + s["z"]) / 10


def dan_divisor(s, h, power=1):
    if h is not None:
        s["j"] += 1
        s["A"] = 0.999 * s["A"] + 0.001 * abs(h) ** power
    return (s["A"] / (1 - 0.999 ** s["j"])) ** (1 / power) + 1e-4


def printed_dan(s, t, x, f, g, h):
    s["A"] = s["A"] + (h - s["A"]) / t
    return x - C * g / (abs(s["A"]) + max(2.0 - abs(s["A"]).min(), 0))


def ngn_dan(s, t, x, f, g, h):
    divisor = dan_divisor(s, h)
    return heavy_ball(s, x, ngn_size(C, f, g @ (g / divisor)) * g / divisor)


def dan(s, t, x, f, g, h):
    return x - C * (g / dan_divisor(s, h) + WD * x)


BOUNDED, DECAYING = {"lower_bound": BOUND}, {"weight_decay": WD}
FORMULAS = [
    (
        "NGN",
        BOUNDED | DECAYING,
        lambda s, t, x, f, g, h: x - ngn_size(C, f, g @ g) * g - C * WD * x,
    ),
    ("NGND", BOUNDED | {"precondition": True}, ngnd_preconditioned),
    ("NGNMD", BOUNDED | DECAYING, ngnmd_with_adamw_decay),
    ("SPSMax", BOUNDED, lambda s, t, x, f, g, h: x - min(C, f / (0.5 * g @ g)) * g),
    ("ALRSMAG", BOUNDED | DECAYING, alr_smag),
    ("MomSPSMax", BOUNDED, lambda s, t, x, f, g, h: heavy_ball(s, x, min(C, f / (g @ g)) * g)),
    ("IAM", BOUNDED, iam),
    ("DiagonalNewton", {}, lambda s, t, x, f, g, h: x - C * g / (abs(h) + 1e-4)),
    ("DAN", DECAYING, dan),
    ("DAN", DECAYING | {"hessian_every": 3, "probes": 2}, dan),
    ("DAN", {"average": "signed", "eps": 2.0}, printed_dan),
    ("DAN2", {}, lambda s, t, x, f, g, h: x - C * g / dan_divisor(s, h, power=2)),
    ("NGNDAN", BOUNDED, ngn_dan),
]


@pytest.mark.parametrize(("name", "options", "formula"), FORMULAS)
def test_rule_follows_its_formula(name, options, formula, probes):
    rng = np.random.default_rng(0)
    expected, state = rng.standard_normal(4), defaultdict(float)
    x = torch.tensor(expected, requires_grad=True)
    optimizer = getattr(optim, name)([x], lr=C, **options)
    for t in range(1, 13):
        # Steep and flat batches in turn, so that a capped rule takes both of its branches.
        a = (np.eye(4) + 0.2 * rng.standard_normal((4, 4))) * (2.0 if t % 2 else 0.7)
        probes.clear()
        optimizer.zero_grad()
        optimizer.backward((torch.tensor(a) @ x - 1).square().sum() / 2)
        optimizer.step()
        residual, signs = a @ expected - 1, [z.numpy() for z in probes]
        h = np.mean([z * (a.T @ a @ z) for z in signs], axis=0) if signs else None
        expected = formula(state, t, expected, residual @ residual / 2 - BOUND, a.T @ residual, h)
        assert x.detach().numpy() == pytest.approx(expected, rel=1e-9, abs=1e-9)


def test_groups_share_one_coupled_step_size():
    rates, decays, start = np.array([0.5, 0.1]), np.array([0.1, 0.3]), np.array([1.0, -2.0])
    x = [torch.tensor(value, requires_grad=True) for value in start]
    groups = [{"params": [x[k]], "lr": rates[k], "weight_decay": decays[k]} for k in range(2)]
    optimizer = optim.NGNMD(groups, decay="coupled")
    optimizer.backward(bowl(x))
    optimizer.step()
    f, g, s = bowl(start), start * [1, 10], 1 + rates * decays
    divisor = abs(g) + 1e-8
    r = (2 * f - (rates * decays / s) @ (g * start)) / (2 * f + (rates / s) @ (g**2 / divisor))
    expected = start - 0.1 * r * rates / s * g / divisor - rates * decays / s * start
    assert [value.item() for value in x] == pytest.approx(expected, abs=1e-12)
    assert optimizer.step_sizes == pytest.approx(r * rates / s, abs=1e-12)


@pytest.mark.parametrize("name", ["Momo", "MomoAdam"])
@pytest.mark.parametrize(("lr", "decay", "bound"), [(0.01, 0, 0), (5.0, 0, 0), (2.0, 0.05, -0.1)])
def test_momo_agrees_with_momo_opt(name, lr, decay, bound):
    def peer_step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = zoo.loss_of(model, batch)
        loss.backward()
        optimizer.step(loss=loss)

    options = {"lr": lr, "weight_decay": decay}
    ours = zoo.trained(lambda p: getattr(optim, name)(p, lower_bound=bound, **options), steps=20)
    model, data = zoo.network(), zoo.batches(20)
    peer = getattr(momo, name)(model.parameters(), lb=bound, **options)
    # The peer keeps some sums in the default type.
    torch.set_default_dtype(torch.float64)
    try:
        for batch in data:
            peer_step(model, peer, batch)
    finally:
        torch.set_default_dtype(torch.float32)
    zoo.assert_close(ours, zoo.weights(model), 1e-9)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_adahessian_agrees_with_pytorch_optimizer(probes, monkeypatch):
    options = {"lr": 0.05, "eps": 1e-4, "weight_decay": 0.01}
    ours = zoo.trained(lambda p: optim.AdaHessian(p, safeguard=False, **options), steps=10)
    sizes = [param.numel() for param in zoo.network().parameters()]
    parts = (part for signs in probes for part in signs.split(sizes))
    monkeypatch.setattr(torch, "randint_like", lambda p, *_: (next(parts).view_as(p) + 1) / 2)

    def peer_step(model, optimizer, batch):
        optimizer.zero_grad()
        zoo.loss_of(model, batch).backward(create_graph=True)
        optimizer.step()

    peer = zoo.trained(lambda p: pytorch_optimizer.AdaHessian(p, **options), peer_step, steps=10)
    assert next(parts, None) is None
    zoo.assert_close(ours, peer, 1e-9)


def test_adahessian_averages_over_each_kernel():
    curvature = torch.arange(1.0, 9.0, dtype=torch.float64).view(2, 1, 2, 2)
    path, _ = descend(
        lambda p: optim.AdaHessian(p, lr=1.0, eps=0.0),
        lambda x: (curvature * x**2).sum() / 2,
        torch.ones_like(curvature).tolist(),
        steps=1,
    )
    zoo.assert_close(path[0], 1 - curvature / curvature.mean((2, 3), keepdim=True))


@pytest.mark.parametrize(("decay", "strength"), [({}, 1), ({"decay": "decoupled"}, 10)])
def test_strength_of_the_decay_beside_adamw(decay, strength):
    def build(params):
        return optim.NGNMD(params, lr=1e-2, weight_decay=1e-3, **decay)

    path, _ = descend(build, lambda x: 0 * x.sum() + 1, [1.0], 100)
    assert float(1 - path[-1] / path[-2]) == pytest.approx(strength * 1e-5, rel=0.01)


def test_step_size_can_be_read():
    _, optimizer = descend(lambda p: optim.NGN(p, lr=0.5), bowl, [1.0, -2.0], 1)
    assert optimizer.step_size == pytest.approx(ngn_size(0.5, 21.5, 401))


def test_ngnm_stays_bounded_on_rosenbrock_where_momentum_sgd_diverges():
    def rosenbrock(x):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    for lr in (1e-2, 1.0, 100.0):
        path, _ = descend(lambda p, lr=lr: optim.NGNM(p, lr=lr), rosenbrock, [-1.2, 1.0], 1000)
        assert rosenbrock(path[-1]) < 1e-2
    x = torch.tensor([-1.2, 1.0], requires_grad=True)
    sgd = torch.optim.SGD([x], lr=1e-2, momentum=0.9)
    for _ in range(50):
        sgd.zero_grad()
        rosenbrock(x).backward()
        sgd.step()
    assert not math.isfinite(rosenbrock(x).item())


@pytest.mark.parametrize("c", [0.02, 0.1, 1.0])
def test_ngnm_keeps_the_bound_of_its_theorem(c):
    """With one term whose minimum is 0, only the bound's first part is left."""
    smoothness, steps = 10.0, 100
    ratio = min(c * smoothness, 0.5 / ((1 + c * smoothness) * (1 + 2 * c * smoothness)))

    def build(params):
        return optim.NGNM(params, lr=c, momentum=ratio / (1 + ratio))

    path, _ = descend(build, lambda x: bowl(x) - 1, [1.0, -2.0], steps - 1)
    mean = (20.5 + (bowl(path.T) - 1).sum()) / steps
    assert mean <= 5 * (1 + 2 * c * smoothness) ** 2 / (c * steps)
