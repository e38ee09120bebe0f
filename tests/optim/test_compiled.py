"""The compiled update equals the eager one, starts only when it pays, and may be missing."""

import functools
import os

import pytest
import torch

from dinokit import optim
from dinokit.optim.compiled import building, host
from dinokit.optim.kernel import working_dtype

from . import zoo
from .zoo import assert_close, assert_same


def awkward_params(dtype):
    """Sizes around a vector's and a chunk's, and layouts that are updated in place or gathered."""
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
def recompiled(monkeypatch):
    """Set aside the loops that earlier tests have built."""
    monkeypatch.setattr(host, "_loop", functools.cache(host._loop.__wrapped__))


@pytest.fixture
def built(monkeypatch):
    """Whether each pass since the test began has found its compiled loop."""
    found, loop = [], host._loop

    def recording(*arguments):
        result = loop(*arguments)
        found.append(result[0] is not None)
        return result

    monkeypatch.setattr(host, "_loop", recording)
    return found


@pytest.mark.parametrize("name", zoo.DIAGONAL)
def test_compiled_equals_eager(name, built):
    found, _ = run(zoo.DIAGONAL[name], compile=True)
    assert built == [True] * 6
    expected, _ = run(zoo.DIAGONAL[name], compile=False)
    assert len(built) == 6
    assert_close(found, expected, 5e-6)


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
    assert built == [True] * 6
    assert_close(found, expected, tolerance)
    if dtype.itemsize == 2:
        assert (found[-3] != expected[-3]).float().mean() < 0.01


@pytest.mark.parametrize("flags", [("-march=native", "-U__AVX512F__"), ()])
def test_narrower_vectors_give_the_same_update(flags, monkeypatch, recompiled, built):
    monkeypatch.setattr(building, "_FURTHER_FLAGS", [flags])
    found, expected = (run(optim.NGNMD, compile=c)[0] for c in (True, False))
    assert built == [True] * 6
    assert_close(found, expected, 5e-6)


def test_the_result_does_not_depend_on_the_threads():
    def update(threads):
        params = awkward_params(torch.float32)
        for param in params:
            param.grad = torch.randn_like(param)
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            optim.NGNMD(params, compile=True).step(loss=1.0)
        finally:
            torch.set_num_threads(before)
        return params

    assert_same(update(3), update(1))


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
    x = torch.ones(3, requires_grad=True)
    optimizer, pending = optim.NGNMD([x], compile=True), x.square().sum()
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
    x = torch.zeros(10**7, requires_grad=True)
    optimizer, x.grad = optim.NGNMD([x]), torch.ones_like(x)
    for step in range(1, 10):
        optimizer.step(loss=1.0)
        assert step > 1 or not built
    assert built
    assert all(built)


def test_resuming_across_the_switch_is_exact(monkeypatch, built):
    monkeypatch.setattr(host, "_COMPILATION_COST", 10**5)
    data, results = zoo.batches(10, torch.float32), []
    for resume in (False, True):
        model = zoo.network(torch.float32)
        optimizer = optim.NGNMD(model.parameters())
        for batch in data:
            zoo.plain_step(model, optimizer, batch)
            if resume:
                state, optimizer = optimizer.state_dict(), optim.NGNMD(model.parameters())
                optimizer.load_state_dict(state)
        results.append(zoo.weights(model))
    assert built == [True] * 12
    assert_same(*results)


@pytest.mark.parametrize("compiler", [None, "false"])
def test_without_a_working_compiler_the_update_runs_eagerly(
    compiler, monkeypatch, recompiled, tmp_path, caplog
):
    building._warn_once.cache_clear()
    if compiler is None:
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setitem(os.environ, "PATH", str(tmp_path))
        monkeypatch.setattr("sys.prefix", str(tmp_path))
    else:
        monkeypatch.setenv("CC", compiler)
    assert_same(run(optim.NGNMD, compile=True)[0], run(optim.NGNMD, compile=False)[0])
    assert caplog.text.count("runs uncompiled") == 1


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
