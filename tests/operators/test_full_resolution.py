"""The spectral and the attention network, which have no basis in the way."""

import copy

import numpy as np
import pytest
import torch

from blurred import Blurred
from dinokit.data import (
    CosinePrior,
    Description,
    InputError,
    LevelSetPrior,
    Part,
    Space,
    import_dataset,
)
from dinokit.data.grids import points_of
from dinokit.operators import (
    TrainingSettings,
    build_operator,
    evaluate,
    load_operator,
    predict,
    train,
)
from dinokit.operators.networks.overlay import overlay
from dinokit.operators.training.choosing import choose_architecture
from dinokit.pde import generate

QUICK = {"width": 8, "depth": 1, "modes": 3, "epochs": 8, "batch_size": 4, "device": "cpu"}
QUICK |= {"precision": "float32", "validation_samples": 2, "lr": 0.02}
KINDS = [("spectral", 0.0), ("spectral", 0.05), ("attention", 0.05)]


@pytest.fixture(scope="module", params=KINDS, ids=str)
def run(request, tmp_path_factory):
    folder, (kind, skew) = tmp_path_factory.mktemp("full"), request.param
    model = Blurred(skew=skew)
    data = generate(model, folder / "data", samples=40, random_rows=4)
    return model, data, train(data, folder / "model", architecture=kind, **QUICK), folder


def test_it_learns_and_its_file_gives_the_same(run):
    _, data, result, folder = run
    constant = np.linalg.norm(data.outputs[9::10] - data.outputs.mean_row())
    assert result.test.output_error < 0.5 * constant / np.linalg.norm(data.outputs[9::10])
    assert "50 nodal values" in result.summary
    m = data.parameters[:3]
    assert torch.equal(load_operator(folder / "model")(m), result.operator(m))
    assert not predict(result.operator, m, jacobians=True).flagged.any()


@pytest.mark.parametrize(("architecture", "skew"), KINDS)
@pytest.mark.parametrize(("side", "dimension"), [(11, 1), (8, 2), (4, 3)])
def test_rows_match_autograd(tmp_path, architecture, skew, side, dimension):
    data = generate(
        Blurred(side, skew=skew, dimension=dimension), tmp_path, samples=3, random_rows=1
    )
    settings = TrainingSettings(architecture=architecture, width=8, depth=2, modes=2)
    operator, m = build_operator(data, settings).double(), torch.tensor(data.parameters[:2])
    torch.manual_seed(0)
    for param in operator.parameters():
        param.data += 0.2 * torch.randn_like(param)
    expected = torch.func.vmap(torch.func.jacrev(operator))(m)
    torch.testing.assert_close(operator.jacobian(m), expected)
    assert expected.abs().amax(dim=(0, 1)).min() > 0  # Each node is seen.


def test_the_reported_errors_are_those_of_the_definition(run, tmp_path):
    model, _, result, _ = run
    data = generate(model, tmp_path, samples=4, seed=1, random_rows=49)
    m, root = data.parameters[:], model.prior.gaussian.apply_root(np.eye(model.prior.size)).T
    with torch.no_grad():
        own = copy.deepcopy(result.operator).double().jacobian(m).numpy()
    true = np.array([model.linearize(row).jacobian() for row in m])
    wrong, size = (model.shares @ np.square(j[:, :49] @ root).sum(2).T for j in (true - own, true))
    found = evaluate(result.operator, data).parts["blurred"]["jacobian_error"]
    assert found == pytest.approx(np.sqrt(wrong / size), rel=1e-3)


def test_no_result_depends_on_the_units(run, tmp_path):
    model, _, expected, _ = run
    kind = expected.operator.architecture.kind
    units = {"length": 1e-9, "field": 1e12, "rate": 1e-7, "blurred": 1e-12, "total": 1e9}
    data = generate(Blurred(skew=model.skew, **units), tmp_path, samples=40, random_rows=4)
    found = train(data, architecture=kind, **QUICK).test.summary()["parts"]
    for part, errors in expected.test.summary()["parts"].items():
        assert found[part] == pytest.approx(errors, rel=0.3)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_grid_over_a_mesh_keeps_linear_fields_in_any_units(dimension):
    model = Blurred(9, skew=0.05, dimension=dimension)
    field, slope = model.inputs["field"], np.arange(1, 1 + dimension)
    grid, reading, writing = overlay(field)
    places = points_of(grid.axes)
    assert writing.T @ (places @ slope) == pytest.approx(field.points @ slope, abs=1e-8)
    inner = (np.abs(places - 0.5) < 0.35).all(axis=1)
    assert (reading @ np.ones(field.size))[inner] == pytest.approx(1)
    assert (reading @ field.points)[inner] == pytest.approx(places[inner], abs=0.03)
    other = overlay(Blurred(9, skew=0.05, dimension=dimension, length=3e-9).inputs["field"])
    assert other.reading.toarray() == pytest.approx(reading.toarray(), abs=1e-7)


def test_a_grid_over_a_strongly_graded_mesh_stays_small_and_sees_each_node():
    points = np.random.default_rng(0).uniform(size=(900, 2))
    points[:800] *= 1e-4
    _, reading, _ = overlay(Part("graded", 900, points))
    assert reading.shape[0] < 9 * 900
    assert reading.sum(axis=0).min() > 0


def test_a_full_resolution_network_needs_a_field(tmp_path):
    plain = import_dataset({"parameters": np.eye(3), "outputs": np.eye(3)}, tmp_path / "plain")
    with pytest.raises(InputError, match="parameter_coordinates"):
        train(plain, architecture="attention")


class Pointwise:
    """A field that is its own output, which no small basis can hold if it is rough."""

    def __init__(self, levels):
        gaussian = CosinePrior(1 / (1 + np.square(np.indices((27, 27))).sum(axis=0)) ** 2)
        self.prior = LevelSetPrior(gaussian, [1, 2], width=0) if levels else gaussian
        self.space = Space([Part.grid("field", [np.arange(27)] * 2)])

    def describe(self):
        return Description(parameters=self.space, outputs=self.space)

    def linearize(self, m):
        return type("At", (), {"value": m, "vjp": lambda w: w, "jvp": lambda dm: dm})


@pytest.mark.parametrize(("levels", "architecture"), [(True, "spectral"), (False, None)])
def test_the_defaults_follow_from_what_the_bases_leave(tmp_path, levels, architecture):
    rows = {} if levels else {"random_rows": 16}
    data = generate(Pointwise(levels), tmp_path, samples=40, **rows)
    assert data.header.random_rows == 16
    choice = choose_architecture(data, TrainingSettings())
    assert choice.architecture == architecture
    assert "320 input directions leave" in choice.reason
    assert choose_architecture(data, TrainingSettings(input_rank=9)).architecture is None
