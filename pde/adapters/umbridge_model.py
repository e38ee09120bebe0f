"""A solver behind a UM-Bridge server, in any language, as a model."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests
import umbridge

from dinokit.data import (
    Description,
    DinokitError,
    InputError,
    JointPrior,
    Part,
    Prior,
    SolveError,
    Space,
)
from dinokit.data.support.functions import load_function
from dinokit.data.support.settings import unknown_name
from dinokit.pde.arguments import directions

_REFUSALS = ("InvalidInput", "ModelNotFound", "UnsupportedFeature")


class UMBridgeModel:
    """The model `name` of the UM-Bridge server at `url`. A server's only model needs no name.

    Its input vectors, one after another, are the parameter, and its output vectors the output.
    `prior` is one prior for the whole parameter, or a list with one for each input vector. `config`
    goes with every request. `parameters` and `outputs` are spaces that name the entries, and mark
    fields and controls. By default each vector is a part.

        >>> from dinokit.data import UniformPrior
        >>> from dinokit.operators import Server
        >>> from dinokit.pde import load_problem
        >>> with Server(load_problem("wells", cells=4), port=0) as server:
        ...     model = UMBridgeModel(server.url, prior=UniformPrior(-1, 1))
        ...     model.linearize(model.prior.centre).value.shape
        (50,)
    """

    def __init__(
        self,
        url: str,
        name: str | None = None,
        *,
        prior: Prior | Sequence[Prior] | None = None,
        config: Mapping[str, Any] | None = None,
        parameters: Space | None = None,
        outputs: Space | None = None,
    ) -> None:
        url, self._config = url.rstrip("/"), dict(config or {})
        self._address = urlsplit(url).netloc.rpartition("@")[2]  # Without a password.
        with self._talking(InputError):
            names = umbridge.supported_models(url)
            chosen = name or (names[0] if len(names) == 1 else "forward")
            if chosen not in names:
                raise unknown_name(f"model at {self._address}", chosen, names)
            self._client = umbridge.HTTPModel(url, chosen)
            self._inputs = _vectors("input", self._client.get_input_sizes(self._config))
            self._outputs = _vectors("output", self._client.get_output_sizes(self._config))
        if isinstance(prior, Sequence):
            if len(prior) != len(self._inputs.parts):
                raise InputError(
                    f"There are {len(prior)} priors, and the server's model has "
                    f"{len(self._inputs.parts)} input vectors. Give one prior, or one for each."
                )
            prior = JointPrior(prior, [part.entries for part in self._inputs])
        self.prior = prior.broadcast(self._inputs.size) if isinstance(prior, Prior) else prior
        self._description = Description(
            parameters=_fitting(parameters, self._inputs), outputs=_fitting(outputs, self._outputs)
        )

    def describe(self) -> Description:
        """Return the parts of the parameter and of the output."""
        return self._description

    def fingerprint(self) -> dict[str, Any]:
        """Return what is asked of the server. Its address may change between jobs."""
        return {"name": self._client.name, "config": self._config}

    def linearize(self, m: np.ndarray) -> _Remote:
        """Evaluate the model at m. If the server's solver fails there, raise `SolveError`."""
        vectors = [own.tolist() for own in self._inputs.split(np.asarray(m, float)).values()]
        with self._talking(SolveError):
            answers = zip(self._client(vectors, self._config), self._outputs, strict=True)
            return _Remote(np.hstack([_checked(*pair) for pair in answers]), self, vectors)

    def _offers(self, *, adjoint: bool) -> bool:
        client = self._client
        return bool(client.supports_gradient() if adjoint else client.supports_apply_jacobian())

    def _product(self, at: list[list[float]], vector: np.ndarray, *, adjoint: bool) -> np.ndarray:
        """Return J^T or J times a vector, by one request for each block that it reaches."""
        request = self._client.gradient if adjoint else self._client.apply_jacobian
        result = np.zeros((self._inputs if adjoint else self._outputs).size)
        with self._talking(SolveError):
            for row, output in enumerate(self._outputs):
                for column, input_ in enumerate(self._inputs):
                    source, target = (output, input_) if adjoint else (input_, output)
                    if (own := vector[source.entries]).any():
                        answer = request(row, column, at, own.tolist(), self._config)
                        result[target.entries] += _checked(answer, target)
        return result

    @contextlib.contextmanager
    def _talking(self, kind: type[DinokitError]) -> Iterator[None]:
        """Tell a server that is gone, or that refuses the request, from an answer that failed."""
        try:
            yield
        except DinokitError:
            raise
        except Exception as error:  # The package raises nothing narrower.
            is_answer = isinstance(error, requests.JSONDecodeError)
            if isinstance(error, requests.RequestException) and not is_answer:
                raise DinokitError(
                    f"No UM-Bridge server answers at {self._address}. Start it, check its address, "
                    "and run the same command again."
                ) from None
            cause = "its answer is not JSON" if is_answer else f"{error!s:.300}".rstrip(".")
            kind = InputError if any(f"type {word}" in cause for word in _REFUSALS) else kind
            raise kind(f"The UM-Bridge server at {self._address} failed: {cause}.") from None


@dataclass(frozen=True, eq=False, repr=False)
class _Remote:
    value: np.ndarray
    _model: UMBridgeModel
    _at: list[list[float]]

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        return self._apply(directions(dm, self._model._inputs.size), adjoint=False)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        return self._apply(directions(w, len(self.value)), adjoint=True)

    def jacobian(self) -> np.ndarray:
        model, outputs, inputs = self._model, len(self.value), self._model._inputs.size
        if model._offers(adjoint=True) and (outputs <= inputs or not model._offers(adjoint=False)):
            return self.vjp(np.eye(outputs)).T
        if model._offers(adjoint=False):
            return self.jvp(np.eye(inputs))
        raise InputError(
            "The UM-Bridge model offers neither Gradient nor ApplyJacobian. Add one to the server, "
            "or generate values alone with --set jacobians=none."
        )

    def _apply(self, block: np.ndarray, *, adjoint: bool) -> np.ndarray:
        if not self._model._offers(adjoint=adjoint):
            return (self.jacobian().T if adjoint else self.jacobian()) @ block
        return np.apply_along_axis(
            lambda vector: self._model._product(self._at, vector, adjoint=adjoint), 0, block
        )


def at_address(url: str) -> Any:
    """Return the function whose arguments are the settings of a URL that is given as a problem."""

    def build(
        prior: str | None = None, name: str | None = None, config: dict[str, Any] | None = None
    ) -> UMBridgeModel:
        own = None if prior is None else load_function(prior)[0]()
        return UMBridgeModel(url, name, prior=own, config=config)

    return build


def _vectors(stem: str, sizes: Sequence[int]) -> Space:
    if len(sizes) == 1:
        return Space([Part(stem, sizes[0])], is_anonymous=True)
    return Space([Part(f"{stem}_{number}", size) for number, size in enumerate(sizes)])


def _fitting(given: Space | None, served: Space) -> Space:
    if given is not None and given.size != served.size:
        raise InputError(f"{given!r} has {given.size} entries, and the server has {served.size}.")
    return given or served


def _checked(answer: Any, part: Part) -> np.ndarray:
    values = np.array(answer, dtype=np.float64)
    if values.shape != (part.size,):
        raise InputError(
            f"The UM-Bridge server announced {part.size} values for {part.name}, and sent "
            f"{values.size}. Correct the server."
        )
    if not np.isfinite(values).all():
        raise SolveError("The UM-Bridge server's answer holds NaN or infinity.")
    return values
