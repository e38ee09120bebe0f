"""Curvature estimates against dense Hessians, and when they are taken."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dinokit.optim import (
    DAN,
    DAN2,
    NGNDAN,
    AdaHessian,
    AveragedNewton,
    DiagonalNewton,
    HessianBatches,
)
from dinokit.optim.curvature.dense import dense_hessian
from dinokit.optim.curvature.graph import GradientGraph
from dinokit.optim.curvature.hutchinson import random_bytes, random_signs

from . import zoo
from .zoo import assert_close, assert_same, loss_of, plain_step, weights

curvature = pytest.mark.parametrize("build", zoo.CURVATURE.values(), ids=list(zoo.CURVATURE))


def averaged_diagonal(matrix, steps, **options):
    x = torch.ones(len(matrix), dtype=torch.float64, requires_grad=True)
    optimizer = DAN([x], lr=0.0, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(x @ matrix @ x / 2)
        optimizer.step()
    return optimizer.state[x]["scale"]


@pytest.mark.parametrize(("steps", "options"), [(400, {}), (1, {"probes": 400})])
def test_probes_are_fresh(steps, options):
    """One reused probe would give 0.1 or 1.9."""
    matrix = torch.tensor([[1, 0.9], [0.9, 1]], dtype=torch.float64)
    assert averaged_diagonal(matrix, steps, **options).tolist() == pytest.approx([1, 1], abs=0.14)


def test_first_estimate_of_a_diagonal_is_exact():
    diagonal = torch.tensor([0.5, 3.0, -2.0], dtype=torch.float64)
    assert_close(averaged_diagonal(diagonal.diag(), 1), diagonal.abs(), 1e-14)


def test_signs_are_independent_and_leave_the_global_generator_alone():
    params, state = [torch.empty(3, 3), torch.empty(11)], torch.get_rng_state()
    draws = [random_signs(params, random_bytes(params, 0, k)) for k in range(2000)]
    signs = torch.stack([torch.cat([sign.flatten() for sign in draw]) for draw in draws])
    assert_same(torch.get_rng_state(), state)
    assert set(signs.flatten().tolist()) == {-1, 1}
    assert signs.mean(0).abs().max() < 0.09
    assert (signs.T @ signs / 2000 - torch.eye(20)).abs().max() < 0.09


def test_the_seed_decides_the_probes():
    runs = [zoo.trained(lambda p, seed=seed: DAN(p, seed=seed)) for seed in (1, 1, 2)]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_a_hessian_is_taken_every_so_many_steps(probes):
    model, counts = zoo.network(), []
    optimizer = DAN(model.parameters(), hessian_every=3, probes=2)
    for batch in zoo.batches(7):
        plain_step(model, optimizer, batch)
        counts.append((optimizer.hessian_updates, len(probes)))
    assert counts == [(1, 2)] * 3 + [(2, 4)] * 3 + [(3, 6)]


@pytest.mark.parametrize("order", ["cyclic", "random"])
def test_a_separate_batch_gives_the_curvature_and_not_the_gradient(order):
    curvatures = torch.arange(1.0, 13.0, dtype=torch.float64).view(6, 2)
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    optimizer = DAN([x], lr=0.1, average="signed", hessian_every=2, safeguard=False)
    batches, used, expected = HessianBatches(6, 2, order=order), [], x.detach().clone()

    def hessian_loss():
        used.append(batches[optimizer.hessian_updates])
        return (curvatures[used[-1]] * x**2).sum(1).mean() / 2

    for _ in range(6):
        optimizer.zero_grad()
        optimizer.probe(hessian_loss)
        assert x.grad is None
        optimizer.backward(100 * x.square().sum() / 2)
        optimizer.step()
        expected -= 0.1 * 100 * expected / curvatures[torch.cat(used)].mean(0)
        assert_close(x.detach(), expected)
    assert len(used) == 3


def test_cyclic_batches_wrap_round_one_order_and_random_ones_do_not():
    cyclic = torch.cat([HessianBatches(10, 4)[k] for k in range(5)]).tolist()
    assert cyclic[:10] == cyclic[10:] != sorted(cyclic[:10]) == list(range(10))
    assert HessianBatches(10, 4, shuffle=False)[2].tolist() == [8, 9, 0, 1]
    for samples in (10, 100):
        draws = torch.stack([HessianBatches(samples, 4, order="random")[k] for k in range(1000)])
        assert all(len(set(draw)) == 4 for draw in draws.tolist())
        counts = draws.flatten().bincount(minlength=samples)
        assert (counts - 4000 / samples).abs().max() < 4 * (4000 / samples) ** 0.5


@pytest.mark.parametrize("kind", [DAN, DAN2, DiagonalNewton, NGNDAN, AdaHessian])
@pytest.mark.parametrize(
    "loss", [nn.L1Loss(), nn.HuberLoss(delta=0.05), lambda y, t: (1 - y * t.sign()).relu().mean()]
)
def test_a_loss_without_curvature_falls(kind, loss):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1)), torch.randn(64, 3)
    optimizer, values = kind(model.parameters()), []
    for _ in range(60):
        optimizer.zero_grad()
        values.append(optimizer.backward(loss(model(x), x[:, :1].sin())).item())
        optimizer.step()
    assert values[-1] < values[0]


@pytest.mark.parametrize(("safeguard", "expected"), [(True, 0.99), (False, -99.0)])
def test_the_published_rule_divides_by_eps_where_there_is_no_curvature(safeguard, expected):
    x = torch.ones(1, requires_grad=True)
    optimizer = DAN([x], safeguard=safeguard)
    optimizer.backward(x.abs().sum())
    optimizer.step()
    assert x.item() == pytest.approx(expected)


def test_dense_hessian_equals_torch_func():
    model, (batch,) = zoo.network(), zoo.batches(1)
    params = dict(model.named_parameters())

    def loss(x):
        parts = x.split([param.numel() for param in params.values()])
        shaped = {
            name: part.view_as(params[name]) for name, part in zip(params, parts, strict=True)
        }
        return loss_of(lambda inputs: torch.func.functional_call(model, shaped, inputs), batch)

    graph = GradientGraph(loss_of(model, batch))
    expected = torch.func.jacrev(torch.func.grad(loss))(weights(model))
    assert_close(dense_hessian(graph, list(params.values())), expected)


@curvature
def test_fused_attention_is_refused_with_the_way_out(build):
    x = torch.randn(1, 1, 3, 4, requires_grad=True)
    optimizer = build([x])
    with pytest.raises(RuntimeError, match=r"fused attention.*lambda"):
        optimizer.backward(nn.functional.scaled_dot_product_attention(x, x, x).sum())
    assert x.grad is None


def test_reentrant_checkpointing_is_refused_with_the_way_out():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        DAN([x]).backward(checkpoint(torch.sin, x, use_reentrant=True).sum())


def test_a_function_without_second_derivative_is_refused():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, upstream):
            return 2 * ctx.saved_tensors[0] * upstream

    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        DAN([x]).backward(Square.apply(x).sin().sum())


def test_a_compiled_model_trains_as_the_eager_one():
    build, model = zoo.ALL["DAN-periodic"], zoo.network()
    compiled, optimizer = torch.compile(model, backend="aot_eager"), build(model.parameters())
    for batch in zoo.batches(4):
        optimizer.zero_grad()
        optimizer.backward(lambda batch=batch: loss_of(compiled, batch))
        optimizer.step()
    assert_close(weights(model), zoo.trained(build))


@curvature
def test_a_hook_on_a_weight_acts_once_on_its_gradient(build):
    model, (batch,) = zoo.network(), zoo.batches(1)
    (expected,) = torch.autograd.grad(loss_of(model, batch), model[0].weight)
    model[0].weight.register_hook(lambda gradient: 2 * gradient)
    build(model.parameters()).backward(loss_of(model, batch))
    assert_close(model[0].weight.grad, 2 * expected)


@curvature
def test_infinite_curvature_is_refused(build):
    x = torch.zeros(2, requires_grad=True)
    optimizer = build([x])
    optimizer.probe(lambda: x.pow(1.5).sum())
    optimizer.backward((x - 1).square().sum())
    with pytest.raises(FloatingPointError, match="curvature"):
        optimizer.step()
    assert x.tolist() == [0, 0]


def test_a_model_too_large_for_a_dense_hessian_is_pointed_to_dan():
    with pytest.raises(ValueError, match=r"1000000 unknowns.*DAN"):
        AveragedNewton([torch.empty(10**6, requires_grad=True)])
