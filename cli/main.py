"""The entry point: it lists the commands and turns known failures into one message."""

import errno
import json
import logging
import sys
from typing import TYPE_CHECKING

from dinokit.cli.processes import is_first_process

if TYPE_CHECKING:
    import typer

_EXTRA_OF = {
    "operators": ("torch", "arviz_stats", "h5netcdf", "umbridge", "aiohttp"),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "experiments": (
        "sklearn",
        "torchvision",
        "PIL",
        "tokenizers",
        "pytorch_optimizer",
        "neuralop",
        "transformers",
        "timm",
        "schedulefree",
        "prodigyopt",
        "jax",
        "optax",
    ),
    "pde": ("numba", "llvmlite", "sksparse", "netCDF4", "requests"),
    "cli": (
        *("typer", "rich", "matplotlib", "numpy", "scipy", "h5py", "pydantic", "pydantic_core"),
        *("threadpoolctl", "safetensors", "meshio", "openpyxl", "pint", "filelock", "zlib_ng"),
    ),
}
# These hold the extra `cli`, so a user who has nothing yet installs once and not twice.
_COMMANDS_OF = {
    "operators": (
        *("run", "train", "evaluate", "predict", "infer", "propagate", "export"),
        *("optimize", "design", "sensitivity", "serve"),
    ),
    "experiments": ("experiment", "benchmark"),
}
_FENICSX = 'fenics-dolfinx=0.11 petsc4py mpich numba "scikit-sparse>=0.5"'
_FROM_CONDA = {
    _FENICSX: ("dolfinx", "ufl", "basix", "ffcx", "petsc4py", "mpi4py"),
    "python-gmsh": ("gmsh",),
}
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_NO_MEMORY = "This job has reached its limit of memory ({}). Ask for less, or give it more."


def main() -> None:
    """Run the command line."""
    try:
        logging.basicConfig(format="%(message)s")
        application()(prog_name="dinokit")
    except ModuleNotFoundError as error:
        if (remedy := how_to_install((error.name or "").partition(".")[0])) is None:
            raise
        _fail(f"This command needs {error.name}, which is not installed. {remedy}")
    except OSError as error:
        if error.filename is None and error.errno not in _NO_ROOM:
            raise
        _fail(f"{error.filename or 'Cannot write'}: {error.strerror}.")
    except MemoryError as error:
        _fail(_NO_MEMORY.format(error))
    except Exception as error:
        if isinstance(error, RuntimeError) and str(error).startswith("cannot load MPI library"):
            _fail(
                "mpi4py finds no MPI library. Load your site's MPI module, or run: "
                "conda install -c conda-forge mpich"
            )
        if isinstance(error, RuntimeError) and "can't allocate memory" in str(error):  # By torch.
            _fail(_NO_MEMORY.format(str(error).rpartition("memory: ")[2]))
        # The library is loaded by now if it raised, and --help need not wait for it.
        known = sys.modules.get("dinokit.data.support.errors")
        if known is None or not isinstance(error, known.DinokitError):
            raise
        _fail(str(error), status=143 if isinstance(error, known.StoppedError) else 1)


def application() -> typer.Typer:
    """Return the command with all its subcommands."""
    import typer

    from dinokit.cli.commands import (
        benchmark,
        datasets,
        decisions,
        experiment,
        inference,
        info,
        pipeline,
        prediction,
        serving,
        training,
    )

    app = typer.Typer(
        help="Learn fast, differentiable surrogates of PDEs from their values and Jacobians.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.command()(pipeline.run)
    app.command()(datasets.check)
    app.command()(datasets.generate)
    app.command("import")(datasets.import_)
    app.command()(training.train)
    app.command()(training.evaluate)
    app.command()(prediction.predict)
    app.command()(inference.infer)
    app.command()(inference.propagate)
    app.command()(decisions.optimize)
    app.command()(decisions.design)
    app.command()(decisions.sensitivity)
    app.command()(prediction.export)
    app.command()(serving.serve)
    app.command()(info.info)
    app.command()(experiment.experiment)
    app.command()(benchmark.benchmark)
    return app


def how_to_install(module: str) -> str | None:
    """Return the remedy for a missing top-level module, if it is one that dinokit uses."""
    if module in _EXTRA_OF["cli"]:
        for extra, commands in _COMMANDS_OF.items():
            if set(sys.argv[1:2]) & set(commands):
                return _pip_install(extra)
    for extra, modules in _EXTRA_OF.items():
        if module in modules:
            return _pip_install(extra)
    for packages, modules in _FROM_CONDA.items():
        if module in modules:
            return f"Run: conda install -c conda-forge {packages}"
    if module == "tensorboard":
        return "Run: pip install tensorboard"
    if module in ("dolfin", "hippylib"):
        return "Use the environment of environment-hippylib.yml."
    return None


def _pip_install(extra: str) -> str:
    """Name the wheel or commit that this copy came from, since PyPI has no dinokit."""
    from importlib.metadata import distributions

    installed = next(iter(distributions(name="dinokit")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if commit := origin.get("vcs_info"):
        source = f"{commit['vcs']}+{origin['url']}@{commit['commit_id']}"
    elif "archive_info" in origin:
        source = origin["url"]
    else:
        return f'In a checkout of dinokit, run: pip install ".[{extra}]"'
    return f'Run: pip install "dinokit[{extra}] @ {source}"'


def _fail(message: str, status: int = 1) -> None:
    if is_first_process():
        print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)
