"""`dinokit predict` and `export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dinokit.cli import models, options
from dinokit.cli.output.display import progress_display, say

_Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out if it is a file.")]


def predict(
    model: models.ModelOrProblem,
    parameters: Annotated[
        Path,
        Argument(
            help="Arrays or a table with a row per sample, a .vtu or .xdmf file, or a dataset."
        ),
    ],
    out: Annotated[Path, Option(help="A folder, or one .h5, .npz, .npy or .csv file.")],
    jacobians: Annotated[bool, Option("--jacobians", help="Also write the Jacobians.")] = False,
    fields: Annotated[
        bool | None,
        Option(help="Write ParaView files to the folder.", show_default="if outputs are a field"),
    ] = None,
    array: Annotated[str | None, Option(help="The array or field of PARAMETERS to read.")] = None,
    at: Annotated[
        Path | None, Option(help="A table of points at which to give an operator's field output.")
    ] = None,
    overwrite: _Overwrite = False,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
) -> None:
    """Compute outputs with error bars, and flag parameters that are far from the training data."""
    from dinokit.cli.output.prediction_files import FILE_SUFFIXES, PREDICTIONS, write_predictions
    from dinokit.data.readers.parameters import open_parameter_rows
    from dinokit.data.support.files import require_own_folder

    if out.suffix.lower() in FILE_SUFFIXES:
        _require_new(out, overwrite, parameters)
    else:
        require_own_folder(out, PREDICTIONS, "prediction")
    settings = options.read_settings(None, set_)
    about = models.load_models(model, None, settings, (), device=device, network=network)
    function = about.operator or about.truth
    if at is not None:
        function = _at_points(about.operator, at)
    space = about.description.parameters
    with (
        open_parameter_rows(parameters, space, array=array) as rows,
        progress_display() as progress,
    ):
        write_predictions(
            out, function, rows, jacobians=jacobians, fields=fields, progress=progress
        )
    say(f"{out} holds the outputs{' and Jacobians' * jacobians} of {len(rows)} parameter(s).")


def export(
    model: options.Model,
    out: Annotated[Path, Option(help="A folder, or one .pt2 or .onnx file.")],
    format_: Annotated[
        str | None, Option("--format", help="torch or onnx.", show_default="both, for a folder")
    ] = None,
    jacobian: Annotated[
        bool | None, Option(help="Give the Jacobian as a second result.", show_default="if it fits")
    ] = None,
    overwrite: _Overwrite = False,
    network: options.Network = None,
) -> None:
    """Write the value and Jacobian as a torch.export program and as ONNX."""
    from dinokit.data import InputError
    from dinokit.data.store.results import write_columns
    from dinokit.data.support.files import require_own_folder, write_atomically
    from dinokit.data.support.settings import unknown_name
    from dinokit.operators.export import SUFFIXES, exported_bytes, has_jacobian

    if format_ is not None and format_ not in SUFFIXES:
        raise unknown_name("format", format_, SUFFIXES)
    suffixes = [suffix for name, suffix in SUFFIXES.items() if format_ in (None, name)]
    if is_file := out.suffix.lower() in SUFFIXES.values():
        if out.suffix.lower() not in suffixes:
            raise InputError(f"A file of the format {format_} must end in {suffixes[0]}.")
        _require_new(out, overwrite, model)
        files = [out]
    else:
        names = [f"operator{suffix}" for suffix in SUFFIXES.values()]
        require_own_folder(out, next((n for n in names if (out / n).exists()), names[0]), "export")
        files = [out / f"operator{suffix}" for suffix in suffixes]
    operator = options.read_operator(model, "cpu", network)
    jacobian = has_jacobian(operator, jacobian)
    contents = [exported_bytes(operator, file.suffix, jacobian=jacobian) for file in files]
    for file, content in zip(files, contents, strict=True):
        write_atomically(file, content)
    for name in () if is_file else ("parameter_coordinates", "output_coordinates"):
        if (points := getattr(operator.description, name)) is not None:
            write_columns(out / f"{name}.csv", points, {})
    size, outputs = len(operator.input_mean), len(operator.output_mean)
    results = f"q (batch, {outputs})" + f" and J (batch, {outputs}, {size})" * jacobian
    say(f"Wrote {' and '.join(map(str, files))}: float32 m (batch, {size}) to {results}.")


def _at_points(operator: Any, table: Path) -> Any:
    from dinokit.data import InputError
    from dinokit.data.readers.points import read_points

    outputs = () if operator is None else operator.description.outputs
    if not (nodes := [(part.nodal or part).points for part in outputs if part.is_field]):
        raise InputError("--at needs a trained operator whose output is a field. Leave it out.")
    return operator.on(outputs=read_points(table, nodes[0].shape[1])[0])


def _require_new(out: Path, overwrite: bool, source: Path) -> None:
    from dinokit.data import InputError

    if out.is_dir() or (out.exists() and source.exists() and out.samefile(source)):
        raise InputError(
            f"{out} is {'a folder' if out.is_dir() else 'the input'}. Give a new file."
        )
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Give another --out, or add --overwrite.")
