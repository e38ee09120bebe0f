"""UM-Bridge in both directions. Every server here listens on the loopback address."""

import signal

import numpy as np
import pytest
import requests
import torch
import umbridge

import launch
from dinokit.data import DinokitError, InputError, SolveError, UniformPrior, open_dataset
from dinokit.operators import Server, save_operator
from dinokit.operators.decisions.served import Served
from dinokit.pde import UMBridgeModel, generate
from parted import Parted

M = Parted().prior.sample(np.random.default_rng(0))


class Fussy(Parted):
    def linearize(self, m):
        if m[-1] > 0.9:
            raise SolveError("The pump ran dry.")
        return super().linearize(m)


@pytest.fixture(scope="module")
def server():
    with Server(Fussy(), port=0) as running:
        yield running


def test_the_command_serves_the_operators_own_values_and_derivatives(parted_operator, tmp_path):
    save_operator(parted_operator, tmp_path / "model")
    process = launch.start(*launch.DINOKIT, "serve", tmp_path / "model", "--port", 0)
    try:
        url = process.stdout.readline().split()[3].rstrip(",")
        assert url.startswith("http://127.0.0.1:")
        with torch.no_grad():
            q, jacobian = (part.numpy() for part in parted_operator.value_and_jacobian(M))
        client, w, dm = umbridge.HTTPModel(url, "forward"), np.arange(15.0), np.cos(np.arange(14))
        assert client([M.tolist()])[0] == pytest.approx(q, rel=1e-6)
        close = {"rel": 1e-4, "abs": 1e-5}
        assert client.gradient(0, 0, [M.tolist()], w.tolist()) == pytest.approx(
            w @ jacobian, **close
        )
        found = client.apply_jacobian(0, 0, [M.tolist()], dm.tolist())
        assert found == pytest.approx(jacobian @ dm, **close)
    finally:
        process.send_signal(signal.SIGINT)
    assert "Traceback" not in launch.finish(process).succeeded().err


@pytest.mark.parametrize("name", ["forward", "forward_parts"])
@pytest.mark.parametrize("lacking", [None, "supports_gradient", "supports_apply_jacobian"])
def test_a_served_model_comes_back_as_it_was(server, monkeypatch, name, lacking):
    if lacking:
        monkeypatch.setattr(Served, lacking, lambda self: False)
    remote, own = UMBridgeModel(server.url, name).linearize(M), Parted().linearize(M)
    assert np.array_equal(remote.value, own.value)
    assert remote.jacobian() == pytest.approx(own.jacobian(), rel=1e-12)
    assert remote.jvp(np.ones((14, 2))) == pytest.approx(own.jvp(np.ones((14, 2))), rel=1e-10)
    assert remote.vjp(np.ones(15)) == pytest.approx(own.vjp(np.ones(15)), rel=1e-10)


def test_a_url_is_a_problem_of_generate(server, command, tmp_path):
    (tmp_path / "prior.py").write_text(
        "from dinokit.data import UniformPrior\n"
        "def make():\n    return [UniformPrior(0.5, 2), UniformPrior(0, 1)]\n"
    )
    words = "generate", server.url, "--samples", 12, "--out", tmp_path / "data"
    command(*words).refused("no prior")
    settings = f"prior={tmp_path}/prior.py:make", "name=forward_parts", "max_failures=0.5"
    command(*words, *(word for one in settings for word in ("--set", one))).succeeded()
    data = open_dataset(tmp_path / "data")
    assert len(data) + len(data.failures) == 12
    assert "ran dry" in str(data.failures)
    assert data.description.parameters.names == ["input_0", "input_1"]
    own = Parted().linearize(data.parameters[3])
    assert data.outputs[3] == pytest.approx(own.value)
    assert data.jacobians[3] == pytest.approx(own.jacobian(), rel=1e-5)


def test_a_server_without_derivatives_supplies_values(server, monkeypatch, tmp_path):
    for feature in ("supports_gradient", "supports_apply_jacobian"):
        monkeypatch.setattr(Served, feature, lambda self: False)
    model = UMBridgeModel(server.url, prior=UniformPrior(0.1, 0.8))
    with pytest.raises(InputError, match="jacobians=none"):
        generate(model, tmp_path / "with", samples=2)
    assert len(generate(model, tmp_path / "without", samples=2, jacobians="none")) == 2


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("Evaluate", {"input": [[1.0] * 13]}, 400),
        ("Evaluate", {"input": [[1.0] * 14] * 2}, 400),
        ("Evaluate", {"input": [1.0]}, 400),
        ("Evaluate", {"input": [["1"] * 14]}, 400),
        ("Evaluate", {"input": [[10**400] * 14]}, 400),
        ("Evaluate", {"input": [[0.5] * 14], "config": {"level": 2}}, 400),
        ("Evaluate", {"input": [[1.0] * 50_000]}, 413),
        ("Evaluate", {}, 400),
        ("Gradient", {"input": [[0.5] * 14], "sens": [1.0], "outWrt": 0, "inWrt": 0}, 400),
        ("Gradient", {"input": [[0.5] * 14], "sens": [1.0] * 15, "outWrt": 1, "inWrt": 0}, 400),
        ("ApplyJacobian", {"input": [[0.5] * 14], "vec": [1.0] * 14, "outWrt": "0"}, 400),
        ("EvaluateShMem", {}, 404),
    ],
)
def test_a_wrong_request_is_refused_and_the_server_goes_on(server, path, body, status):
    answer = requests.post(f"{server.url}/{path}", json={"name": "forward"} | body, timeout=60)
    assert answer.status_code == status
    assert answer.json()["error"]["message"]
    assert len(umbridge.HTTPModel(server.url, "forward")([M.tolist()])[0]) == 15


def test_mistakes_with_addresses_are_named(server):
    assert requests.post(f"{server.url}/Evaluate", data="[[", timeout=60).status_code == 400
    with pytest.raises(InputError, match="already in use"):
        Server(Parted(), port=int(server.url.rpartition(":")[2]))
    with pytest.raises(InputError, match="nearest is 'forward'"):
        UMBridgeModel(server.url, "foward")
    with Server(Parted(), port=0) as brief:
        model = UMBridgeModel(brief.url)
    with pytest.raises(DinokitError, match="No UM-Bridge server answers") as caught:
        model.linearize(M)
    assert not isinstance(caught.value, SolveError)
