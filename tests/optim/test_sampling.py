"""Growth rules, the noise estimate and the batch sampler."""

import io
import math
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from dinokit.optim import (
    NGNMD,
    GeometricGrowth,
    GradientNoise,
    GrowingBatchSampler,
    GrowthSchedule,
    NoiseEstimate,
    NormTest,
)

from . import zoo

NOISY = NoiseEstimate(variance=100.0, squared_norm=1.0)
RULES = [NormTest(2, max_growth=1.5), GeometricGrowth(2, 1.3), GrowthSchedule({0: 3, 4: 17})]


@pytest.mark.parametrize(
    ("options", "last", "samples", "expected"),
    [
        ({}, 200, None, 200),
        ({}, 150, None, 200),
        ({}, 50, None, 100),
        ({}, 110, 300, 120),
        ({}, 121, 300, 121),
        ({"iota": 1.0, "iota_decay": 0.5}, 80, None, 100),
        ({"iota": 2.0, "iota_power": 2.0}, 80, None, 100),
        ({"theta": 0.0}, 290, 300, 300),
    ],
)
def test_norm_test_follows_its_formula(options, last, samples, expected):
    assert NormTest(**options).wanted(2, last, samples, NOISY) == expected


def test_fixed_schedules_give_their_sizes():
    def sizes(rule):
        return [len(batch) for batch in islice(GrowingBatchSampler(None, rule), 6)]

    assert sizes(GeometricGrowth(4, 1.5, every=2)) == [4, 4, 6, 6, 9, 9]
    assert sizes(GeometricGrowth(4, largest=20)) == [4, 8, 16, 20, 20, 20]
    assert sizes(GrowthSchedule({0: 2, 3: 5})) == [2, 2, 2, 5, 5, 5]
    assert sizes(GrowthSchedule(lambda step: (step + 1) ** 2)) == [1, 4, 9, 16, 25, 36]


def measured_noise(gradients, sizes):
    x = torch.zeros(gradients.shape[1], dtype=torch.float64, requires_grad=True)
    noise = GradientNoise([x])
    for part in gradients.split(sizes):
        ((part @ x).sum() / len(gradients)).backward()
        noise.add(len(part))
    return noise.estimate()


def test_noise_from_single_samples_is_their_variance():
    gradients = torch.randn(9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = gradients.var(0).sum().item(), gradients.mean(0).square().sum().item()
    assert measured_noise(gradients, 1) == pytest.approx(expected)
    assert measured_noise(gradients, 9) is None


@pytest.mark.parametrize("sizes", [[4, 4], [3, 3, 2], [7, 1]])
def test_noise_from_micro_batches_is_unbiased(sizes):
    generator = torch.Generator().manual_seed(0)
    gradients = 3 + 2 * torch.randn(8, 20_000, dtype=torch.float64, generator=generator)
    assert measured_noise(gradients, sizes).variance == pytest.approx(4 * 20_000, rel=0.03)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_a_growing_batch_neither_drops_nor_repeats_an_index(rule, workers):
    sampler = GrowingBatchSampler(211, rule)
    loader, orders = DataLoader(range(211), batch_sampler=sampler, num_workers=workers), []
    for epoch in range(2):
        assert sampler.epoch == epoch
        batches = []
        for batch in loader:
            batches.append(batch)
            sampler.step(NOISY)
        assert epoch or max(map(len, batches)) > 4 * len(batches[0])
        orders.append(torch.cat(batches).tolist())
        assert sorted(orders[-1]) == list(range(211))
    assert orders[0] != orders[1]


def take(sampler, count, workers=0):
    batches = []
    while True:
        for batch in DataLoader(range(10**6), batch_sampler=sampler, num_workers=workers):
            batches.append(batch.tolist())
            sampler.step(NOISY)
            if len(batches) == count:
                return batches


@pytest.mark.parametrize(("samples", "workers"), [(50, 0), (None, 0), (500, 2)])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_a_resumed_sampler_goes_on_at_the_first_unused_batch(rule, samples, workers):
    whole, first, second = (GrowingBatchSampler(samples, rule, seed=seed) for seed in (1, 1, 2))
    start, file = take(first, 5, workers), io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    assert start + take(second, 9, workers) == take(whole, 14, workers)


def test_a_stream_counts_on_without_gaps():
    indices = [i for batch in take(GrowingBatchSampler(None, NormTest(2)), 10) for i in batch]
    assert indices == list(range(2 + 4 + 8 + 16 + 32 + 64 + 128 + 3 * 200))


def test_a_fixed_schedule_needs_no_step_calls():
    sampler = GrowingBatchSampler(20, GeometricGrowth(2, every=2))
    assert [[len(batch) for batch in sampler] for _ in range(2)] == [[2, 2, 4, 4, 8], [8, 12]]


@pytest.mark.parametrize("build", [NGNMD, lambda params: torch.optim.SGD(params, lr=0.3)])
def test_norm_test_grows_the_batch_as_training_nears_the_minimum(build):
    ((inputs, targets),), model = zoo.batches(1, size=512), zoo.network()
    optimizer, noise = build(model.parameters()), GradientNoise(model.parameters())
    sampler, before = GrowingBatchSampler(512, NormTest(8)), zoo.loss_of(model, (inputs, targets))
    while sampler.epoch < 8:
        for batch in sampler:
            optimizer.zero_grad()
            for part in torch.tensor(batch).chunk(4):
                loss = zoo.loss_of(model, (inputs[part], targets[part])) * len(part) / len(batch)
                getattr(optimizer, "backward", torch.Tensor.backward)(loss)
                noise.add(len(part))
            sampler.step(noise.estimate())
            optimizer.step()
    assert sampler.batch_size >= 32
    assert zoo.loss_of(model, (inputs, targets)) < 0.8 * before


def test_misuse_of_the_sampler_is_explained(caplog):
    sampler = GrowingBatchSampler(10, NormTest(4))
    with pytest.raises(RuntimeError, match="more often"):
        sampler.step(NOISY)
    list(sampler), list(sampler)
    assert "no measurements" in caplog.text
    with pytest.raises(TypeError, match=r"noise\.estimate"):
        sampler.step()
    with pytest.raises(ValueError, match="for 10 samples"):
        GrowingBatchSampler(11, NormTest(4)).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: NormTest(theta=1.0), "theta"),
        (lambda: NormTest(1), "initial"),
        (lambda: NormTest(32, largest=8), "largest"),
        (lambda: GeometricGrowth(4, math.inf), "factor"),
        (lambda: GrowthSchedule({5: 10}), "sizes"),
        (lambda: GrowthSchedule([8, 16]), "sizes"),
        (lambda: GrowingBatchSampler(0, NormTest()), "samples"),
        (lambda: GrowingBatchSampler(100, 32), "growth"),
    ],
)
def test_bad_options_are_named(call, name):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        call()
