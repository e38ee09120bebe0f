"""A UM-Bridge server, through which other tools use an operator or a true model."""

import asyncio
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Self
from unittest import mock

import umbridge
from aiohttp import web
from pydantic import Field

from dinokit.data import DinokitError, InputError
from dinokit.data.model import Model
from dinokit.data.support.settings import Settings
from dinokit.data.support.signals import StopRequest
from dinokit.operators.decisions.served import Served, served_models
from dinokit.operators.operator import Operator

_log = logging.getLogger(__name__)
_BYTES_FOR_A_NUMBER, _BYTES_FOR_THE_REST = 64, 2**16
_INDICES = ("outWrt", "inWrt")
_FIELDS: dict[str, tuple[str, ...]] = {
    "/Evaluate": ("input",),
    "/Gradient": ("input", "sens", *_INDICES),
    "/ApplyJacobian": ("input", "vec", *_INDICES),
}


class ServerSettings(Settings):
    """Where a server listens, and what clients call its model.

    >>> ServerSettings().host
    '127.0.0.1'
    """

    host: str = Field(default="127.0.0.1", min_length=1)
    """Only this machine reaches the default. "0.0.0.0" is every network interface."""
    port: int = Field(default=4242, ge=0, le=65535)
    """0 takes any free one."""
    name: str = Field(default="forward", pattern=r"^[\w.-]{1,64}$")


class Server:
    """Offers an operator or a true `model` at `url`, from a thread, until `close`.

    `settings` are those of `ServerSettings`. The model `name` takes and returns one flat vector.
    If there are several parts, `NAME_parts` has a vector for each.

        >>> from dinokit.pde import load_problem
        >>> with Server(load_problem("wells", cells=4), port=0) as server:
        ...     umbridge.HTTPModel(server.url, "forward").get_output_sizes()
        [50]
    """

    def __init__(self, model: Operator | Model, **settings: Any) -> None:
        s = ServerSettings(**settings)
        self.models = served_models(model, s.name)
        self._runner = web.AppRunner(_application(self.models), access_log=None)
        listener = _listen(s.host, s.port)
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if not ipaddress.ip_address(host).is_loopback:
            _log.warning("Warning: Anyone who can reach %s can use the model.", self.url)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._wait_for(self._runner.setup())
        self._wait_for(web.SockSite(self._runner, listener).start())

    def close(self) -> None:
        """Answer the requests that have arrived, and stop."""
        if self._thread.is_alive():
            self._wait_for(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_for(self, work: Any) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()


def serve(
    model: Operator | Model, *, ready: Callable[[Server], object] | None = None, **settings: Any
) -> None:
    """Run a `Server` with these `settings` until Ctrl-C or SIGTERM. Call `ready` once it listens.

    >>> import signal
    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("wells", cells=4)
    >>> serve(problem, port=0, ready=lambda server: signal.raise_signal(signal.SIGINT))
    """
    with Server(model, **settings) as server, StopRequest() as stop:
        if ready is not None:
            ready(server)
        while not stop.requested:
            time.sleep(0.1)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from None


def _application(models: list[Served]) -> web.Application:
    """Return the package's handlers, behind a check of each request.

    The package offers them only by running them itself, on every interface and with no limit on
    size. Those that open shared memory by a name that the client gives are left out.
    """
    with mock.patch.object(web, "run_app") as run:
        umbridge.serve_models(models)
    numbers = 2 * models[0].inputs.size + models[0].outputs.size
    limit = _BYTES_FOR_A_NUMBER * numbers + _BYTES_FOR_THE_REST
    application = web.Application(client_max_size=limit, middlewares=[_guard])
    for route in run.call_args.args[0].router.routes():
        if not (path := route.resource.canonical).endswith("ShMem"):
            application.router.add_route(route.method, path, route.handler)
    return application


@web.middleware
async def _guard(request: web.Request, handler: Any) -> Any:
    """Answer whatever goes wrong in the protocol's own form, which clients show to their users."""
    try:
        if request.method == "POST":
            await _require_well_formed(request)
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        limit = request.client_max_size
        return _error("InvalidInput", f"A request to this model has at most {limit} bytes.", 413)
    except web.HTTPException as error:
        return _error("UnsupportedFeature", f"{error.reason}.", error.status)
    except (InputError, OverflowError) as error:
        return _error("InvalidInput", str(error), 400)
    except DinokitError as error:
        return _error("InvalidOutput", str(error), 500)


async def _require_well_formed(request: web.Request) -> None:
    try:
        body = await request.json()
    except ValueError, LookupError, RecursionError:
        body = None
    if not isinstance(body, dict) or not isinstance(body.get("name"), str):
        raise InputError("A request must be a JSON object with the model's `name`.")
    for key in _FIELDS.get(request.path, ()):
        if type(body.get(key)) is not (int if key in _INDICES else list):
            raise InputError(f"`{key}` must be {'an integer' if key in _INDICES else 'a list'}.")
        if key == "input" and not all(isinstance(vector, list) for vector in body[key]):
            raise InputError("`input` must be a list of lists.")


def _error(kind: str, message: str, status: int) -> web.Response:
    return web.json_response({"error": {"type": kind, "message": message}}, status=status)
