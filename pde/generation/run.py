"""Filling a dataset with a model's samples, on any number of ranks."""

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data import (
    Basis,
    Dataset,
    Description,
    InputError,
    Space,
    active_subspace,
    kle,
    open_dataset,
    pod,
)
from dinokit.data.description import SizedDescription
from dinokit.data.model import Model, SolveError, describe
from dinokit.data.readers.parameters import open_parameter_rows
from dinokit.data.scales import with_scales
from dinokit.data.store.dataset import COARSE_NAME
from dinokit.data.store.header import HEADER_NAME, Header, read_header, write_header
from dinokit.data.store.records import as_stored
from dinokit.data.support.files import require_own_folder
from dinokit.data.support.progress import Progress, no_progress
from dinokit.data.support.threads import one_thread_by_default
from dinokit.pde.generation import resuming
from dinokit.pde.generation.coarse import coarse_model, coarse_only, coarse_sampler
from dinokit.pde.generation.ranks import on_first_rank, on_leaders, together, world
from dinokit.pde.generation.sampling import Extent, GenerationSettings, Sampler
from dinokit.pde.generation.scheduling import solve_samples
from dinokit.pde.generation.storing import with_storage

_TRIES = 3
_FLOAT32_RANGE = 1e-25, 1e25  # For the largest entry, with room for the others and for sums.


@on_leaders
def generate(
    model: Model,
    out: str | os.PathLike[str],
    *,
    samples: int,
    start: int = 0,
    seed: int = 0,
    coarse: Model | Mapping[str, Any] | None = None,
    coarse_samples: int | None = None,
    settings: GenerationSettings | None = None,
    comm: Any = None,
    progress: Progress = no_progress,
    **changes: Any,
) -> Dataset:
    """Make those of the samples `start` to `start + samples - 1` that `out` does not hold yet.

    Other keywords are fields of `GenerationSettings`, and go before those of `settings`.
    `coarse` is a cheaper model of the same problem, or the settings that make it so, as in
    `{"cells": 20}`. It is solved at the same parameters and at `coarse_samples` more.

    Collective over `comm`, by default MPI's world. Every rank passes a model of its own. Jobs that
    know nothing of each other may fill one folder at once. Sample i follows from `seed` and i
    alone, and `progress` is called with a stage's name, the samples done and all samples.

        >>> from dinokit.pde import load_problem
        >>> problem = load_problem("line", cells=4)
        >>> data = generate(problem, "few", samples=2, coarse={"cells": 2}, coarse_samples=3)
        >>> data.jacobians.shape, len(data.coarse)
        ((2, 50, 25), 5)
    """
    extent = Extent(samples=samples, start=start, seed=seed, coarse_samples=coarse_samples)
    if (coarse is None) != (coarse_samples is None):
        raise InputError(
            "Coarse samples need both what makes them cheap and their number, as in "
            "--coarse cells=20 --coarse-samples 4500."
        )
    comm, folder = world() if comm is None else comm, Path(out)
    wanted = range(extent.start, extent.start + extent.samples)
    on_first_rank(comm, lambda: require_own_folder(folder, HEADER_NAME, "dataset"))
    _keep_freed_memory()
    with one_thread_by_default(), contextlib.ExitStack() as stack:
        chosen = (settings or GenerationSettings()).replace(**changes)
        sampler = together(comm, lambda: prepare_sampler(model, chosen, extent.seed, wanted, stack))
        cheap = None if coarse is None else together(comm, lambda: coarse_model(model, coarse))
        pilot = folder / f".pilot-{start}"
        if not on_first_rank(comm, (folder / HEADER_NAME).exists):
            sampler = _with_example(sampler, comm)
            if cheap is not None:  # A misfit shows before the long work.
                together(comm, lambda: coarse_sampler(sampler, cheap))
            sampler = _with_bases(sampler, pilot, comm, progress)
        sampler = _fill(sampler, folder, wanted, comm, progress, "Solving")
        on_first_rank(comm, lambda: shutil.rmtree(pilot, ignore_errors=True))
        if cheap is not None:
            sampler = together(comm, lambda: coarse_sampler(sampler, cheap))
            more = coarse_only(wanted, extent.coarse_samples or 0)
            for indices, stage in ((wanted, "Coarse twins"), (more, "Coarse samples")):
                _fill(sampler, folder / COARSE_NAME, indices, comm, progress, stage)
    return on_first_rank(comm, lambda: open_dataset(folder))


def _keep_freed_memory() -> None:
    """Spare each sample the page faults of its arrays.

    glibc returns freed memory to the system beyond twice the largest block that it has seen freed,
    and counts blocks of up to 32 MiB.
    """
    np.empty(2**25 - 2**16, dtype=np.uint8)


def prepare_sampler(
    model: Model,
    settings: GenerationSettings,
    seed: int,
    wanted: range,
    stack: contextlib.ExitStack,
) -> Sampler:
    """Return the sampler for a dataset that has no bases yet."""
    description, supplied = as_stored(describe(model)), None
    if settings.parameters is not None:
        path = Path(settings.parameters)
        supplied = stack.enter_context(open_parameter_rows(path, description.parameters))
        if wanted.stop > len(supplied):
            raise InputError(f"{path} has {len(supplied)} samples, and {wanted.stop} are needed.")
        # The samples are not the prior's, so its covariance would weigh the errors wrongly.
        description = description.replace(prior=None)
    settings = with_storage(settings, description)
    recorded = {
        **getattr(model, "origin", {"problem": type(model).__name__}),
        **settings.model_dump(exclude={"max_failures"}),
        "seed": seed,
    }
    physics = model.fingerprint() if hasattr(model, "fingerprint") else None
    rows = None if settings.jacobians == "none" else settings.random_rows
    header = Header(recorded, description, random_rows=rows, physics=physics)
    return Sampler(model, header, settings, seed, supplied)


def _with_bases(sampler: Sampler, folder: Path, comm: Any, progress: Progress) -> Sampler:
    """Fit the bases in which Jacobians are stored. Each pilot run is a resumable dataset."""
    settings = sampler.settings

    def pilot(header: Header, name: str, jacobians: str) -> Path:
        count = min(settings.pilot_samples, len(sampler.supplied or ()) or settings.pilot_samples)
        run = replace(
            sampler, header=header, settings=settings.replace(jacobians=jacobians), pilot=True
        )
        _fill(run, folder / name, range(count), comm, progress, f"Pilot run for the {name}")
        return folder / name

    def fitted(
        header: Header, name: str, jacobians: str, fit: Callable[[Dataset], Basis]
    ) -> Header:
        """Return the header with the basis, and with the scales that the basis rests on."""
        path = pilot(header, f"{name}s", jacobians)

        def work() -> tuple[Description, Basis]:
            data = with_scales(open_dataset(path))
            return data.description, fit(data)

        about, basis = on_first_rank(comm, work)
        changes: dict[str, Any] = {"description": about, f"{name}_basis": basis}
        return replace(header, **changes)

    header, rank = sampler.header, settings.input_rank
    if settings.jacobians != "none" and (output_rank := settings.output_rank):
        header = fitted(header, "output", "none", lambda data: pod(data, output_rank))
    if settings.jacobians == "basis" and settings.input_basis == "active":
        header = fitted(header, "input", "whole", lambda data: active_subspace(data, rank))
    elif settings.jacobians == "basis":
        header = replace(
            header, input_basis=on_first_rank(comm, lambda: kle(header.description, rank))
        )
    return replace(sampler, header=header)


def _with_example(sampler: Sampler, comm: Any) -> Sampler:
    """Solve one sample for the sizes, the range of its Jacobian, and a state to draw.

    This solve also finds a faulty model early.
    """

    def look() -> Header:
        header = sampler.header
        for index in range(min(_TRIES, len(sampler.supplied or range(_TRIES)))):
            m = sampler.parameter(index)
            try:
                at_m = sampler.model.linearize(m.copy())
            except SolveError:
                continue
            about = header.description.sized(len(m), np.size(at_m.value))
            if (state := getattr(at_m, "state", None)) is not None:
                header = replace(header, example={"parameter": m, "state": np.array(state, float)})
            is_wide = sampler.settings.jacobians != "none" and _leaves_float32(at_m.value, m, about)
            return replace(header, description=about, needs_float64=is_wide)
        return header

    return replace(sampler, header=on_first_rank(comm, look))


def _leaves_float32(q: np.ndarray, m: np.ndarray, about: SizedDescription) -> bool:
    """Judge by the size of each part, alone and in its norm, and by their quotients."""

    def sizes(space: Space, vector: np.ndarray) -> np.ndarray:
        parts = [(part, vector[None, part.entries]) for part in space]
        found = np.array([[np.abs(own).max(), part.norms(own)[0]] for part, own in parts])
        return np.append(found[found > 0], 1.0)

    outputs = sizes(about.outputs, np.ravel(q))
    every = np.divide.outer(outputs, sizes(about.parameters, m))
    return bool(every.min() < _FLOAT32_RANGE[0] or every.max() > _FLOAT32_RANGE[1])


def _fill(
    sampler: Sampler, folder: Path, wanted: range, comm: Any, progress: Progress, stage: str
) -> Sampler:
    """Create or take up the dataset in `folder`, solve what it lacks, and return its sampler."""

    def settle_header() -> Header:
        if not (folder / HEADER_NAME).exists():
            write_header(folder, sampler.header)
        header = read_header(folder)
        resuming.require_same_setup(folder, header, sampler.header)
        return header

    settled = replace(sampler, header=on_first_rank(comm, settle_header))
    data = resuming.intact_samples(folder, settled.header, wanted, comm)
    own = data.subset((data.indices >= wanted.start) & (data.indices < wanted.stop))
    on_first_rank(comm, lambda: resuming.require_same_samples(own if len(own) else data, settled))
    missing = np.setdiff1d(np.arange(wanted.start, wanted.stop), own.indices, assume_unique=True)
    # Samples that failed before come last, so that they alone never stop a run that can go on.
    missing = missing[np.argsort(np.isin(missing, list(data.failures)), kind="stable")]
    solve_samples(
        settled,
        folder,
        missing.tolist(),
        solved_before=len(own),
        failed_before=data.failures,
        comm=comm,
        report=lambda done: progress(stage, len(own) + done, len(wanted)),
    )
    return settled
