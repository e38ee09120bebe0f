"""`dinokit train` and `evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dinokit.cli import options
from dinokit.cli.output.display import progress_display, say, show_record, show_rows
from dinokit.cli.processes import is_first_process

if TYPE_CHECKING:
    from dinokit.data import Dataset
    from dinokit.operators import Evaluation, TrainingResult


def train(
    data: options.Data,
    out: options.Out,
    start: Annotated[
        Path | None,
        Option("--from", metavar="MODEL", help="Train on from this model's weights."),
    ] = None,
    recipe: options.Recipe = None,
    optimizer: options.Optimizer = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    epochs: options.Epochs = None,
    test_samples: Annotated[
        int | None,
        Option(help="Hold out the sample indices below this.", show_default="every tenth"),
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
    config: options.Config = None,
) -> None:
    """Train an operator, alone or under torchrun, mpiexec or srun. Run it again to resume."""
    from dinokit.data import open_dataset

    flags = {"recipe": recipe, "optimizer": optimizer, "lr": lr, "epochs": epochs, "seed": seed}
    settings = options.read_settings(
        config, set_, test_samples=test_samples, device=device, **flags
    )
    dataset = open_dataset(data)
    result = make_operator(dataset, out, settings, start=start)
    if not is_first_process():
        return
    from dinokit.cli.output.training_plots import plot_training

    plot_training(out / "plots", dataset, {result.operator.training_record["recipe"]: result})
    say(result.summary)
    if result.test is not None:
        show_evaluation(result.test)
    say(f"The model and its plots are in {out}.")


def make_operator(
    data: Dataset, out: Path, settings: dict[str, Any], label: str = "", start: Path | None = None
) -> TrainingResult:
    """Train, and keep the test errors beside the model. `label` is added to the progress lines."""
    from dinokit import operators
    from dinokit.data.support.files import write_atomically

    operators.TrainingSettings(**settings)
    with progress_display() as show:
        result = operators.train(
            data,
            out,
            start=start,
            progress=lambda stage, *counts: show(stage + label, *counts),
            **settings,
        )
    if result.test is not None and is_first_process():
        write_atomically(out / "errors.json", json.dumps(result.test.summary(), indent=2).encode())
    return result


def evaluate(
    model: options.Model,
    data: options.Data,
    keep: Annotated[
        bool, Option("--keep", help="Store the errors in MODEL, for inference and error bars.")
    ] = False,
    device: options.Device = None,
    network: options.Network = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's errors on the samples of a dataset that it was not trained on."""
    from dinokit.data import open_dataset

    dataset = open_dataset(data)

    from dinokit import operators

    operator = options.read_operator(model, device, network)
    with progress_display() as progress:
        found = operators.evaluate(operator, dataset, progress=progress)
    if keep:
        import torch

        from dinokit.data.store.model_file import model_path, read_tree, write_tree
        from dinokit.operators.storage import operator_tree

        operators.measure_errors(operator, dataset)
        file = model_path(model)  # Its history, or a checkpoint's state, stays.
        new = {k: v for k, v in operator_tree(operator).items() if k in ("tested", "held_out")}
        write_tree(file, read_tree(file, torch.tensor) | new)
    show_evaluation(found, as_json=as_json)


def show_evaluation(found: Evaluation, *, as_json: bool = False) -> None:
    """Print the errors and the worst samples."""
    summary = found.summary()
    if as_json:
        show_record(summary, as_json=True)
        return
    worst = summary.pop("worst_samples")
    parts = summary.pop("parts", {})
    show_record(summary)
    if parts:
        say("\nThe errors above are those of the worst part. Each part:")
        _show_table([{"part": name} | errors for name, errors in parts.items()])
    say("\nThe worst samples:")
    _show_table(worst)


def _show_table(rows: list[dict[str, Any]]) -> None:
    show_rows([{key.replace("_", " "): value for key, value in row.items()} for row in rows])
