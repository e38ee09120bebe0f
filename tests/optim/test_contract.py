"""What every optimizer promises, whichever loop it runs in."""

import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dinokit import optim

from . import zoo
from .zoo import assert_close, assert_same, loss_of, plain_step, snapshot, trained, weights


def over(cases):
    return pytest.mark.parametrize("build", cases.values(), ids=list(cases))


every = over(zoo.ALL)
needing_loss = over({k: v for k, v in zoo.ALL.items() if k not in zoo.GRADIENT_ONLY})
BOUNDED = zoo.LOSS_ONLY | {name: zoo.ALL[name] for name in ("NGNDAN", "NGNSOAP", "AutoNGN")}


def started(build, steps=3, dtype=torch.float64):
    """Return a model, its optimizer after some steps, and a further batch."""
    model = zoo.network(dtype)
    optimizer = build(model.parameters())
    *earlier, batch = zoo.batches(steps + 1, dtype)
    for each in earlier:
        plain_step(model, optimizer, each)
    return model, optimizer, batch


def test_the_suite_covers_every_optimizer():
    exported = [getattr(optim, name) for name in optim.__all__]
    classes = {c for c in exported if isinstance(c, type) and issubclass(c, torch.optim.Optimizer)}
    covered = {getattr(build, "func", build) for build in zoo.ALL.values()}
    assert covered == classes - {optim.LossOptimizer}


@every
def test_training_lowers_the_loss(build):
    model, optimizer, batch = started(build, steps=0)
    before = loss_of(model, batch).item()
    for _ in range(60):
        plain_step(model, optimizer, batch)
    assert loss_of(model, batch).item() < 0.5 * before


# Ways to call


@every
def test_function_closure_and_stand_in_equal_the_plain_loop(build):
    def by_function(model, optimizer, batch):
        model.zero_grad()
        assert not optimizer.backward(lambda: loss_of(model, batch)).requires_grad
        optimizer.step()

    def by_closure(model, optimizer, batch):
        def closure():
            optimizer.zero_grad(set_to_none=False)
            return optimizer.backward(loss_of(model, batch))

        expected = loss_of(model, batch).item()
        assert optimizer.step(closure).item() == expected

    def by_stand_in(model, optimizer, batch):
        optimizer.zero_grad()
        (optimizer.track(2 * loss_of(model, batch)) / 2).backward()
        optimizer.step()

    expected = trained(build)
    for step in (by_function, by_closure, by_stand_in):
        assert_close(trained(build, step), expected)


@over(zoo.LOSS_ONLY | zoo.MATRIX)
def test_loss_may_come_by_keyword_or_from_a_torch_closure(build):
    def backward(model, batch):
        model.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        return loss

    expected = trained(build)
    assert_same(trained(build, lambda m, o, b: o.step(loss=backward(m, b))), expected)
    assert_same(trained(build, lambda m, o, b: o.step(loss=backward(m, b).item())), expected)
    assert_same(trained(build, lambda m, o, b: o.step(lambda: backward(m, b))), expected)


@over(zoo.GRADIENT_ONLY)
def test_a_fixed_step_size_needs_no_loss(build):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    assert_same(trained(build, step), trained(build))


@needing_loss
@pytest.mark.parametrize("steps", [0, 3])
def test_ordinary_loop_is_shown_the_right_call_and_changes_nothing(build, steps):
    model, optimizer, batch = started(build, steps)
    before = snapshot(model, optimizer)
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)


@over(zoo.CURVATURE)
def test_curvature_cannot_come_from_a_loss_by_keyword(build):
    model, optimizer, batch = started(build)
    before = snapshot(model, optimizer)
    optimizer.zero_grad()
    (loss := loss_of(model, batch)).backward()
    with pytest.raises(RuntimeError, match="needs the loss's graph"):
        optimizer.step(loss=loss)
    assert_same(snapshot(model, optimizer), before)


@needing_loss
def test_a_stale_or_partial_loss_is_never_used(build):
    model, optimizer, batch = started(build)
    with pytest.raises(RuntimeError, match="has not seen the loss"):
        optimizer.step()
    for clear in (model.zero_grad, lambda: None):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, batch))
        clear()
        loss_of(model, batch).backward()
        with pytest.raises(RuntimeError, match="has not seen the loss"):
            optimizer.step()


@every
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_discarded_batch_is_forgotten(build, set_to_none):
    def step(model, optimizer, batch):
        optimizer.backward(100 * loss_of(model, batch))
        model.zero_grad(set_to_none)
        optimizer.backward(loss_of(model, batch))
        optimizer.step()

    assert_close(trained(build, step), trained(build))


@every
def test_no_graph_or_tensor_outlives_its_step(build):
    def live_tensors():
        return sum(type(found) is torch.Tensor for found in gc.get_objects())

    # Frozen objects are not listed, which saves a walk through all that is imported.
    gc.freeze()
    gc.disable()
    try:
        model, optimizer, batch = started(build, steps=5)
        before = live_tensors()
        for _ in range(24):
            optimizer.zero_grad()
            hidden = model[:2](batch[0])
            storage = weakref.ref(hidden.untyped_storage())
            loss = loss_of(model[2], (hidden, batch[1]))
            del hidden
            optimizer.backward(loss)
            assert storage() is None
            assert not any(param.grad.requires_grad for param in model.parameters())
            optimizer.step()
        del loss
        assert live_tensors() == before
    finally:
        gc.enable()
        gc.unfreeze()


@over(zoo.DIAGONAL)
def test_state_is_at_most_two_tensors_for_each_weight(build):
    model, optimizer, _ = started(build)
    tensors = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
    held = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    assert sum(held.values()) <= 2 * weights(model).nbytes


# Groups and schedulers


@every
def test_equal_groups_are_one_group(build):
    assert_close(trained(lambda params: build([{"params": [p]} for p in params])), trained(build))


@every
def test_a_weight_that_is_listed_twice_counts_once(build):
    assert_same(trained(lambda params: build(2 * list(params))), trained(build))


@every
def test_a_group_has_its_own_rate(build):
    model = zoo.network()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    optimizer = build(groups)
    for batch in zoo.batches(3):
        plain_step(model, optimizer, batch)
    assert_same(weights(model[0]), weights(zoo.network()[0]))
    assert (weights(model[2]) != weights(zoo.network()[2])).all()
    assert optimizer.step_sizes[0] == 0 < optimizer.step_sizes[1]


@every
def test_a_group_can_join_later(build):
    model = zoo.network()
    optimizer = build(model[2].parameters())
    for number, batch in enumerate(zoo.batches(5)):
        if number == 1:
            optimizer.add_param_group({"params": model[0].parameters()})
        model.zero_grad()
        plain_step(model, optimizer, batch)
    assert weights(model).isfinite().all()
    assert (weights(model) != weights(zoo.network())).all()


@every
@pytest.mark.filterwarnings("error")
def test_a_scheduler_sets_the_rate(build):
    def scheduled(params):
        optimizer = build(params)
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.01)
        return optimizer

    def with_scheduler(model, optimizer, batch):
        plain_step(model, optimizer, batch)
        optimizer.scheduler.step()

    def by_hand(model, optimizer, batch):
        plain_step(model, optimizer, batch)
        optimizer.param_groups[0]["lr"] *= 0.01

    found = trained(scheduled, with_scheduler)
    assert_close(found, trained(build, by_hand))
    assert not torch.allclose(found, trained(build))


@pytest.mark.parametrize("name", ["NGNM", "NGNMD", "Momo", "MomoAdam", "DAN", "NGNDAN"])
def test_one_cycle_schedule_also_cycles_the_momentum(name):
    model, optimizer, batch = started(zoo.ALL[name], steps=0)
    before, group = loss_of(model, batch).item(), optimizer.param_groups[0]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, group["lr"], total_steps=120)
    for _ in range(120):
        plain_step(model, optimizer, batch)
        scheduler.step()
    assert loss_of(model, batch).item() < 0.5 * before


# Accumulation, clipping and precision


@every
def test_micro_batches_equal_one_batch(build):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        for part in zip(*(tensor.split([3, 3, 2]) for tensor in batch), strict=True):
            optimizer.backward(loss_of(model, part) * len(part[0]) / 8)
        optimizer.step()

    assert_close(trained(build, step), trained(build))


@over(zoo.LOSS_ONLY)
def test_closure_that_sees_only_the_last_micro_batch_is_refused(build):
    model, optimizer, batch = started(build)

    def closure():
        (loss := loss_of(model, batch)).backward()
        return loss

    optimizer.zero_grad()
    closure()
    with pytest.raises(RuntimeError, match="earlier micro-batches"):
        optimizer.step(closure)


@every
def test_clipping_acts_on_the_gradient_alone(build):
    def clipped(model, optimizer, batch):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, batch))
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()

    def with_linear_term(model, optimizer, batch):
        """Shorten the gradient by a term that has neither value nor curvature."""
        params = list(model.parameters())
        gradient = torch.autograd.grad(loss_of(model, batch), params)
        factor = 0.1 / (nn.utils.get_total_norm(gradient) + 1e-6)
        term = sum((g * (p - p.detach())).sum() for g, p in zip(gradient, params, strict=True))
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, batch) + (factor - 1) * term)
        optimizer.step()

    assert_close(trained(build, clipped, steps=3), trained(build, with_linear_term, steps=3), 1e-8)


def scaled_step(scaler, *, unscale=False):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        optimizer.backward(scaler.scale(loss_of(model, batch)))
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    return step


@every
@pytest.mark.parametrize(("scale", "unscale"), [(1.0, False), (65536.0, False), (65536.0, True)])
def test_the_scale_of_a_grad_scaler_does_not_matter(build, scale, unscale):
    step = scaled_step(torch.amp.GradScaler("cpu", scale, growth_interval=2), unscale=unscale)
    assert_close(
        trained(build, step, dtype=torch.float32), trained(build, dtype=torch.float32), 1e-6
    )


@over(zoo.LOSS_ONLY)
def test_grad_scaler_forwards_the_loss(build):
    scaler = torch.amp.GradScaler("cpu")

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        scaler.scale(loss := loss_of(model, batch)).backward()
        scaler.step(optimizer, loss=loss)
        scaler.update()

    assert_same(trained(build, step, dtype=torch.float32), trained(build, dtype=torch.float32))


@every
def test_an_overflow_changes_nothing(build):
    model, optimizer, batch = started(build, dtype=torch.float32)
    before, scaler = snapshot(model, optimizer), torch.amp.GradScaler("cpu")
    scaled_step(scaler)(model, optimizer, (batch[0], 1e36 * batch[1]))
    assert scaler.get_scale() == 32768
    assert_same(snapshot(model, optimizer), before)
    scaled_step(scaler)(model, optimizer, batch)
    assert_close(weights(model), trained(build, dtype=torch.float32), 1e-6)


@every
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_near_full_precision(build, dtype):
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=dtype == torch.float16)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, batch)
        optimizer.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()

    start = weights(zoo.network(torch.float32))
    found, expected = (trained(build, s, steps=2, dtype=torch.float32) for s in (step, plain_step))
    assert (found - expected).norm() < 0.1 * (expected - start).norm()


# Checkpoints


def with_two_groups(build, dtype):
    model = zoo.network(dtype)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.03}]
    optimizer = build(groups)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)


def go_on(model, optimizer, scheduler, batches):
    for batch in batches:
        plain_step(model, optimizer, batch)
        scheduler.step()


@every
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_five_and_five_steps_equal_ten(build, dtype):
    data, file = zoo.batches(10, dtype), io.BytesIO()
    whole, first, second = (with_two_groups(build, dtype) for _ in range(3))
    go_on(*whole, data)
    go_on(*first, data[:5])
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    go_on(*second, data[5:])
    assert_same(snapshot(*second[:2]), snapshot(*whole[:2]))
    tensors = [v for s in second[1].state.values() for v in s.values() if torch.is_tensor(v)]
    assert all(tensor.dtype == torch.float32 for tensor in tensors)


@every
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_like_the_original(build, duplicate):
    *original, batch = started(build, steps=4)
    twin = duplicate(original)
    for pair in (original, twin):
        for _ in range(3):
            plain_step(*pair, batch)
    assert_same(snapshot(*twin), snapshot(*original))


@every
def test_state_can_be_rolled_back_in_place(build):
    model, optimizer, batch = started(build)
    saved, results = copy.deepcopy([model.state_dict(), optimizer.state_dict()]), []
    for _ in range(3):
        plain_step(model, optimizer, batch)
        results.append(weights(model))
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    assert_same(results[1:], results[:-1])


@every
def test_state_of_another_kind_is_refused(build):
    model, optimizer, _ = started(build, steps=0)
    with pytest.raises(ValueError, match="is not from"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ("NGNM", "NGNM-2"),
        ("NGNMD", "AdaHessian"),
        ("DAN", "DAN2"),
        ("DAN", "NGNMD"),
        ("MomoAdam", "NGNMD"),
        ("NGND", "NGND-preconditioned"),
    ],
)
def test_state_of_a_close_relative_is_refused(saver, loader):
    state = started(zoo.ALL[saver])[1].state_dict()
    with pytest.raises(ValueError, match="is not from"):
        started(zoo.ALL[loader], steps=0)[1].load_state_dict(state)


# Models


@every
def test_transformer_steps(build):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
    optimizer, batch = build(model.parameters()), torch.randn(2, 3, 5, 4).unbind()
    before = weights(model)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(lambda: loss_of(model, batch))
        optimizer.step()
    assert weights(model).isfinite().all()
    assert not torch.equal(model.self_attn.in_proj_weight.flatten(), before[:48])


@every
def test_batch_norm_sees_one_forward_pass(build):
    model = zoo.network(middle=lambda: nn.BatchNorm1d(5))
    twin, optimizer = copy.deepcopy(model), build(model.parameters())
    batch, other = zoo.batches(2)
    if hasattr(optimizer, "probe"):
        optimizer.probe(lambda: loss_of(model, other))
    optimizer.backward(lambda: loss_of(model, batch))
    optimizer.step()
    twin(batch[0])
    assert_same(dict(model.named_buffers()), dict(twin.named_buffers()))


@every
def test_checkpointed_layers_change_nothing(build):
    def step(model, optimizer, batch):
        plain_step(lambda x: checkpoint(model, x, use_reentrant=False), optimizer, batch)

    assert_close(trained(build, step), trained(build))


@over(zoo.LOSS_ONLY | zoo.CURVATURE)
def test_odd_parameters_move_as_one_real_vector_would(build):
    """The Hessian is diagonal, so that it does not matter which sign meets which weight."""
    torch.manual_seed(0)
    shapes = [(), (3,), (2, 2), (2, 1, 1), (1, 2, 1, 1), (2, 1, 1, 1, 1), (0, 3)]
    odd = [torch.randn(2, dtype=torch.complex128)]
    odd += [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    odd += [torch.randn(2, 3).double().T, torch.randn(6).double()[::2]]
    odd += [torch.randn(2).double()]
    unused, frozen = nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.float64)

    def joined(tensors):
        return torch.cat(
            [(torch.view_as_real(t) if t.is_complex() else t).flatten() for t in tensors]
        )

    def function(x):
        """The last two unknowns enter linearly."""
        return (x[:-2] - 0.5).cosh().mean() + 0.01 * (frozen * x[-2:]).sum()

    plain = joined(odd).requires_grad_()
    optimizers = build([unused, frozen, *(t.requires_grad_() for t in odd)]), build([plain])
    for _ in range(4):
        for optimizer, x in zip(optimizers, (joined(odd), plain), strict=True):
            optimizer.zero_grad()
            optimizer.backward(function(x))
            optimizer.step()
    assert_close(joined(odd), plain)
    assert unused.tolist() == frozen.tolist() == [1, 1]
    assert unused.grad is None


@every
def test_a_parameter_rests_in_steps_that_do_not_use_it(build):
    model, optimizer, batch = started(build)
    before = weights(model[0])
    plain_step(model[2], optimizer, (model[:2](batch[0]).detach(), batch[1]))
    assert_same(weights(model[0]), before)
    plain_step(model, optimizer, batch)
    assert (weights(model[0]) != before).all()


@every
def test_sparse_gradients_are_refused_before_any_update(build):
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1))
    optimizer = build(model.parameters())
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match="sparse=False"):
        plain_step(model, optimizer, (torch.tensor([1, 3]), torch.ones(2, 1)))
    assert_same(snapshot(model, optimizer), before)


# Bad losses and arguments


@every
def test_an_exact_fit_stays_put(build):
    x = torch.zeros(3, requires_grad=True)
    optimizer = build([x])
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(x.square().sum())
        optimizer.step()
    assert x.tolist() == [0, 0, 0]


@every
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("fault", ["nan", "inf", "gradient"])
def test_nothing_that_is_not_finite_reaches_weights_or_state(build, steps, fault):
    model, optimizer, batch = started(build, steps)
    before = snapshot(model, optimizer)
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, batch) + (0 if fault == "gradient" else float(fault)))
    if fault == "gradient":
        model[2].bias.grad[1] = math.nan
    with pytest.raises(FloatingPointError, match="was not taken"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)
    plain_step(model, optimizer, batch)
    assert_same(weights(model), trained(build, steps=steps + 1))


@over(BOUNDED)
def test_a_negative_loss_needs_a_lower_bound(build):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, batch) - 7)
        optimizer.step()

    with pytest.raises(ValueError, match="lower_bound="):
        trained(build, step)
    assert_close(trained(lambda params: build(params, lower_bound=-7.0), step), trained(build))


@every
def test_a_loss_must_be_one_number(build):
    model, optimizer, batch = started(build, steps=0)
    with pytest.raises(ValueError, match=r"shape \(8, 3\)"):
        optimizer.backward(model(batch[0]))
    with pytest.raises(TypeError, match="as a tensor"):
        optimizer.backward(lambda: 1.0)


@every
@pytest.mark.parametrize("option", [{"lr": -1.0}, {"lr": math.nan}, {"weight_decay": -0.1}])
def test_bad_hyperparameters_are_named(build, option):
    params = list(zoo.network().parameters())
    if getattr(build, "func", None) not in (optim.Composed, optim.AutoNGN):
        with pytest.raises(ValueError, match=f"`{next(iter(option))}` must be"):
            build(params, **option)
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` must be"):
        build([{"params": params, **option}])


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("NGNM", {"momentum": 1.0}),
        ("NGNMD", {"betas": (0.9, 1.0)}),
        ("NGNMD", {"version": 3}),
        ("NGNMD", {"decay": "l2"}),
        ("NGNMD", {"lower_bound": -math.inf}),
        ("SPSMax", {"damping": 0}),
        ("DAN", {"probes": 0}),
        ("DAN", {"hessian_every": 2.5}),
        ("DAN", {"average": "mean"}),
        ("SOAP", {"largest_side": 0}),
        ("SOAP", {"spike": 0.5}),
        ("AutoNGN", {"total_steps": 0}),
        ("Muon", {"products": torch.int8}),
        ("AveragedNewton", {"weighting": "equal"}),
    ],
)
def test_bad_options_are_named(name, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` must be"):
        getattr(optim, name)(zoo.network().parameters(), **option)
