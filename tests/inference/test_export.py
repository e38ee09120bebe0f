import numpy as np
import pytest
import torch
from torch import nn

import own_network
from dinokit.data import DinokitError
from dinokit.operators import TrainingSettings, build_operator, export_operator, load_operator
from launch import python
from reference import relative

# None in sys.modules makes any import of that package fail.
WITHOUT = """
import sys
import numpy as np
sys.modules["dinokit"] = None
folder = sys.argv[1]
m = np.load(f"{folder}/m.npy")
"""
RUNNERS = {
    "torch": """
import torch
results = torch.export.load(f"{folder}/export/operator.pt2").module()(torch.tensor(m))
np.savez(f"{folder}/torch.npz", *results)
""",
    "onnx": """
sys.modules["torch"] = None
import onnxruntime
session = onnxruntime.InferenceSession(f"{folder}/export/operator.onnx")
np.savez(f"{folder}/onnx.npz", *session.run(["q", "jacobian"], {"m": m}))
""",
}


def untrained(data, architecture=None, network=None):
    settings = TrainingSettings(architecture=architecture, width=8, depth=1, modes=2)
    operator, generator = build_operator(data, settings, network=network), torch.Generator()
    for weights in operator.parameters():
        nn.init.normal_(weights, std=0.3, generator=generator.manual_seed(0))
    return operator.eval()


def test_both_files_run_without_dinokit(command, model, toy_data, tmp_path):
    command("export", model, "--out", tmp_path / "export").succeeded()
    np.save(tmp_path / "m.npy", m := toy_data.parameters[:7].astype(np.float32))
    operator = load_operator(model).requires_grad_(False)
    expected = operator(m), torch.func.vmap(torch.func.jacrev(operator))(torch.tensor(m))
    for name, code in RUNNERS.items():
        python(WITHOUT + code, tmp_path).succeeded()
        for found, known in zip(np.load(tmp_path / f"{name}.npz").values(), expected, strict=True):
            assert relative(found, known.numpy()) < 1e-5
    nodes = np.loadtxt(tmp_path / "export/parameter_coordinates.csv", delimiter=",", skiprows=1)
    assert np.array_equal(nodes, operator.parameter_coordinates)
    command("export", model, "--out", tmp_path / "export/operator.onnx").refused("--overwrite")
    command("export", model, "--out", tmp_path / "x", "--format", "onx").refused("'onnx'")


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("kind", ["mlp", "deeponet", "spectral", "attention", "own"])
def test_every_network(toy_data, tmp_path, kind, suffix):
    own = kind == "own"
    operator = untrained(toy_data, None if own else kind, own_network.build if own else None)
    export_operator(operator, path := tmp_path / f"operator{suffix}")
    m = torch.tensor(toy_data.parameters[:4]).float()
    if suffix == ".pt2":
        jacobian = torch.export.load(path).module()(m)[1]
    else:
        import onnxruntime

        jacobian = onnxruntime.InferenceSession(path).run(["jacobian"], {"m": m.numpy()})[0]
    assert relative(np.asarray(jacobian), operator.jacobian(m).detach().numpy()) < 1e-4


def test_the_value_alone(model, tmp_path):
    operator, m = load_operator(model), torch.ones(2, 49)
    export_operator(operator, tmp_path / "q.pt2", jacobian=False)
    torch.testing.assert_close(torch.export.load(tmp_path / "q.pt2").module()(m), operator(m))


def test_a_network_that_cannot_be_traced_leaves_no_file(toy_data, tmp_path):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.raises(DinokitError, match="Branching cannot be exported"):
        export_operator(untrained(toy_data, network=Branching), tmp_path / "a.pt2")
    assert not list(tmp_path.iterdir())
