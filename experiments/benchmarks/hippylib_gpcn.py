"""hIPPYlib's generalized pCN sampler on `wells`. As a script: from one file to another."""

import sys
import time
from typing import Any

import hippylib
import numpy as np
from hippylib.mcmc.chain import SampleStruct

from dinokit.experiments.benchmarks.hippylib_infer import laplace, observe
from dinokit.experiments.benchmarks.hippylib_presets import wells

_TUNING_SHARE, _TARGET_ACCEPTANCE, _ENTRIES = 0.2, 0.25, 8


def sample(model: Any, data: np.ndarray, noise: float, seconds: float) -> dict[str, Any]:
    """Run one chain from the MAP point for so much CPU time, of which a fifth tunes its step.

    The traces are of the misfit and of some entries. Their time leaves out the MAP point.
    """
    observe(model, data, noise)
    kernel = hippylib.gpCNKernel(model, gaussian := laplace(model, len(data), steps=300))
    current, proposed = (SampleStruct(kernel) for _ in range(2))
    current.m.axpy(1.0, gaussian.mean)
    kernel.init_sample(current)
    entries = ((np.arange(_ENTRIES) + 0.5) / _ENTRIES * current.m.size()).astype(int)
    start, tuned = time.process_time(), 0
    rows: list[list[float]] = []
    while (spent := time.process_time() - start) < seconds or len(rows) < 8:
        accepted = kernel.sample(current, proposed)
        if spent < _TUNING_SHARE * seconds:
            change = np.exp((accepted - _TARGET_ACCEPTANCE) / np.sqrt(tuned := tuned + 1))
            kernel.parameters["s"] = min(1.0, kernel.parameters["s"] * change)
        else:
            rows.append([accepted, current.cost, *current.m.get_local()[entries]])
    accepted, *traces = np.transpose(rows)
    found = {"traces": traces, "acceptance": accepted.mean(), "step": kernel.parameters["s"]}
    return found | {"seconds": spent - _TUNING_SHARE * seconds}


if __name__ == "__main__":
    given = np.load(sys.argv[1])
    limits = float(given["noise"]), float(given["seconds"])
    np.savez(sys.argv[2], **sample(wells(int(given["cells"])), given["observations"], *limits))
