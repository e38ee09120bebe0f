"""What sixteen sources cost beside one, for the same number of outputs."""

import time

import numpy as np

from dinokit.experiments.benchmarks.timing import Row, median_seconds
from dinokit.pde import load_problem


def source_rows(*, quick: bool) -> list[Row]:
    """Time a few meshes and counts of outputs."""
    if quick:
        return [_row(4, 16, rounds=1)]
    return [_row(cells, outputs, rounds=15) for cells in (32, 64) for outputs in (16, 256)]


def _row(cells: int, outputs: int, *, rounds: int) -> Row:
    """Time `linearize` and `jacobian` on `tomography`, in processor time."""
    models = {
        patterns: load_problem(
            "tomography", cells=cells, patterns=patterns, sensors=_around(outputs // patterns)
        )
        for patterns in (1, 16)
    }
    m = models[1].prior.sample(np.random.default_rng(0))
    contenders = {
        "one": lambda: models[1].linearize(m).jacobian(),
        "sixteen": lambda: models[16].linearize(m).jacobian(),
    }
    seconds = median_seconds(contenders, rounds=rounds, clock=time.process_time)
    return {
        "problem": "tomography",
        "cells": cells,
        "outputs": outputs,
        "1 source ms": 1e3 * seconds["one"],
        "16 sources ms": 1e3 * seconds["sixteen"],
        "16 over 1": seconds["sixteen"] / seconds["one"],
    }


def _around(count: int) -> list[list[float]]:
    """Return points spread evenly along the boundary of the unit square."""
    way = 4 * (np.arange(count) + 0.5) / count
    corners = [0, 1, 1, 0, 0], [0, 0, 1, 1, 0]
    return np.column_stack([np.interp(way, range(5), axis) for axis in corners]).tolist()
