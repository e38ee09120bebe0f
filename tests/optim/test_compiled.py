"""The compiled update equals the eager one, starts only when it pays, and may be missing."""

import functools

import pytest
import torch

from dinokit import optim
from dinokit.optim.engine import compilation
from dinokit.optim.engine.kernel import working_dtype
from launch import python

from . import zoo
from .zoo import assert_close, assert_same


def awkward_params(dtype):
    """Sizes around a vector's and a row's, and layouts that are updated in place or gathered."""
    torch.manual_seed(0)
    params = [torch.randn(size, dtype=dtype) for size in (0, 1, 7, 65, 1000, 2**15, 2**16 + 77)]
    params.append(torch.randn(300, 200, dtype=dtype).T)
    params.append(torch.randn(2**16 + 2, dtype=dtype)[::2])
    return [param.requires_grad_() for param in params]


def run(build, dtype=torch.float32, steps=3, **options):
    params, wide = awkward_params(dtype), working_dtype(dtype)
    optimizer = build(params, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(
            sum((param - 0.5).abs().square().sum(dtype=wide) for param in params) / 1000
        )
        optimizer.step()
    return [param.detach() for param in params], optimizer


@pytest.fixture
def built(monkeypatch):
    """The variant of each pass that has run compiled since the test began."""
    found, build = [], compilation._for_host
    monkeypatch.setattr(compilation, "_for_host", lambda one: found.append(one) or build(one))
    yield found
    assert not compilation._broken


@pytest.mark.parametrize(
    "name", ["NGNMD", "NGNMD-2", "IAM", "MomoAdam", "DAN-periodic", "DAN-signed", "AdaHessian"]
)
def test_compiled_equals_eager(name, built):
    found, expected = (run(zoo.DIAGONAL[name], compile=c)[0] for c in (True, False))
    assert len(built) == 6
    assert_close(found, expected, 5e-6)


@pytest.mark.parametrize("name", ["AutoNGN", "Composed"])
def test_compiled_equals_eager_in_the_eigenbases(name, built):
    found, expected = (
        zoo.trained(functools.partial(zoo.ALL[name], compile=c)) for c in (True, False)
    )
    assert built
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float64, 1e-13),
        (torch.complex64, 5e-6),
        (torch.bfloat16, 1e-2),
        (torch.float16, 1e-3),
    ],
)
def test_compiled_equals_eager_in_other_types(dtype, tolerance, built):
    options = {"lr": 0.1, "weight_decay": 0.1, "decay": "coupled"}
    found, expected = (run(optim.NGNMD, dtype, compile=c, **options)[0] for c in (True, False))
    assert len(built) == 6
    assert_close(found, expected, tolerance)
    if dtype.itemsize == 2:
        assert (found[-3] != expected[-3]).float().mean() < 0.01


@pytest.mark.parametrize("name", ["NGNMD", "DAN"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("index", [0, -1])
def test_one_bad_entry_stops_a_compiled_step(name, value, index):
    params, optimizer = run(zoo.ALL[name], steps=1, compile=True)
    before, live = [param.clone() for param in params], optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    optimizer.backward(sum(param.square().sum() for param in live))
    live[6].grad[index] = value
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert_same(params, before)


def test_autograd_notices_a_compiled_update():
    x = torch.ones(2**15, requires_grad=True)
    optimizer, pending = zoo.ALL["NGNMD"]([x], compile=True), x.square().sum()
    optimizer.backward(x.sum())
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_a_replaced_weight_tensor_is_followed():
    def step(model, optimizer, batch):
        for param in model.parameters():
            param.data = param.data.T.contiguous().T if param.ndim == 2 else param.data.clone()
        zoo.plain_step(model, optimizer, batch)

    build = zoo.ALL["NGNMD"]
    assert_close(zoo.trained(functools.partial(build, compile=True), step), zoo.trained(build))


def test_a_small_job_never_calls_the_compiler_and_a_large_one_soon_does(built):
    zoo.trained(optim.NGNMD, steps=200, dtype=torch.float32)
    run(optim.NGNMD, steps=10)
    assert not built
    x = torch.zeros(2**22, requires_grad=True)
    optimizer, x.grad = optim.NGNMD([x]), torch.ones_like(x)
    for step in range(1, 10):
        optimizer.step(loss=1.0)
        assert bool(built) == (step == 9)


def test_resuming_across_the_switch_is_exact(monkeypatch, built):
    monkeypatch.setattr(compilation, "_COMPILATION_COST", 4 * 2**15)
    gradients, results = torch.randn(10, 2**15, generator=torch.Generator().manual_seed(0)), []
    for resume in (False, True):
        x = torch.zeros(2**15, requires_grad=True)
        optimizer = zoo.ALL["NGNMD"]([x])
        for x.grad in gradients:
            optimizer.step(loss=1.0)
            if resume:
                state, optimizer = optimizer.state_dict(), zoo.ALL["NGNMD"]([x])
                optimizer.load_state_dict(state)
        results.append(x)
    assert len(built) == 2 * 6 * 2
    assert_same(*results)


def test_without_a_compiler_the_update_runs_eagerly(tmp_path):
    code = """
import torch
from dinokit.optim import NGNMD
x, y = (torch.ones(2**15, requires_grad=True) for _ in range(2))
for weights, compiled in ((x, True), (y, False)):
    optimizer, weights.grad = NGNMD([weights], compile=compiled), torch.arange(2.0**15)
    for _ in range(3):
        optimizer.step(loss=1e9)
assert torch.equal(x, y) and x.min() < 1
"""
    ended = python(code, env={"CXX": tmp_path / "none"})
    assert ended.succeeded().err.count("runs uncompiled") == 1


def test_state_in_huge_pages_survives_a_checkpoint(tmp_path):
    torch.manual_seed(0)
    x, gradients = torch.zeros(2**20 + 5, requires_grad=True), torch.randn(2, 2**20 + 5)
    saver, x.grad = optim.NGNMD([x]), gradients[0]
    saver.step(loss=1e3)
    torch.save(saver.state_dict(), tmp_path / "state.pt")
    y = x.detach().clone().requires_grad_()
    loader = optim.NGNMD([y])
    loader.load_state_dict(torch.load(tmp_path / "state.pt"))
    x.grad = y.grad = gradients[1]
    for optimizer in (saver, loader):
        optimizer.step(loss=1e3)
    assert_same(y, x)
    assert (tmp_path / "state.pt").stat().st_size < 2.01 * x.nbytes
