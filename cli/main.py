"""The entry point: it lists the commands and turns known failures into one message."""

import logging
import sys

from dinokit.cli.processes import is_first_process

_EXTRA_OF = {
    "operators": ("torch", "arviz_stats", "meshio"),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "pde": ("mpi4py", "numba", "llvmlite", "sksparse"),
    "cli": (
        "typer",
        "rich",
        "numpy",
        "scipy",
        "h5py",
        "pydantic",
        "matplotlib",
        "threadpoolctl",
        "safetensors",
    ),
}
_FROM_CONDA = {
    "fenics-dolfinx=0.11 petsc4py": ("dolfinx", "ufl", "basix", "ffcx", "petsc4py"),
    "python-gmsh": ("gmsh",),
    "scikit-learn": ("sklearn",),
}


def main() -> None:
    """Run the command line."""
    try:
        _run()
    except ModuleNotFoundError as error:
        if (remedy := _how_to_install((error.name or "").partition(".")[0])) is None:
            raise
        _fail(f"This command needs {error.name}, which is not installed. {remedy}")
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}.")
    except Exception as error:
        # The library is loaded by now if it raised, and --help need not wait for it.
        known = sys.modules.get("dinokit.data.errors")
        if known is None or not isinstance(error, known.DinokitError):
            raise
        _fail(str(error), status=143 if isinstance(error, known.StoppedError) else 1)


def _run() -> None:
    import typer

    from dinokit.cli.commands import (
        benchmark,
        datasets,
        experiment,
        inference,
        info,
        pipeline,
        prediction,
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
    app.command()(prediction.export)
    app.command()(info.info)
    app.command()(experiment.experiment)
    app.command()(benchmark.benchmark)
    logging.basicConfig(format="%(message)s")
    app(prog_name="dinokit")


def _how_to_install(module: str) -> str | None:
    for extra, modules in _EXTRA_OF.items():
        if module in modules:
            return f'In a checkout of dinokit, run: pip install ".[{extra}]"'
    for packages, modules in _FROM_CONDA.items():
        if module in modules:
            return f"Run: conda install -c conda-forge {packages}"
    if module in ("tensorboard", "pytorch_optimizer"):
        return f"Run: pip install {module}"
    if module in ("dolfin", "hippylib"):
        return "Use the environment of environment-hippylib.yml."
    return None


def _fail(message: str, status: int = 1) -> None:
    if is_first_process():
        print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)
