"""Options that several commands share, and the reading of `--set` and `--config`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Problem = Annotated[
    str,
    Argument(help="A preset such as wells, FILE.py:FUNCTION, or a UM-Bridge server's address."),
]
Data = Annotated[Path, Argument(help="A dataset's folder.")]
Model = Annotated[Path, Argument(help="The --out folder of `dinokit train`, or its model file.")]
Out = Annotated[Path, Option(help="The folder for the results.", show_default=False)]
Seed = Annotated[int | None, Option(help="The seed of all randomness.", show_default="0")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if any")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated."),
]
Config = Annotated[Path | None, Option(help="A TOML file of settings. --set overrides it.")]
Recipe = Annotated[str | None, Option(help="default, fast or paper.", show_default="default")]
Optimizer = Annotated[
    str | None,
    Option(
        help="soap, autongn, adam, muon, sgd, or another of dinokit.optim's, such as dan.",
        show_default="the recipe's",
    ),
]
Epochs = Annotated[int | None, Option(help="Passes over the data.", show_default="the recipe's")]
Network = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="What built the network, if it is your own."),
]
Quick = Annotated[bool, Option("--quick", help="A tiny size, to see that it runs.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def read_settings(
    config: Path | None, assignments: list[str] | None, flag: str = "--set", /, **flags: Any
) -> dict[str, Any]:
    """Merge a TOML file, then `--set`, then the flags that were given."""
    from dinokit.data import InputError

    settings: dict[str, Any] = {}
    if config is not None:
        try:
            settings = tomllib.loads(config.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError(f"{config} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(
                f"{config} is not valid TOML: {error}. Write each setting as cells = 32 or "
                'jacobians = "none".'
            ) from None
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"{flag} {assignment} has no value. Write {flag} KEY=VALUE.")
        settings[key.strip()] = read_value(text.strip())
    return settings | {key: value for key, value in flags.items() if value is not None}


def read_operator(model: Path, device: str | None, network: str | None) -> Any:
    """Load the operator that MODEL, --device and --network describe."""
    from dinokit.data.support.functions import load_function
    from dinokit.operators import load_operator
    from dinokit.operators.devices import choose_device

    build = None if network is None else load_function(network)[0]
    return load_operator(model, device=choose_device(device), network=build)


def read_value(text: str) -> Any:
    """Read a TOML value. Anything else is text, so that words and paths need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
