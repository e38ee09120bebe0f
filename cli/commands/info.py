"""`dinokit info`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dinokit.cli import options
from dinokit.cli.output.display import file_size, progress_display, say, show_record

_FAILURES_SHOWN = 5


def info(
    path: Annotated[Path, Argument(help="A dataset, a model or the folder of `dinokit run`.")],
    verify: Annotated[
        bool, Option("--verify", help="Read every shard of a dataset and test its checksums.")
    ] = False,
    plot: Annotated[
        Path | None, Option(help="Draw one sample of a dataset in this PNG file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Describe a dataset or a model."""
    from dinokit.data import InputError
    from dinokit.data.store.header import HEADER_NAME

    if (path / HEADER_NAME).exists() or any(path.glob("shard-*.h5")):
        if plot is not None:
            _plot_sample(path, plot)
        _describe_dataset(path, verify, as_json)
    elif plot is not None:
        raise InputError(f"--plot draws a sample of a dataset, and {path} holds none.")
    elif path.is_file() or any(path.glob("*.safetensors")) or (path / "model").is_dir():
        show_record(_model_record(path), as_json=as_json)
    else:
        cause = "holds neither a dataset nor a model" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Give the --out of `dinokit generate` or `train`.")


def _plot_sample(path: Path, picture: Path) -> None:
    from dinokit.cli.output.part_plots import sample_figure
    from dinokit.data import InputError, open_dataset
    from dinokit.data.support.figures import write_figure

    if picture.suffix.lower() != ".png":
        raise InputError(f"--plot writes a PNG file. Give a name that ends in .png, not {picture}.")
    if not len(data := open_dataset(path)):
        raise InputError(f"{path} has no solved sample to draw. Generate some first.")
    write_figure(sample_figure(data), picture)


def _describe_dataset(path: Path, verify: bool, as_json: bool) -> None:
    from dinokit.data.store.dataset import COARSE_NAME, open_shards
    from dinokit.data.store.header import HEADER_NAME, read_header

    if verify:
        for header_file in (path / HEADER_NAME, *path.glob(f"{COARSE_NAME}/{HEADER_NAME}")):
            _verify(header_file.parent)
    data = open_shards(path, read_header(path, matrices=False))
    header, size = data.header, sum(file.stat().st_size for file in path.rglob("*.h5"))
    record = {
        "kind": "dataset",
        "samples": len(data),
        **({"coarse_samples": len(coarse)} if (coarse := data.coarse) is not None else {}),
        "first_and_last_index": data.indices[[0, -1]].tolist() if len(data) else None,
        "failed_samples": list(data.failures),
        "parameters": data.parameters.shape[1],
        "outputs": data.outputs.shape[1],
        **_parts(data.description),
        "jacobians": header.jacobian_form if data.has_jacobians else "none",
        "jacobian_norm": data.description.jacobian_norm,
        "shards": len(data.shards),
        "size": size if as_json else file_size(size),
        "settings": dict(header.settings),
    }
    show_record(record | ({"verified": True} if verify else {}), as_json=as_json)
    for index, reason in [] if as_json else list(data.failures.items())[:_FAILURES_SHOWN]:
        say(f"Sample {index} failed: {reason}")


def _parts(about: Any) -> dict[str, Any]:
    spaces = {"parameter_parts": about.parameters, "output_parts": about.outputs}
    named = {key: space for key, space in spaces.items() if space and not space.is_anonymous}
    parts = {key: {part.name: part.summary for part in space} for key, space in named.items()}
    return parts | {"prior": about.prior and type(about.prior).__name__}


def _verify(path: Path) -> None:
    from dinokit.data import DatasetError
    from dinokit.data.store.hdf5 import DamagedFileError
    from dinokit.data.store.header import read_header
    from dinokit.data.store.shards import open_shard, shard_paths

    header, files, damaged = read_header(path), shard_paths(path), []
    with progress_display() as progress:
        for number, file in enumerate(files, 1):
            try:
                open_shard(file, header.fingerprint).verify()
            except DamagedFileError as error:
                damaged.append(str(error))
            progress("Verifying", number, len(files))
    if damaged:
        raise DatasetError("\n".join(damaged))


def _model_record(path: Path) -> dict[str, Any]:
    from dinokit.data.store.model_file import model_path, network_weights, read_model

    tree = read_model(file := model_path(path), matrices=False)
    training = dict(tree["training"])
    (parameters, inputs), (outputs, rank) = (
        map(int, tree[f"{side}_basis"].encoder.shape) for side in ("input", "output")
    )
    return {
        "kind": "checkpoint" if "loop" in tree else "model",
        "file": str(file),
        "parameters": parameters,
        "outputs": outputs,
        **_parts(tree["description"]),
        "input_rank": inputs,
        "output_rank": rank,
        "network": tree["architecture"] or tree["network_class"],
        "weights": network_weights(tree),
        "dataset": training.pop("dataset", None),
        "training": {key: value for key, value in training.items() if value not in (None, {})},
    }
