import json

import pytest

from launch import DINOKIT, run


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("generate", "ratio to FEniCSx"),
        ("scaling", "speed of 2 ranks over 1"),
        ("step", "like for like"),
        ("train", "sooner by"),
        ("accuracy", "without Jacobians"),
        ("optimizers", "dinokit SOAP update ms"),
        ("infer", "vmap(jacrev) ms"),
        ("posteriors", "95% intervals cover"),
        ("sizes", "small"),
        ("operators", "mean relative error"),
        ("coarse", "output error"),
        ("control", "true CVaR"),
        ("design", "true gain"),
    ],
)
def test_a_benchmark_runs_at_its_quick_size(command, name, column):
    rows = json.loads(command("benchmark", name, "--quick", "--json").succeeded().out)
    added = [row[column] for row in rows if "added MB" in row]  # A small call may add none.
    assert not added or min(added) >= 0 < max(added)
    values = [row[column] for row in rows if column in row and "added MB" not in row]
    assert values
    assert min(values) > 0
    tolerance = 1e-5 if name == "infer" else 1e-6  # Operators work in float32.
    assert all(row.get("Jacobians differ by", 0) < tolerance for row in rows)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_jax_trains_on_the_same_loss(device):
    # In a process of its own, since JAX's threads would make this one unsafe to fork.
    printed = run(*DINOKIT, "benchmark", "jax", "--quick", "--device", device, "--json").succeeded()
    rows = json.loads(printed.out)
    assert min(row["against a jitted step"] for row in rows) > 0
    assert rows[0]["losses differ by"] < (1e-5 if device == "cpu" else 1e-3)


@pytest.mark.cuda
def test_the_step_benchmark_runs_on_a_gpu(command):
    printed = command("benchmark", "step", "--quick", "--device", "cuda", "--json").succeeded()
    assert min(row["ms"] for row in json.loads(printed.out)) > 0
