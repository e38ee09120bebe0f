"""Filling a dataset with a model's samples, on any number of ranks."""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data import Dataset, InputError, active_subspace, kle, open_dataset, pod
from dinokit.data.model import Model, SolveError, describe
from dinokit.data.readers.parameters import open_parameter_rows
from dinokit.data.store.header import HEADER_NAME, Example, Header, read_header, write_header
from dinokit.data.support.files import require_own_folder
from dinokit.data.support.progress import Progress, no_progress
from dinokit.data.support.threads import one_thread_by_default
from dinokit.pde.generation import resuming
from dinokit.pde.generation.ranks import on_first_rank, together, world
from dinokit.pde.generation.sampling import Extent, GenerationSettings, Sampler
from dinokit.pde.generation.scheduling import solve_samples

_FIELD_RANK = 64


def generate(
    model: Model,
    out: str | os.PathLike[str],
    *,
    samples: int,
    start: int = 0,
    seed: int = 0,
    settings: GenerationSettings | None = None,
    comm: Any = None,
    progress: Progress = no_progress,
) -> Dataset:
    """Make those of the samples `start` to `start + samples - 1` that `out` does not hold yet.

    Collective over `comm`, by default MPI's world. Every rank passes a model of its own. Jobs that
    know nothing of each other may fill one folder at once.
    """
    extent = Extent(samples=samples, start=start, seed=seed)
    comm, folder = world() if comm is None else comm, Path(out)
    wanted = range(extent.start, extent.start + extent.samples)
    on_first_rank(comm, lambda: require_own_folder(folder, HEADER_NAME, "dataset"))
    with one_thread_by_default(), contextlib.ExitStack() as stack:
        chosen = settings or GenerationSettings()
        sampler = together(comm, lambda: prepare_sampler(model, chosen, extent.seed, wanted, stack))
        pilot = folder / f".pilot-{start}"
        if not on_first_rank(comm, (folder / HEADER_NAME).exists):
            sampler = _with_example(_with_bases(sampler, pilot, comm, progress), comm)
        _fill(sampler, folder, wanted, comm, progress, "Solving")
        on_first_rank(comm, lambda: shutil.rmtree(pilot, ignore_errors=True))
    return on_first_rank(comm, lambda: open_dataset(folder))


def prepare_sampler(
    model: Model,
    settings: GenerationSettings,
    seed: int,
    wanted: range,
    stack: contextlib.ExitStack,
) -> Sampler:
    """Return the sampler for a dataset that has no bases yet."""
    description, supplied = describe(model), None
    if description.output_mass is not None and settings.output_rank is None:
        settings = settings.replace(output_rank=_FIELD_RANK)
    if settings.parameters is not None:
        path = Path(settings.parameters)
        nodes = description.parameter_coordinates
        size = None if nodes is None else len(nodes)
        supplied = stack.enter_context(open_parameter_rows(path, size, nodes=nodes))
        if wanted.stop > len(supplied):
            raise InputError(f"{path} has {len(supplied)} samples, and {wanted.stop} are needed.")
        # The samples are not the prior's, so its covariance would weigh the errors wrongly.
        description = replace(description, prior_mean=None, prior_stiffness=None, prior_weight=None)
    recorded = {
        **getattr(model, "origin", {"problem": type(model).__name__}),
        **settings.model_dump(exclude={"max_failures"}),
        "seed": seed,
    }
    return Sampler(model, Header(recorded, description), settings, seed, supplied)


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

    header = sampler.header
    if settings.jacobians != "none" and (rank := settings.output_rank):
        states = pilot(header, "outputs", "none")
        basis = on_first_rank(comm, lambda: pod(open_dataset(states), rank))
        header = replace(header, output_basis=basis)
    if settings.jacobians == "basis":
        if settings.input_basis == "active":
            data = pilot(header, "inputs", "whole")
            basis = on_first_rank(
                comm, lambda: active_subspace(open_dataset(data), settings.input_rank)
            )
        else:
            basis = on_first_rank(comm, lambda: kle(header.description, settings.input_rank))
        header = replace(header, input_basis=basis)
    return replace(sampler, header=header)


def _with_example(sampler: Sampler, comm: Any) -> Sampler:
    """Keep the state of sample 0 for plots. This solve also finds a faulty model early."""

    def solve() -> Example | None:
        m = sampler.parameter(0)
        with contextlib.suppress(SolveError):
            if (state := getattr(sampler.model.linearize(m), "state", None)) is not None:
                return Example(m, np.array(state, dtype=np.float64))
        return None

    return replace(sampler, header=replace(sampler.header, example=on_first_rank(comm, solve)))


def _fill(
    sampler: Sampler, folder: Path, wanted: range, comm: Any, progress: Progress, stage: str
) -> None:
    """Create or take up the dataset in `folder`, and solve what it lacks."""

    def settle_header() -> Header:
        if not (folder / HEADER_NAME).exists():
            write_header(folder, sampler.header)
        header = read_header(folder)
        resuming.require_same_setup(
            folder, header, sampler.header.settings, sampler.header.description
        )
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
