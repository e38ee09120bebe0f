import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import own_network
from dinokit.operators import load_operator, train
from dinokit.operators.devices import choose_device
from dinokit.operators.training import stepping

cuda = pytest.mark.cuda
SMALL = {"width": 16, "depth": 2, "epochs": 2, "optimizer": "adam", "precision": "float32"}


def assert_alike(first, second, m):
    ours, theirs = (operator.cpu().value_and_jacobian(m) for operator in (first, second))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@cuda
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("architecture", ["residual", "mlp", "deeponet", "spectral", "attention"])
def test_a_gpu_takes_the_steps_of_the_cpu(toy_data, architecture, graphs):
    settings = SMALL | {"architecture": architecture, "cuda_graphs": graphs}
    runs = (train(toy_data, device=device, **settings).operator for device in ("cuda", "cpu"))
    assert_alike(*runs, toy_data.parameters[:8])


@cuda
@pytest.mark.parametrize("optimizer", ["soap", "dan", "adam"])
def test_a_graph_holds_the_whole_step(toy_data, monkeypatch, optimizer):
    outside, step = [], stepping.Stepper.__call__

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            outside[-1] += not function.is_view and any(tensor.is_cuda for tensor in tensors)
            return result

    def counted(self, rows, number):
        if number != 31:
            return step(self, rows, number)
        outside.append(0)
        with Counting():
            return step(self, rows, number)

    settings = SMALL | {"optimizer": optimizer, "batch_size": len(toy_data), "epochs": 34}
    expected = train(toy_data, device="cuda", cuda_graphs=False, **settings).operator
    monkeypatch.setattr(stepping.Stepper, "__call__", counted)
    found = train(toy_data, device="cuda", **settings).operator
    assert 0 < outside[0] <= 20
    assert_alike(found, expected, toy_data.parameters[:8])


@cuda
@pytest.mark.parametrize("architecture", ["residual", "spectral"])
def test_a_compiled_loss_takes_the_same_steps(toy_data, architecture, caplog):
    settings = SMALL | {"architecture": architecture, "device": "cuda", "depth": 1}
    runs = (train(toy_data, compile=wanted, **settings).operator for wanted in (True, False))
    assert_alike(*runs, toy_data.parameters[:8])
    assert "uncompiled" not in caplog.text


@cuda
def test_training_goes_on_without_a_working_compiler(toy_data, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda _: 1 / 0)
    runs = (train(toy_data, compile=wanted, device="cuda", **SMALL) for wanted in (True, False))
    assert_alike(*(run.operator for run in runs), toy_data.parameters[:8])
    assert caplog.text.count("uncompiled") == 1


@cuda
def test_streamed_samples_train_as_resident_ones(toy_data, monkeypatch):
    resident = train(toy_data, device="cuda", **SMALL).operator
    monkeypatch.setattr(stepping, "_SHARE_OF_GPU_MEMORY", 0.0)
    assert_alike(
        train(toy_data, device="cuda", **SMALL).operator, resident, toy_data.parameters[:8]
    )


@pytest.mark.parametrize(
    "choice", [{}, {"optimizer": "dan"}, {"optimizer": "ngnmd"}, {"network": own_network.build}]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_a_model_from_a_gpu_has_learnt_and_loads_on_the_cpu(toy_data, tmp_path, choice, device):
    result = train(toy_data, tmp_path, device=device, epochs=10, width=16, **choice)
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    loaded = load_operator(tmp_path, network=choice.get("network"))
    assert_alike(loaded, result.operator, toy_data.parameters[:8])


@pytest.mark.parametrize(
    ("count", "current", "local_rank", "expected"), [(4, 2, 0, 2), (4, 0, 3, 3), (1, 0, 3, 0)]
)
def test_cuda_is_the_gpu_that_was_set_or_this_ranks_own(
    monkeypatch, count, current, local_rank, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    assert choose_device("cuda") == torch.device("cuda", expected)
