"""Under torchrun: train, die once, and train twice more, with each rank late in its turn."""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

from dinokit.operators import train


def has_gloo_workers():
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("pt_gloo"):
                return True
    return False


def train_and_leave(data, optimizer):
    def look(*progress):
        seen.append(dist.get_world_size() == 2 and has_gloo_workers())

    seen = []
    train(data, progress=look, optimizer=optimizer, width=8, depth=1, epochs=2, device="cpu")
    assert any(seen)
    # A worker that runs on into Python's exit can abort the process.
    deadline = time.monotonic() + 10
    while has_gloo_workers():
        assert time.monotonic() < deadline


if __name__ == "__main__":
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for turn, optimizer in enumerate(("adam", "dan")):
        time.sleep(1 if rank == turn else 0)
        train_and_leave(sys.argv[1], optimizer)
        if restarts == 0:
            sys.exit(1)
    print("finished")
