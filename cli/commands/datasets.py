"""`dinokit check`, `generate` and `import`."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dinokit.cli import options
from dinokit.cli.output.display import duration, file_size, progress_display, say, show_record
from dinokit.cli.processes import default_to_one_thread

if TYPE_CHECKING:
    from dinokit.data import Dataset


def generate(
    problem: options.Problem,
    out: options.Out,
    samples: Annotated[int | None, Option(help="How many samples to make. Required.")] = None,
    start: Annotated[
        int | None, Option(help="The index of the first, for array jobs.", show_default="0")
    ] = None,
    coarse: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A setting that makes the problem cheap, as cells=20."),
    ] = None,
    coarse_samples: Annotated[
        int | None, Option(help="How many samples of the cheap problem to add.")
    ] = None,
    seed: options.Seed = None,
    set_: options.Set = None,
    config: options.Config = None,
) -> None:
    """Solve samples and their Jacobians, alone or under mpiexec. Run it again to resume."""
    default_to_one_thread()
    flags: dict[str, Any] = {
        "samples": samples,
        "start": start,
        "seed": seed,
        "coarse_samples": coarse_samples,
    }
    cheap = options.read_settings(None, coarse, "--coarse") or None
    make_dataset(problem, out, options.read_settings(config, set_, coarse=cheap, **flags))


def make_dataset(
    problem: str, out: Path, settings: dict[str, Any], *, reserved: Collection[str] = ()
) -> Dataset:
    """Do the work of `generate`. `reserved` names the settings that the caller has besides."""
    from dinokit.data.store.header import HEADER_NAME
    from dinokit.data.support.files import require_own_folder
    from dinokit.pde import generate
    from dinokit.pde.generation.ranks import on_first_rank, together, world

    comm = world()
    on_first_rank(comm, lambda: require_own_folder(out, HEADER_NAME, "dataset"))
    model, storage, extent = together(comm, lambda: _prepare(problem, settings, reserved))
    with progress_display() as progress:
        data = generate(model, out, settings=storage, comm=comm, progress=progress, **dict(extent))
    failures = f" {len(data.failures)} failed: see `dinokit info`." if data.failures else ""
    say(f"{out} holds {len(data)} samples.{failures}")
    if (coarse := data.coarse) is not None:
        say(f"It also holds {len(coarse)} coarse samples.")
    if data.has_jacobians and data.header.jacobian_form != "whole":
        say(f"Its Jacobians are stored {data.header.jacobian_form}.")
    return data


def check(
    problem: options.Problem,
    samples: Annotated[
        int | None, Option(help="The size to estimate for.", show_default="1000")
    ] = None,
    seed: options.Seed = None,
    set_: options.Set = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Test a problem's derivatives, and estimate the time and disk that a dataset needs."""
    settings = {"samples": 1000} | options.read_settings(config, set_, samples=samples, seed=seed)

    from dinokit.data import DinokitError
    from dinokit.data.support.threads import one_thread_by_default
    from dinokit.pde import check_model

    model, storage, extent = _prepare(problem, settings, ())
    with one_thread_by_default():
        found = check_model(model, settings=storage, seed=extent.seed)
    seconds, size = (
        found.seconds_per_sample * extent.samples,
        found.bytes_per_sample * extent.samples,
    )
    estimate: dict[str, Any] = {"time_on_one_core": duration(seconds), "disk": file_size(size)}
    estimate = {"core_seconds": seconds, "bytes": size} if as_json else estimate
    show_record(asdict(found) | {"samples": extent.samples} | estimate, as_json=as_json)
    if found.faults:
        raise DinokitError(" ".join(found.faults))


def _prepare(problem: str, settings: dict[str, Any], reserved: Collection[str]) -> tuple[Any, ...]:
    """Return the model, what to store, and which samples."""
    from dinokit.pde.generation.sampling import Extent, GenerationSettings
    from dinokit.pde.loading import build_problem

    storage, rest = GenerationSettings.split(settings)
    extent, rest = Extent.split(rest)
    checked = GenerationSettings(**storage), Extent(**extent)
    known = {*GenerationSettings.model_fields, *Extent.model_fields}
    return build_problem(problem, rest, reserved={*known, *reserved}), *checked


def import_(
    source: Annotated[Path, Argument(help="A hippyflow folder, or an .npz, HDF5 or MATLAB file.")],
    out: options.Out,
    set_: options.Set = None,
    config: options.Config = None,
) -> None:
    """Turn existing samples into a dataset."""
    from dinokit.data import ImportSettings, import_dataset

    settings = ImportSettings(**options.read_settings(config, set_))
    with progress_display() as progress:
        data = import_dataset(source, out, settings=settings, progress=progress)
    say(f"{out} holds {len(data)} samples {'with' if data.has_jacobians else 'without'} Jacobians.")
    for side, space in (
        ("Input", data.description.parameters),
        ("Output", data.description.outputs),
    ):
        for part in () if space.is_anonymous else space:
            grid = (
                f", on a grid of {' x '.join(str(len(axis)) for axis in part.axes)}"
                if part.axes
                else ""
            )
            say(f"{side} {part.name}: {part.summary}{grid}.")
