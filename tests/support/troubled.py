"""`toy.Toy` with faults that environment variables switch on, for tests of whole jobs."""

import functools
import os
import time
from pathlib import Path

from mpi4py import MPI
from threadpoolctl import threadpool_info

from dinokit.data.store import shards
from dinokit.pde import SolveError
from dinokit.pde.generation import scheduling
from toy import Toy


class Troubled(Toy):
    def linearize(self, m):
        rank, get = MPI.COMM_WORLD.rank, os.environ.get
        if log := get("TOY_LOG"):
            with Path(log).open("a") as file:
                print(rank, max(pool["num_threads"] for pool in threadpool_info()), file=file)
        if get("TOY_RAISING_RANK") == str(rank):
            raise ZeroDivisionError("a bug in the model")
        time.sleep(float(get(f"TOY_SECONDS_{rank}", get("TOY_SECONDS", "0"))))
        if m[0] > float(get("TOY_FAILS_ABOVE", "inf")):
            raise SolveError("There is no solution.")
        return super().linearize(m)


def model(side=7, sensors=6, bend=0.5):
    if seconds := os.environ.get("TOY_SHARD_SECONDS"):
        scheduling.ShardWriter = functools.partial(shards.ShardWriter, seconds=float(seconds))
    return Troubled(side, sensors, bend)
