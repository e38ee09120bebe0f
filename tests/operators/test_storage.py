import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import own_network
import toy
from dinokit.data.store.model_file import read_tree, write_tree
from dinokit.data.support.errors import ModelFileError
from dinokit.operators import load_operator, save_operator, train
from launch import python

TINY = {"width": 8, "depth": 1, "epochs": 1, "device": "cpu"}
PREDICT = """
import pickle, sys, numpy, torch
from dinokit.operators import load_operator
pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
operator, m = load_operator(sys.argv[1]), numpy.load(sys.argv[2])
assert not operator.training
with torch.no_grad():
    q, J = operator(m), operator.jacobian(m)
numpy.savez(sys.argv[3], q=q, J=J, x=operator.parameter_coordinates)
"""


def test_a_new_process_needs_only_the_model_file(tmp_path):
    data = toy.write_dataset(tmp_path / "data", 30)
    operator, m = train(data, tmp_path / "run", **TINY).operator, data.parameters[:3]
    np.save(tmp_path / "m.npy", m)
    (tmp_path / "run" / "operator.safetensors").rename(tmp_path / "moved")
    for folder in ("data", "run"):
        shutil.rmtree(tmp_path / folder)
    python(PREDICT, "moved", "m.npy", "found.npz", cwd=tmp_path).succeeded()
    found = np.load(tmp_path / "found.npz")
    assert np.array_equal(found["q"], operator(m).detach())
    assert np.array_equal(found["J"], operator.jacobian(m).detach())
    assert np.array_equal(found["x"], toy.Toy().nodes)


@pytest.mark.parametrize("architecture", ["mlp", "deeponet", "reduced-fno"])
def test_each_architecture_round_trips(toy_data, tmp_path, architecture):
    operator, m = train(toy_data, architecture=architecture, **TINY).operator, toy_data[:3]
    save_operator(operator, tmp_path / "file")
    assert torch.equal(load_operator(tmp_path / "file")(m["parameters"]), operator(m["parameters"]))


def test_an_own_network_round_trips_and_is_asked_for(toy_data, tmp_path):
    operator = train(toy_data, tmp_path, network=own_network.build, **TINY).operator
    m = toy_data.parameters[:3]
    assert torch.equal(load_operator(tmp_path, network=own_network.build)(m), operator(m))
    with pytest.raises(ModelFileError, match="your own Sequential"):
        load_operator(tmp_path)
    with pytest.raises(ModelFileError, match="do not fit"):
        load_operator(tmp_path, network=torch.nn.Linear)


@pytest.mark.parametrize("layer", [torch.nn.Tanh(), torch.nn.GELU("tanh")])
def test_an_edited_own_network_is_refused(toy_data, tmp_path, layer):
    def edited(inputs, outputs):
        network = own_network.build(inputs, outputs)
        network[2] = layer
        return network

    edited.__qualname__, edited.__module__ = "build", "own_network"
    train(toy_data, tmp_path, network=own_network.build, **TINY)
    with pytest.raises(ModelFileError, match="code has changed"):
        load_operator(tmp_path, network=edited)
    with pytest.raises(ModelFileError, match="code has changed"):
        train(toy_data, tmp_path, network=edited, **TINY)


def test_an_own_network_may_store_what_is_not_finite(toy_data, tmp_path):
    marks = torch.tensor([torch.nan, -torch.inf])

    def build(inputs, outputs):
        network = own_network.build(inputs, outputs)
        network.register_buffer("marks", marks.clone())
        return network

    train(toy_data, tmp_path, network=build, **TINY)
    stored = load_operator(tmp_path, network=build).reduced.network.marks
    torch.testing.assert_close(stored, marks, equal_nan=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: (2**62).to_bytes(8, "little") + content[8:],
        lambda content: safetensors.numpy.save({"weight": np.ones(3)}),
        lambda content: b"",
    ],
    ids=["truncated", "flipped bit", "absurd header", "foreign", "empty"],
)
def test_a_damaged_file_is_refused(trained, tmp_path, damage):
    (tmp_path / "file").write_bytes(damage((trained[1] / "operator.safetensors").read_bytes()))
    with pytest.raises(ModelFileError, match="is damaged"):
        load_operator(tmp_path / "file")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tree: tree["output_basis"].mean.fill(np.nan), "output_mean is not finite"),
        (lambda tree: vars(tree["input_basis"]).update(mean=np.ones(2)), "input basis do not fit"),
        (lambda tree: tree["architecture"].update(width=8192, depth=64), "too few weights"),
        (lambda tree: tree.pop("description"), "no 'description'"),
    ],
)
def test_an_intact_file_with_wrong_contents_is_refused(trained, tmp_path, command, change, cause):
    change(tree := read_tree(trained[1] / "operator.safetensors", torch.tensor))
    write_tree(tmp_path / "file", tree)
    with pytest.raises(ModelFileError, match=cause):
        load_operator(tmp_path / "file")
    command("info", tmp_path / "file").refused(cause)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "file", {"dinokit_format_version": "99"})
    with pytest.raises(ModelFileError, match=r"version 99.*Upgrade"):
        load_operator(tmp_path / "file")
