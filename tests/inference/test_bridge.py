import numpy as np
import pytest
import torch
from torch import func

from dinokit.data import InputError
from dinokit.operators import TorchModel, load_operator
from dinokit.pde import load_problem
from toy import Toy


def draws(model, count):
    rng = np.random.default_rng(0)
    return torch.tensor(np.array([model.prior.sample(rng) for _ in range(count)]))


@pytest.mark.parametrize("name", ["toy", "wells"])
def test_gradcheck_in_both_modes(name):
    model = Toy(side=3) if name == "toy" else load_problem(name, cells=2)
    m = draws(model, 2).requires_grad_()
    assert torch.autograd.gradcheck(TorchModel(model), m, check_forward_ad=True)


def test_second_derivatives():
    model = Toy(side=2, sensors=3)
    m = draws(model, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(TorchModel(model), m, check_fwd_over_rev=True)


def test_torch_func_gives_the_closed_form_jacobian():
    model = Toy(side=4)
    function, m = TorchModel(model), draws(model, 3)
    expected = torch.tensor(np.array([model.linearize(row).jacobian() for row in m.numpy()]))
    torch.testing.assert_close(func.vmap(func.jacrev(function))(m), expected)
    torch.testing.assert_close(func.vmap(func.jacfwd(function))(m), expected)
    with torch.inference_mode():
        torch.testing.assert_close(function.jacobian(m), expected)


def test_a_gradient_needs_one_solve_for_each_row(monkeypatch):
    model, calls = Toy(), []
    solve = model.linearize
    monkeypatch.setattr(model, "linearize", lambda m: calls.append(m) or solve(m))
    TorchModel(model)(draws(model, 70).requires_grad_()).sum().backward()
    assert len(calls) == 70


def test_a_model_and_its_operator_are_interchangeable(operator_of):
    toy = Toy()
    m, directions = draws(toy, 6).float(), torch.ones(1, 2, 6)

    def use(function):
        x = m.reshape(2, 3, -1).clone().requires_grad_()
        function(x).square().sum().backward()
        tangent = func.jvp(function, (m,), (m,))[1]
        return x.grad, tangent, function(m[0]), function.jacobian(m), function(m, directions)

    torch.testing.assert_close(use(TorchModel(toy)), use(operator_of(toy)), rtol=1e-4, atol=1e-5)


def test_an_empty_batch_is_refused():
    with pytest.raises(InputError, match="not empty"):
        TorchModel(Toy())(torch.zeros(0, 49))


@pytest.mark.parametrize("batch", [0, 1, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_jacobians_without_a_graph_equal_those_of_autograd(model, batch, dtype):
    operator = load_operator(model).to(dtype)
    m = torch.randn(batch, 49, generator=torch.Generator().manual_seed(0), dtype=dtype)
    with torch.no_grad():
        q, jacobian = operator.value_and_jacobian(m)
    assert jacobian.shape == (batch, 6, 49)
    if batch:
        torch.testing.assert_close(q, operator(m))
        torch.testing.assert_close(jacobian, func.vmap(func.jacrev(operator))(m))


def test_jacobians_without_a_graph_still_pass_through_transforms(model):
    operator, m = load_operator(model), draws(Toy(), 200).float()
    expected = operator.jacobian(m), func.jvp(operator.jacobian, (m,), (m,))[1]
    with torch.no_grad():
        torch.testing.assert_close(func.vmap(operator.jacobian)(m[None])[0], expected[0])
        with torch.autograd.forward_ad.dual_level():
            dual = operator.jacobian(torch.autograd.forward_ad.make_dual(m, m))
            torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual)[1], expected[1])
