import pytest
import pytorch_optimizer
import torch

from dinokit.operators.training.soap import SOAP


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
    SOAP([weight], lr=100.0, ngn=True).step(loss=loss)
    assert weight.item() == pytest.approx(3 - 100 / (1 + 100 * 6 / (2 * 9)), abs=1e-5)
    with pytest.raises(RuntimeError, match="needs the loss"):
        final_loss(lambda p: SOAP(p, ngn=True))
