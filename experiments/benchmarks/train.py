"""The whole `fast` command on `line`, beside the paper's recipe in plain torch."""

import math
import time
from pathlib import Path

from dinokit.experiments.benchmarks.commands import working_folder
from dinokit.experiments.benchmarks.devices import waiting
from dinokit.experiments.benchmarks.runs import dataset, trained
from dinokit.experiments.benchmarks.step import plain_step
from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.operators.devices import choose_device, has_bfloat16


def run(*, quick: bool = False, device: str = "cpu", out: Path | None = None) -> list[Row]:
    """Train three seeds. The peer's time is its step time, times the recipe's number of steps."""
    training, test, seeds = (30, 10, [0]) if quick else (4500, 500, [0, 1, 2])
    split = {"train_samples": training, "test_samples": test, **({"epochs": 1} if quick else {})}
    with working_folder(out) as root:
        data = dataset(root, "line", training + test, **({"cells": 8} if quick else {}))
        ours = trained(data, seeds, recipe="fast", device=device, **split)
    step = {"plain": waiting(plain_step(device, quick=quick), device)}
    steps = 100 * math.ceil(training / 32)
    clock = time.process_time if device == "cpu" else time.perf_counter
    peer = steps * median_seconds(step, rounds=1 if quick else 50, warmup=3, clock=clock)["plain"]
    errors = {"output error": ours["output_error"], "Jacobian error": ours["jacobian_error"]}
    products = "bfloat16" if has_bfloat16(choose_device(device)) else "float32"
    return [
        {
            "run": "paper in plain torch: projected from its step time",
            "products": "float32",
            "seconds": peer,
            **dict.fromkeys(errors, "-"),
            "sooner by": 1.0,
        },
        {
            "run": f"fast: whole command, median of {len(seeds)} seeds",
            "products": products,
            "seconds": ours["seconds"],
            **errors,
            "sooner by": peer / ours["seconds"],
        },
    ]
