"""Two real gloo ranks, under DDP and FSDP2, equal one process on the joined batches."""

import sys
from pathlib import Path

import pytest
import torch

import launch
from dinokit import optim

from . import zoo


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A function from a scenario of `on_two_ranks.py` to what each rank got."""
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("on_two_ranks.py")
    processes = [launch.start(sys.executable, script, folder, rank) for rank in range(2)]
    try:
        for process in processes:
            launch.finish(process).succeeded()
    finally:
        for process in processes:
            process.kill()
    results = [torch.load(folder / f"{rank}.pt") for rank in range(2)]

    def lookup(key):
        for found in (result[key] for result in results):
            assert not isinstance(found, dict), found["failure"]
        return [result[key] for result in results]

    return lookup


def on_one_process(build, step=zoo.plain_step, width=5):
    model = zoo.network(width=width)
    optimizer = build(model.parameters())
    for batch in zoo.lopsided_batches():
        step(model, optimizer, batch)
    return zoo.weights(model)


CASES = {
    "ddp": zoo.ALL,
    "ddp_accumulating": zoo.ALL,
    "ddp_with_one_bad_rank": zoo.ALL,
    "ddp_with_hessian_batch": zoo.CURVATURE,
    "fsdp": zoo.LOSS_ONLY,
    "fsdp_resumed": zoo.LOSS_ONLY,
    "fsdp_compiled": ["NGNMD"],
}


@pytest.mark.parametrize(("scenario", "name"), [(s, name) for s in CASES for name in CASES[s]])
def test_ranks_agree_with_each_other_and_with_one_process(on_ranks, scenario, name):
    first, second = on_ranks((scenario, name))
    zoo.assert_same(first, second)
    width = zoo.WIDE if scenario == "fsdp_compiled" else 5
    zoo.assert_close(first, on_one_process(zoo.ALL[name], width=width))


def test_ranks_search_one_line(on_ranks):
    first, second = on_ranks("line_search")
    zoo.assert_same(first, second)
    alone = on_one_process(lambda p: optim.AveragedNewton(p, min_eigenvalue=0.05), zoo.closure_step)
    zoo.assert_close(first, alone, 1e-8)


@pytest.mark.parametrize("name", zoo.CURVATURE | zoo.MATRIX)
def test_curvature_or_whole_matrices_under_fsdp_are_refused_by_the_constructor(on_ranks, name):
    for message in on_ranks(("fsdp", name)):
        assert "cannot train sharded parameters" in message


@pytest.mark.parametrize("name", zoo.ALL)
def test_a_rank_can_train_a_model_of_its_own(on_ranks, name):
    zoo.assert_close(on_ranks(("alone", name))[1], zoo.trained(zoo.ALL[name]))


@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        ("ddp", [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("fsdp", [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("no_sync", [[0, 1], [4, 5]]),
    ],
)
def test_noise_is_that_of_the_joined_batch(on_ranks, kind, parts):
    """`parts` are the micro-batches whose own gradient some rank gets to see."""
    model, (inputs, targets) = zoo.network(), zoo.lopsided_batches()[0]

    def gradient(rows):
        loss = zoo.loss_of(model, (inputs[rows], targets[rows]))
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])

    whole = gradient(slice(None))
    spread = sum(len(rows) * (gradient(rows) - whole).square().sum() for rows in parts)
    variance = spread / sum(1 - len(rows) / 8 for rows in parts)
    first, second = on_ranks(("noise", kind))
    assert first == second == pytest.approx((variance.item(), whole.square().sum().item()))


def test_batch_growth_is_decided_together(on_ranks):
    first, second = on_ranks("growth")
    assert [len(batch) for batch in first] == [2, 4, 8, 12, 12, 13]
    assert [len(batch) for batch in second] == [2, 4, 8, 12, 12, 12]
    assert sorted(index for batch in first + second for index in batch) == list(range(101))


def test_gloo_is_not_left_to_free_the_last_message(on_ranks):
    """Its thread would need the GIL for that, and abort a process that has begun to exit."""
    assert on_ranks("message_owners") == [[False, False, True]] * 2


def test_a_teams_broadcast_ends_in_a_message_that_is_kept(on_ranks):
    """Only a newer average frees the one before."""
    assert on_ranks("message_before_broadcast") == [[False]] * 2
