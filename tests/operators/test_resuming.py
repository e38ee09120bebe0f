import os
import signal
from pathlib import Path

import pytest
import torch

import own_network
from dinokit.data.support.errors import InputError, StoppedError
from dinokit.operators import load_operator, train
from dinokit.operators.training import meeting, optimizers
from dinokit.operators.training.folder import RunFolder
from launch import DINOKIT, TORCHRUN, finish, run, start, wait_until

SMALL = {"width": 8, "depth": 1, "epochs": 4, "batch_size": 7, "device": "cpu"}


def words(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def timeless(history):
    return [row | {"seconds": 0} for row in history]


@pytest.mark.parametrize(
    "choice",
    [
        {},
        {"optimizer": "adam"},
        {"optimizer": "muon"},
        {"optimizer": "dan"},
        {"optimizer": "ngnmd", "batch_growth": "norm-test"},
        {"network": own_network.build},
    ],
    ids=["soap", "adam", "muon", "dan", "norm-test", "dropout"],
)
def test_a_run_stopped_twice_equals_an_unbroken_one(toy_data, tmp_path, choice):
    for epoch in (0, 2):  # Within the first epoch, and at the end of the second.

        def stop(stage, done, total, epoch=epoch):
            if stage == "Training" and done >= epoch:
                os.kill(os.getpid(), signal.SIGTERM)

        with pytest.raises(StoppedError, match="same command again"):
            train(toy_data, tmp_path, progress=stop, **SMALL | choice)
    resumed, whole = (train(toy_data, out, **SMALL | choice) for out in (tmp_path, None))
    weights = resumed.operator.state_dict(), whole.operator.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert timeless(resumed.history) == timeless(whole.history)


def test_a_default_rate_that_diverges_is_halved_also_across_a_stop(
    toy_data, tmp_path, monkeypatch, caplog
):
    settings = SMALL | {"batch_size": 120, "epochs": 40, "precision": "float32"}

    def stop_after_a_restart(stage, done, total):
        if caplog.records and done == 30:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setitem(optimizers._TUNED["soap"], "full_batch_lr", 1.0)
    with pytest.raises(StoppedError):
        train(toy_data, tmp_path, progress=stop_after_a_restart, **settings)
    resumed = train(toy_data, tmp_path, **settings)
    restarts = caplog.text.count("starts again at half the rate")
    assert restarts > 0
    direct = train(toy_data, lr=1.0 / 2**restarts, **settings)
    weights = resumed.operator.state_dict(), direct.operator.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_loss_keeps_the_gradient_sync_of_ddp(toy_data, tmp_path):
    (script := tmp_path / "ddp.py").write_text("""
import sys, torch
import torch.distributed.nn  # Loaded any later, it would keep the group from ending.
from dinokit.data import open_dataset
from dinokit.operators import build_operator, derivative_informed_loss, reduce_samples
torch.distributed.init_process_group("gloo")
data = open_dataset(sys.argv[1]).subset(slice(20))
operator = build_operator(data)
samples, params = reduce_samples(operator, data), list(operator.parameters())
for param in params:
    param.data += 0.01 * torch.randn_like(param)
model = torch.nn.parallel.DistributedDataParallel(operator.reduced)
whole = torch.autograd.grad(derivative_informed_loss(operator.reduced, samples), params)
own = samples.take(torch.arange(torch.distributed.get_rank(), 20, 2))
derivative_informed_loss(model, own).backward()
torch.testing.assert_close(tuple(param.grad for param in params), whole)
del model  # So would this, and gloo's threads could then abort the exit.
torch.distributed.destroy_process_group()
""")
    run(*TORCHRUN, script, toy_data.path).succeeded()


def test_ranks_join_again_and_leave_no_threads(toy_data):
    script = Path(__file__).with_name("training_again.py")
    job = "--max-restarts=1", script, toy_data.path
    assert run(*TORCHRUN, *job).succeeded().out.count("finished") == 2


def test_a_second_run_on_a_busy_folder_is_refused_before_it_writes(toy_data, tmp_path):
    with RunFolder(tmp_path).reserved():
        before = sorted(tmp_path.iterdir())
        with pytest.raises(InputError, match="in use"):
            train(toy_data, tmp_path, **SMALL)
        assert sorted(tmp_path.iterdir()) == before
    train(toy_data, tmp_path, **SMALL)


def test_a_killed_command_resumes_to_the_same_model(toy_data, tmp_path, command):
    settings = SMALL | {"epochs": 20, "checkpoint_seconds": 0}
    process = start(*DINOKIT, "train", toy_data.path, "--out", tmp_path, *words(settings))
    wait_until((tmp_path / "history.csv").exists, process)
    process.kill()
    finish(process)
    assert not (tmp_path / "operator.safetensors").exists()
    command("train", toy_data.path, "--out", tmp_path, *words(settings)).succeeded()
    weights = load_operator(tmp_path), train(toy_data, **settings).operator
    torch.testing.assert_close(*(op.state_dict() for op in weights), rtol=0, atol=0)


@pytest.mark.parametrize(
    "choice",
    [
        {"optimizer": "adam"},
        {"optimizer": "dan", "batch_growth": "norm-test"},
        {"epochs": 1, "batch_size": 21, "lr": 2.5e-3},
    ],
    ids=["adam", "dan", "soap"],
)
def test_two_ranks_equal_one_process(toy_data, tmp_path, choice):
    settings = SMALL | {"precision": "float32", "directions": 2, "epochs": 2} | choice
    job = "-m", "dinokit.cli", "train", toy_data.path, "--out", tmp_path, *words(settings)
    printed = run(*TORCHRUN, *job).succeeded().out
    assert printed.count("The worst samples") == 1
    alone, m = train(toy_data, **settings).operator, toy_data.parameters[:20]
    pair = load_operator(tmp_path).value_and_jacobian(m)
    torch.testing.assert_close(pair, alone.value_and_jacobian(m), atol=2e-5, rtol=0)


def test_the_ranks_of_mpiexec_are_one_job(toy_data, tmp_path):
    settings, out = SMALL | {"precision": "float32", "epochs": 2, "lr": 1.3e-3}, tmp_path / "run"
    (out / ".ranks").mkdir(parents=True)
    for left_by_a_killed_job in ("answer", "rank-1"):
        (out / ".ranks" / left_by_a_killed_job).write_text("0 0")
    job = *DINOKIT, "train", toy_data.path, "--out", out, *words(settings)
    printed = run(*job, ranks=2).succeeded()
    assert printed.out.count("The worst samples") == printed.err.count("Training: 2/2") == 1
    assert not (out / ".ranks").exists()
    alone, m = train(toy_data, **settings).operator, toy_data.parameters[:20]
    pair = load_operator(out).value_and_jacobian(m)
    torch.testing.assert_close(pair, alone.value_and_jacobian(m), atol=2e-5, rtol=0)


def test_a_rank_that_nobody_joins_trains_alone(toy_data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(meeting, "_PATIENCE", 0.1)
    for name, value in {"PMI_SIZE": "2", "PMI_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert train(toy_data, tmp_path, **SMALL).test is not None
    assert "rank 1 works alone" in caplog.text
