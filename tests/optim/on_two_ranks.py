"""One of two gloo ranks: python on_two_ranks.py FOLDER RANK. Saves what each scenario gave."""

import contextlib
import sys
import time
import traceback
import weakref
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zoo
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from dinokit import optim
from dinokit.operators.training.processes import Processes
from dinokit.optim.ranks import Ranks


def my_half(batch):
    return [tensor.chunk(2)[dist.get_rank()] for tensor in batch]


def train(model, optimizer, batches):
    for batch in batches:
        zoo.plain_step(model, optimizer, my_half(batch))


def ddp(build):
    model = DistributedDataParallel(zoo.network())
    train(model, build(model.parameters()), zoo.lopsided_batches())
    return zoo.weights(model)


def ddp_accumulating(build):
    model = DistributedDataParallel(zoo.network(), gradient_as_bucket_view=True)
    optimizer = build(model.parameters())
    for batch in zoo.lopsided_batches():
        optimizer.zero_grad()
        parts = zip(*(tensor.split([3, 1]) for tensor in my_half(batch)), strict=True)
        for context, part in zip((model.no_sync, contextlib.nullcontext), parts, strict=True):
            with context():
                optimizer.backward(zoo.loss_of(model, part) * len(part[0]) / 4)
        optimizer.step()
    return zoo.weights(model)


def ddp_with_hessian_batch(build):
    model = DistributedDataParallel(zoo.network())
    optimizer = build(model.parameters())
    for batch in zoo.lopsided_batches():
        optimizer.probe(partial(zoo.loss_of, model, my_half(batch)))
        train(model, optimizer, [batch])
    return zoo.weights(model)


def ddp_with_one_bad_rank(build):
    model, (first, *_) = DistributedDataParallel(zoo.network()), zoo.lopsided_batches()
    optimizer = build(model.parameters())
    optimizer.backward(zoo.loss_of(model, first) + (torch.nan if dist.get_rank() else 0))
    try:
        optimizer.step()
    except FloatingPointError:
        train(model, optimizer, zoo.lopsided_batches())
    return zoo.weights(model)


def ddp_with_line_search():
    model = DistributedDataParallel(zoo.network())
    optimizer = optim.AveragedNewton(model.parameters(), min_eigenvalue=0.05)
    for batch in zoo.lopsided_batches():
        zoo.closure_step(model, optimizer, my_half(batch))
    return zoo.weights(model)


def alone(build):
    """Only rank 1 trains, so any collective call would never return."""
    return zoo.trained(partial(build, distributed=False)) if dist.get_rank() else None


def sharded_network(width=5):
    model, mesh = zoo.network(width=width), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole_weights(model):
    return torch.cat([param.full_tensor().detach().flatten() for param in model.parameters()])


def fsdp(build, width=5):
    model = sharded_network(width)
    try:
        optimizer = build(model.parameters())
    except ValueError as error:
        return str(error)
    train(model, optimizer, zoo.lopsided_batches())
    return whole_weights(model)


def fsdp_resumed(build, folder):
    batches = zoo.lopsided_batches()
    first, second = sharded_network(), sharded_network()
    saver, loader = build(first.parameters()), build(second.parameters())
    train(first, saver, batches[:2])
    keys = "model_state_dict", "optim_state_dict"
    dcp.save(dict(zip(keys, get_state_dict(first, saver), strict=True)), checkpoint_id=folder)
    state = dict(zip(keys, get_state_dict(second, loader), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(second, loader, **state)
    train(second, loader, batches[2:])
    return whole_weights(second)


def noise(kind):
    model = sharded_network() if kind == "fsdp" else DistributedDataParallel(zoo.network())
    watcher, (batch, *_) = optim.GradientNoise(model.parameters()), zoo.lopsided_batches()
    for number, part in enumerate(zip(*(t.chunk(2) for t in my_half(batch)), strict=True)):
        with model.no_sync() if kind == "no_sync" and number == 0 else contextlib.nullcontext():
            (zoo.loss_of(model, part) / 2).backward()
        watcher.add(2)
    return tuple(watcher.estimate())


def growth():
    """Rank 0 sees no noise at all, and rank 1 a lot."""
    sampler, batches = optim.GrowingBatchSampler(101, optim.NormTest(4)), []
    for batch in sampler:
        batches.append(batch)
        sampler.step(optim.NoiseEstimate(30.0 * dist.get_rank(), 1.0))
    return batches


def living(tensors, freed):
    """Return which of these weak references live on, once gloo's threads have had their turn."""
    deadline = time.monotonic() + 30
    while any(tensor() is not None for tensor in tensors[:freed]) and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    return [tensor() is not None for tensor in tensors]


def message_owners():
    return living([weakref.ref(Ranks().average_(torch.ones(2))) for _ in range(3)], 2)


def message_before_broadcast():
    earlier = weakref.ref(Ranks().average_(torch.ones(2)))
    Processes(torch.device("cpu"), dist.get_rank(), 2).on_first(int)
    return living([earlier], 1)


def scenarios(folder):
    for name, build in zoo.ALL.items():
        for scenario in (ddp, ddp_accumulating, ddp_with_one_bad_rank, alone, fsdp):
            yield (scenario.__name__, name), partial(scenario, build)
    for name, build in zoo.CURVATURE.items():
        yield ("ddp_with_hessian_batch", name), partial(ddp_with_hessian_batch, build)
    for name, build in zoo.LOSS_ONLY.items():
        yield ("fsdp_resumed", name), partial(fsdp_resumed, build, folder / name)
    yield (
        ("fsdp_compiled", "NGNMD"),
        partial(fsdp, partial(zoo.ALL["NGNMD"], compile=True), zoo.WIDE),
    )
    for kind in ("ddp", "no_sync", "fsdp"):
        yield ("noise", kind), partial(noise, kind)
    yield "line_search", ddp_with_line_search
    yield "growth", growth
    yield "message_owners", message_owners
    yield "message_before_broadcast", message_before_broadcast


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 60))
    results = {}
    for key, scenario in scenarios(folder):
        try:
            results[key] = scenario()
        except Exception:
            results[key] = {"failure": traceback.format_exc()}
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
