"""The path on which no step waits for the device: on CUDA, and with the CPU standing in."""

import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dinokit import optim
from dinokit.operators.training.graphs import GraphedSteps
from dinokit.optim.engine import compilation
from dinokit.optim.ranks import Ranks

from . import zoo
from .zoo import assert_close, assert_same, loss_of, plain_step, snapshot, trained

composed = pytest.mark.parametrize("build", zoo.COMPOSED.values(), ids=list(zoo.COMPOSED))
cuda = pytest.mark.cuda


class NoReading(TorchDispatchMode):
    """Fails on the operations that would make the host wait for a device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal")
        return func(*args, **kwargs or {})


def accumulating_step(model, optimizer, batch):
    optimizer.zero_grad()
    for part in zip(*(tensor.chunk(2) for tensor in batch), strict=True):
        optimizer.backward(loss_of(model, part) / 2)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e3)
    optimizer.step()


@composed
def test_device_path_equals_the_hosts_and_reads_no_number(build, as_on_accelerator):
    def step(*arguments):
        with NoReading():
            accumulating_step(*arguments)

    expected = trained(build)
    as_on_accelerator()
    assert_close(trained(build, step), expected)


@pytest.mark.parametrize("name", ["NGNMD", "NGNDAN"])
def test_device_passes_are_traced_whole_and_once(name, as_on_accelerator, monkeypatch):
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph

    expected = trained(zoo.ALL[name])
    as_on_accelerator()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compilation._for_accelerator.cache_clear()
    assert_close(trained(partial(zoo.ALL[name], compile=True)), expected)
    compilation._for_accelerator.cache_clear()
    assert len(graphs) == 2


@composed
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_a_bad_step_is_skipped_and_raises_later(build, device, as_on_accelerator):
    if device == "cpu":
        as_on_accelerator()
    model = zoo.network().to(device)
    optimizer = build(model.parameters())
    *earlier, batch = ([tensor.to(device) for tensor in each] for each in zoo.batches(4))
    for each in earlier:
        plain_step(model, optimizer, each)
    before = snapshot(model, optimizer)
    plain_step(model, optimizer, (batch[0], math.nan * batch[1]))
    assert_same(zoo.weights(model), before[0])
    with pytest.raises(FloatingPointError, match="loss is nan"):
        plain_step(model, optimizer, batch)
    assert_same(snapshot(model, optimizer), before)
    plain_step(model, optimizer, batch)
    assert_close(zoo.weights(model).cpu(), trained(build, device=device))


def test_a_checkpoint_does_not_hide_a_negative_loss(as_on_accelerator):
    as_on_accelerator()
    x = torch.ones(2, requires_grad=True)
    optimizer = optim.NGNMD([x])
    optimizer.backward(-x.sum())
    optimizer.step()
    assert x.tolist() == [1, 1]
    with pytest.raises(ValueError, match="lower_bound="):
        optimizer.state_dict()


@cuda
@composed
def test_a_cuda_step_makes_no_host_synchronisation(build):
    def step(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            accumulating_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert_close(trained(build, step, device="cuda"), trained(build, device="cuda"))


@cuda
@pytest.mark.parametrize("name", [*zoo.LOSS_ONLY, *zoo.MATRIX, "AveragedNewton"])
def test_cuda_equals_the_cpu(name):
    """Hutchinson's signs come from the device's own generator, so those methods are left out."""
    assert_close(trained(zoo.ALL[name], device="cuda"), trained(zoo.ALL[name]))


@cuda
@pytest.mark.parametrize("name", ["NGNMD", "NGNMD-2", "MomoAdam", "DAN-periodic"])
def test_compiled_equals_eager_on_cuda(name):
    found, expected = (
        trained(partial(zoo.ALL[name], compile=c), dtype=torch.float32, device="cuda")
        for c in (True, False)
    )
    assert not compilation._broken
    assert_close(found, expected, 1e-5)


@cuda
def test_minimize_on_cuda_equals_the_cpu():
    torch.manual_seed(0)
    features, labels = torch.randn(2000, 10, dtype=torch.float64), torch.rand(2000) < 0.5
    found, expected = (
        optim.minimize(optim.GeneralizedLinearModel(features.to(device), labels.to(device)))
        for device in ("cuda", "cpu")
    )
    assert found.converged
    assert_close(found.x.cpu(), expected.x, 1e-7)


def test_ranks_raise_a_fixed_number_of_steps_after_a_bad_one(as_on_accelerator, monkeypatch):
    """However soon the verdict arrives, which differs from rank to rank."""
    as_on_accelerator()
    monkeypatch.setattr(Ranks, "size", 2)
    monkeypatch.setattr(Ranks, "average", lambda self, values, device: values)
    model, (batch,) = zoo.network(), zoo.batches(1)
    optimizer = optim.NGNMD(model.parameters())
    for targets in (math.nan * batch[1], batch[1], batch[1]):
        plain_step(model, optimizer, (batch[0], targets))
    with pytest.raises(FloatingPointError):
        plain_step(model, optimizer, batch)
    assert_same(zoo.weights(model), zoo.weights(zoo.network()))


@cuda
@pytest.mark.parametrize("name", ["NGNMD-2", "MomoAdam", "DAN-periodic", "SOAP", "Muon", "AutoNGN"])
def test_a_replayed_graph_takes_the_same_steps(name):
    build = zoo.ALL[name]
    device, results = torch.device("cuda", 0), []
    for graphed in (False, True):
        model = zoo.network().to(device)
        optimizer = build(model.parameters())

        def differentiate(batch, model=model, optimizer=optimizer):
            return optimizer.backward(loss_of(model, batch))

        graphs = GraphedSteps(differentiate, optimizer, device)
        for batch in zoo.batches(14):
            optimizer.param_groups[0]["lr"] *= 0.9
            if graphed:
                graphs(batch, 8)
            else:
                plain_step(model, optimizer, [tensor.to(device) for tensor in batch])
        results.append(zoo.weights(model).cpu())
    assert graphs._captured
    assert_close(results[1], results[0], 1e-8)
    graphs((batch[0], math.nan * batch[1]), 8)
    with pytest.raises(FloatingPointError):
        optimizer.synchronize()
    assert_same(zoo.weights(model).cpu(), results[1])


def test_numbers_take_a_device_that_the_backend_serves(monkeypatch):
    """`init_process_group()` without a backend may give a group that has no CPU backend."""
    sent = []
    monkeypatch.setattr(Ranks, "size", 2)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: "meta:nccl")
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda t, group: sent.append(t.device))
    with pytest.raises(NotImplementedError, match="meta"):  # Such a tensor has nothing to return.
        Ranks().average_floats([1.0])
    assert sent == [torch.device("meta")]
