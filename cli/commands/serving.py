"""`dinokit serve`."""

from typing import Annotated

from typer import Option

from dinokit.cli import models, options
from dinokit.cli.output.display import say


def serve(
    model: models.ModelOrProblem,
    host: Annotated[
        str | None,
        Option(help="The address to listen on. 0.0.0.0 is all of them.", show_default="127.0.0.1"),
    ] = None,
    port: Annotated[int | None, Option(help="0 takes any free one.", show_default="4242")] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model.", show_default="forward")
    ] = None,
    device: options.Device = None,
    network: options.Network = None,
    set_: options.Set = None,
    config: options.Config = None,
) -> None:
    """Offer values, gradients and Jacobian products to other tools, by UM-Bridge."""
    from dinokit.operators.decisions import serving

    def announce(server: serving.Server) -> None:
        for served in server.models:
            sizes = f"{served.get_input_sizes()} to {served.get_output_sizes()}"
            say(f"Serving {served.name} at {server.url}, from vectors of the sizes {sizes}.")
        say("Stop it with Ctrl-C.")

    kind = serving.ServerSettings
    own, rest = kind.split(options.read_settings(config, set_, host=host, port=port, name=name))
    kind(**own)
    loaded = models.load_models(
        model, None, rest, kind.model_fields, device=device, network=network
    )
    served = loaded.operator or loaded.truth
    assert served is not None
    serving.serve(served, ready=announce, **own)
