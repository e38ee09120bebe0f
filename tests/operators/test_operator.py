import numpy as np
import pytest
import torch
from torch import nn

import own_network
from dinokit.data import InputError
from dinokit.operators import (
    Samples,
    TrainingSettings,
    build_operator,
    derivative_informed_loss,
    random_directions,
)
from dinokit.optim import DAN

KINDS = ["residual", "mlp", "deeponet", "reduced-fno", "own"]


def random_operator(data, kind, **settings):
    own = kind == "own"
    chosen = TrainingSettings(architecture=None if own else kind, width=8, depth=2, **settings)
    operator = build_operator(data, chosen, network=own_network.build if own else None)
    torch.manual_seed(0)
    for param in operator.parameters():
        param.data += 0.2 * torch.randn_like(param)
    return operator.eval()


def physical(data, rows):
    return Samples(*(torch.tensor(array).double() for array in data.subset(rows)[:].values()))


@pytest.mark.parametrize("output_rank", [None, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_jacobian_matches_finite_differences(toy_data, kind, output_rank):
    operator = random_operator(toy_data, kind, output_rank=output_rank).double()
    m, steps = torch.tensor(toy_data.parameters[:3]), 1e-6 * torch.eye(49, dtype=torch.float64)
    differences = (operator(m[:, None] + steps) - operator(m[:, None] - steps)).mT / 2e-6
    torch.testing.assert_close(operator.jacobian(m), differences, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_jacobians_agree_in_every_grad_mode(toy_data, kind, mode):
    operator, m = random_operator(toy_data, kind), toy_data.parameters[:3]
    expected = operator.jacobian(m)
    with mode():
        torch.testing.assert_close(operator.jacobian(m), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_the_loss_matches_torch_func(toy_data, kind):
    operator, batch = random_operator(toy_data, kind).double(), physical(toy_data, slice(4))
    jacobians = torch.func.vmap(torch.func.jacrev(operator))(batch.inputs)
    errors = operator(batch.inputs) - batch.outputs, jacobians - batch.jacobians
    plain = sum(error.square().sum() for error in errors) / 4
    ours, params = derivative_informed_loss(operator, batch), list(operator.parameters())
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, params) for loss in (ours, plain)))


def test_the_loss_weighs_columns_and_takes_each_samples_root():
    def nothing(m, directions):
        return 0 * m, 0 * directions

    values = torch.tensor([[2.0, 0.0], [0.0, 0.0]])
    jacobians = torch.tensor([[[1.0, 1.0], [0.0, 1.0]], [[0.0, 0.0], [2.0, 0.0]]])
    batch = Samples(values, values, jacobians, jacobian_weights=torch.tensor([[1.0, 2.0]] * 2))
    assert derivative_informed_loss(nothing, batch) == pytest.approx((9 + 4) / 2)
    assert derivative_informed_loss(nothing, batch, root=True) == pytest.approx((3 + 2) / 2)


def test_random_directions_have_no_bias(toy_data):
    operator = random_operator(toy_data, "residual").double()
    one = physical(toy_data, [0])
    one = one._replace(output_weights=torch.zeros(1))
    many = one.take(torch.zeros(20000, dtype=torch.long))
    directions = random_directions(20000, 2, 6, generator=torch.Generator().manual_seed(0))
    sketched = derivative_informed_loss(operator, many, directions).item()
    assert sketched == pytest.approx(derivative_informed_loss(operator, one).item(), rel=0.02)


def test_bfloat16_products_give_float32_results(toy_data):
    operator, m = random_operator(toy_data, "residual"), toy_data.parameters[:5]
    with torch.autocast("cpu", torch.bfloat16):
        low = operator.value_and_jacobian(m)
    for ours, exact in zip(low, operator.value_and_jacobian(m), strict=True):
        assert ours.dtype == torch.float32
        assert 0 < (ours - exact).norm() < 0.02 * exact.norm()


def test_dan_steps_a_compiled_operator_as_it_does_an_eager_one(toy_data):
    batch, weights = physical(toy_data, slice(8)), []
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="aot_eager")):
        operator = random_operator(toy_data, "residual").double()
        model, optimizer = wrap(operator), DAN(operator.parameters(), lr=1e-2)
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.backward(lambda model=model: derivative_informed_loss(model, batch))
            optimizer.step()
        weights.append(list(operator.parameters()))
    torch.testing.assert_close(*weights)


def test_many_jacobians_need_no_private_operation_of_torch(trained, toy_data, monkeypatch):
    operator, m = trained[0].operator, toy_data.parameters[:60]
    with torch.no_grad():
        quick = operator.jacobian(m)
        monkeypatch.setattr(torch.ops, "mkldnn", object())
        torch.testing.assert_close(operator.jacobian(m), quick)


def test_one_parameter_and_any_batch_shape(trained, toy_data):
    operator, m = trained[0].operator, toy_data.parameters[:6]
    assert operator(m[0]).shape == (6,)
    assert operator.jacobian(m.reshape(2, 3, 49)).shape == (2, 3, 6, 49)
    assert operator(m[:0]).shape == (0, 6)


def test_parameters_of_another_mesh_are_refused(trained):
    with pytest.raises(InputError, match=r"\(batch, 49\)"):
        trained[0].operator(np.zeros((2, 50)))


def test_a_network_of_the_wrong_size_is_refused(toy_data):
    with pytest.raises(InputError, match="must map"):
        build_operator(toy_data, network=nn.Linear(3, 3))


def test_batch_normalisation_is_refused(toy_data):
    operator = build_operator(
        toy_data, network=lambda a, b: nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b))
    )
    with pytest.raises(InputError, match="LayerNorm"):
        operator.jacobian(toy_data.parameters[:4])
