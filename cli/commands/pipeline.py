"""`dinokit run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dinokit.cli import options
from dinokit.cli.commands.datasets import make_dataset
from dinokit.cli.commands.training import make_operator
from dinokit.cli.output.display import say, show_rows

if TYPE_CHECKING:
    from dinokit.data import Dataset

_DEFAULTS = {"samples": 600, "recipe": "fast"}


def run(
    out: options.Out,
    problem: options.Problem = "wells",
    samples: Annotated[
        int | None, Option(help="How many samples to make.", show_default=str(_DEFAULTS["samples"]))
    ] = None,
    recipe: Annotated[
        str | None, Option(help="default, fast or paper.", show_default="fast")
    ] = None,
    optimizer: options.Optimizer = None,
    epochs: options.Epochs = None,
    compare: Annotated[bool, Option(help="Also train without any Jacobians.")] = True,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
    config: options.Config = None,
) -> None:
    """Generate samples, train an operator, print its errors and leave plots.

    Under mpiexec all ranks generate, and the first one trains.
    """
    flags = {"samples": samples, "recipe": recipe, "optimizer": optimizer, "epochs": epochs}
    settings = _DEFAULTS | options.read_settings(config, set_, seed=seed, device=device, **flags)

    from dinokit.pde.generation.ranks import on_first_rank, world

    comm = world()  # Before torch, so that only one rank says if that is missing.

    from dinokit.data.store.header import HEADER_NAME
    from dinokit.data.support.files import require_own_folder
    from dinokit.data.support.launchers import working_alone
    from dinokit.operators import TrainingSettings
    from dinokit.operators.training.run import check_settings
    from dinokit.pde import GenerationSettings

    training, generation = TrainingSettings.split(settings)
    shared = {"seed", *GenerationSettings.model_fields}
    generation |= {key: value for key, value in training.items() if key in shared}
    on_first_rank(comm, lambda: check_settings(TrainingSettings(**training)))
    on_first_rank(comm, lambda: require_own_folder(out, f"data/{HEADER_NAME}", "run"))
    data = make_dataset(problem, out / "data", generation, reserved=TrainingSettings.model_fields)
    with working_alone():
        on_first_rank(comm, lambda: _train_and_report(data, out, training, compare))


def _train_and_report(data: Dataset, out: Path, settings: dict[str, Any], compare: bool) -> None:
    from dinokit.cli.output.training_plots import plot_training

    first = make_operator(data, out / "model", settings)
    with_jacobians = first.operator.training_record["jacobian_loss"] != "none"
    results = {"with Jacobians" if with_jacobians else "without Jacobians": first}
    if compare and with_jacobians:
        folder = out / "model-without-jacobians"
        changed = settings | {"jacobian_loss": "none", "input_basis": "kle"}
        results["without Jacobians"] = make_operator(data, folder, changed, " without Jacobians")
    plot_training(out / "plots", data, results)
    tests = {label: result.test for label, result in results.items() if result.test is not None}
    say()
    show_rows(
        [
            {
                "trained": label,
                "output error": test.output_error,
                "Jacobian error": test.jacobian_error,
                "test samples": len(test.indices),
            }
            for label, test in tests.items()
        ]
    )
    say(f"The model is in {out / 'model'} and the plots are in {out / 'plots'}.")
