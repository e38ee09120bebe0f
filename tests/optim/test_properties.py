"""Laws that hold for all inputs, tried on drawn ones."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dinokit import optim
from dinokit.optim.newton.averaging import safeguarded_solve

from . import zoo

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**16)
magnitudes = st.floats(-6, 6).map(lambda exponent: 10**exponent)


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def moved(build, gradients, losses, sizes=None):
    """Return the weights, from 0, after steps with these gradients and losses."""
    sizes = sizes or [gradients.shape[1]]
    params = [torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    optimizer = build(params)
    for gradient, loss in zip(gradients, losses, strict=True):
        for param, part in zip(params, gradient.split(sizes), strict=True):
            param.grad = part.clone()
        optimizer.step(loss=loss)
    return torch.cat(params).detach()


@quick
@given(seeds, magnitudes, magnitudes, magnitudes)
def test_ngn_step_is_the_harmonic_blend_of_lr_and_polyaks(seed, lr, loss, length):
    gradient = length * normal(seed, 1, 5)
    size = moved(lambda p: optim.NGN(p, lr=lr), gradient, [loss]).norm() / gradient.norm()
    cap = min(lr, 2 * loss / gradient.square().sum().item())
    assert cap / 2 * (1 - 1e-12) <= size <= cap * (1 + 1e-12)


@quick
@given(seeds, magnitudes, st.sampled_from(["NGN", "NGNM", "NGND", "SPSMax", "IAM", "Momo"]))
def test_scaling_the_loss_is_scaling_the_rate(seed, factor, name):
    gradients, losses, build = normal(seed, 3, 5), normal(seed + 1, 3).exp(), getattr(optim, name)
    scaled = moved(lambda p: build(p, lr=1 / factor), factor * gradients, factor * losses)
    zoo.assert_close(scaled, moved(lambda p: build(p, lr=1.0), gradients, losses))


@quick
@given(
    seeds,
    st.lists(st.sampled_from([0, 1, 2, 31, 30_000, 2**15, 70_001]), min_size=1, max_size=4),
    st.sampled_from(list(zoo.LOSS_ONLY)),
)
def test_the_split_into_tensors_does_not_matter(seed, sizes, name):
    gradients, losses = normal(seed, 2, sum(sizes)), normal(seed + 1, 2).exp()
    build = zoo.LOSS_ONLY[name]
    zoo.assert_close(moved(build, gradients, losses, sizes), moved(build, gradients, losses))


@quick
@given(
    st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=1, max_size=4),
    st.floats(0, 2.0**80, width=32),
    st.sampled_from(list(zoo.LOSS_ONLY)),
)
def test_extreme_numbers_leave_the_weights_finite(gradient, loss, name):
    x = torch.ones(len(gradient), requires_grad=True)
    optimizer, x.grad = zoo.LOSS_ONLY[name]([x]), torch.tensor(gradient)
    for _ in range(2):
        optimizer.step(loss=loss)
    assert x.isfinite().all()


@quick
@given(seeds, st.integers(1, 6), st.integers(0, 6), magnitudes, st.none() | magnitudes)
def test_the_safeguarded_step_descends_for_any_symmetric_matrix(seed, size, rank, scale, floor):
    factor, gradient = normal(seed, size, rank), normal(seed + 1, size)
    matrix = scale * factor * normal(seed + 2, rank) @ factor.T
    step = safeguarded_solve(matrix, gradient, floor)
    assert 0 < step @ gradient < torch.inf
    assert floor is None or step.norm() <= 1.01 * gradient.norm() / floor


@quick
@given(st.integers(1, 60), st.lists(st.integers(1, 80), min_size=1, max_size=8), st.integers(0, 8))
def test_any_schedule_and_any_resume_visit_each_index_once(samples, sizes, stop):
    rule = optim.GrowthSchedule(dict(enumerate(sizes)))
    first, second = (optim.GrowingBatchSampler(samples, rule) for _ in range(2))
    seen = []
    for _, batch in zip(range(stop), first, strict=False):
        seen += batch
        first.step()
    second.load_state_dict(first.state_dict())
    if second.epoch == 0:
        seen += [index for batch in second for index in batch]
    assert sorted(seen) == list(range(samples))
