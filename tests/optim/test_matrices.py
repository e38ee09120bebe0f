"""The directions that treat a matrix as a whole: SOAP's and Muon's."""

import itertools

import pytest
import pytorch_optimizer
import torch
from torch import nn

from dinokit.optim import NGNSOAP, SOAP, Composed, parts

from . import zoo


def final_loss(build, **step):
    """Fit a linear map to batches whose inputs and outputs are badly scaled, in random frames."""
    torch.manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(n, n)).Q * torch.logspace(0, -2, n) for n in (12, 10)
    )
    target, weight = torch.randn(12, 10), torch.zeros(12, 10, requires_grad=True)
    optimizer = build([weight])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 1000)
    for _ in range(1000):
        optimizer.zero_grad()
        errors = left.T @ (weight - target) @ right
        (loss := (errors @ torch.randn(10, 16)).square().mean()).backward()
        optimizer.step(**dict.fromkeys(step, loss))
        schedule.step()
    return errors.square().sum().item()


def test_it_removes_ill_conditioning_as_a_peer_does():
    adam = final_loss(lambda p: torch.optim.Adam(p, lr=0.05, betas=(0.9, 0.95)))
    peer = final_loss(lambda p: pytorch_optimizer.SOAP(p, 0.05, (0.9, 0.95), weight_decay=0.0))
    assert final_loss(lambda p: SOAP(p, lr=0.05)) < min(0.01 * adam, 10 * peer)


def test_a_vector_gets_adamw():
    ours, theirs = (torch.ones(5, requires_grad=True) for _ in range(2))
    options = {"lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.1}
    optimizers = SOAP([ours], **options), torch.optim.AdamW([theirs], eps=1e-12, **options)
    for _ in range(5):
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            weight.grad = weight.detach() * torch.arange(1.0, 6)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_the_ngn_step_has_its_closed_form():
    weight = torch.tensor([3.0], requires_grad=True)
    (loss := weight.square().sum()).backward()
    NGNSOAP([weight], lr=100.0).step(loss=loss)
    assert weight.item() == pytest.approx(3 - 100 / (1 + 100 * 6 / (2 * 9)), abs=1e-5)


def test_muons_direction_is_torchs():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(s, requires_grad=True) for s in ((6, 9), (9, 4))] for _ in "ab")
    optimizers = (
        Composed(ours, 0.1, direction=parts.Orthogonal(), momentum=parts.Average(0.95, "zero")),
        torch.optim.Muon(theirs, 0.1, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(5):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.step()
    for first, second in zip(ours, theirs, strict=True):
        assert (first - second).norm() < 0.03 * second.norm()  # Torch multiplies in bfloat16.


def moved(build, params, gradients):
    optimizer = build([param.requires_grad_() for param in params])
    for step in gradients:
        for param, gradient in zip(params, step, strict=True):
            param.grad = gradient.clone()
        optimizer.step(loss=1e3)
    return [param.detach() for param in params]


@pytest.mark.parametrize("name", zoo.MATRIX)
@pytest.mark.parametrize("kind", ["convolution", "channels last", "transposed", "complex"])
def test_any_weight_moves_as_its_real_matrix_would(name, kind):
    torch.manual_seed(0)
    change = {
        "convolution": lambda m: m.view(4, 3, 2, 2),
        "channels last": lambda m: m.view(4, 3, 2, 2).to(memory_format=torch.channels_last),
        "transposed": lambda m: m.T.contiguous().T,
        "complex": lambda m: torch.view_as_complex(m.view(4, 6, 2)),
    }[kind]
    start, *gradients = torch.randn(6, 4, 12, dtype=torch.float64)
    (found,) = moved(zoo.ALL[name], [change(start.clone())], [[change(g)] for g in gradients])
    (expected,) = moved(zoo.ALL[name], [start], [[g] for g in gradients])
    zoo.assert_close(found, change(expected))


def test_tiles_move_as_separate_matrices_would():
    def quarters(matrix):
        return [part.clone() for half in matrix.chunk(2) for part in half.chunk(2, dim=1)]

    torch.manual_seed(0)
    start, *gradients = torch.randn(6, 6, 8, dtype=torch.float64)
    expected = moved(SOAP, quarters(start), map(quarters, gradients))
    (found,) = moved(lambda p: SOAP(p, largest_side=4), [start], [[g] for g in gradients])
    zoo.assert_close(quarters(found), expected)


def test_a_tied_vocabulary_is_rotated_on_its_short_side_alone():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20_000, 4), nn.Linear(4, 20_000, bias=False))
    model[1].weight, tokens, losses = model[0].weight, torch.arange(8), []
    optimizer = NGNSOAP([model[0].weight, model[1].weight], lr=0.1)
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(optimizer.backward(nn.functional.cross_entropy(model(tokens), tokens)))
        optimizer.step()
    assert losses[-1] < losses[0] - 1
    held = [v.numel() for v in optimizer.state[model[0].weight].values() if torch.is_tensor(v)]
    assert sorted(held) == [16, 16, 80_000, 80_000]


@pytest.mark.parametrize(
    "direction",
    [
        parts.Plain(),
        parts.Adam(),
        parts.Curvature(),
        parts.Eigenbasis(),
        parts.Orthogonal(),
    ],
    ids=lambda part: type(part).__name__,
)
def test_every_direction_learns_with_every_rule_and_momentum(direction):
    (batch,), rules = zoo.batches(1), (parts.Fixed(), parts.NGN(), parts.Polyak())
    for rule, momentum in itertools.product(rules, (parts.HeavyBall(0.5), parts.Average(0.5))):
        model = zoo.network()
        before = zoo.loss_of(model, batch).item()
        chosen = {"direction": direction, "step_size": rule, "momentum": momentum}
        optimizer = Composed(model.parameters(), 0.05, decay=parts.Decay(0.01), **chosen)
        for _ in range(15):
            zoo.plain_step(model, optimizer, batch)
        assert zoo.loss_of(model, batch) < 0.9 * before


@pytest.mark.parametrize("peer", [torch.optim.AdamW, torch.optim.SGD])
def test_parts_make_torchs_optimizers(peer):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        zoo.loss_of(model, batch).backward()
        optimizer.step()

    chosen, options = {"momentum": parts.Sum(0.9)}, {"momentum": 0.9}
    if peer is torch.optim.AdamW:
        chosen = {"direction": parts.Adam(), "momentum": parts.Average(), "decay": parts.Decay(0.1)}
        options = {"weight_decay": 0.1}
    found = zoo.trained(lambda params: Composed(params, 0.1, **chosen), step)
    zoo.assert_close(found, zoo.trained(lambda params: peer(params, 0.1, **options), step))
