"""An operator as a `torch.export` program or an ONNX model, which run without dinokit."""

import contextlib
import copy
import importlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from dinokit.data import DinokitError, InputError
from dinokit.data.support.files import write_atomically
from dinokit.operators.operator import Operator

SUFFIXES = {"torch": ".pt2", "onnx": ".onnx"}
_LARGEST_JACOBIAN = 2**25  # In numbers: the check of an export holds a few of them.
_BYTES_PER_ENTRY, _LARGEST_TRACE = 150, 2e9  # Of a Jacobian, while it goes through the layers.
_TOLERANCE = 1e-3
_Runner = Callable[[Tensor], Sequence[Any]]


def export_operator(
    operator: Operator, path: str | os.PathLike[str], *, jacobian: bool | None = None
) -> None:
    """Write a `.pt2` or `.onnx` file that maps float32 m (batch, dM) to the pair q and J.

    With `jacobian=False` it gives q alone, as it does by default for a full-resolution operator
    whose J is too large. The file is run and compared with the operator first.

        >>> from dinokit.operators import train
        >>> m = np.random.default_rng(0).standard_normal((20, 3))
        >>> operator = train({"parameters": m, "outputs": m[:, :2]}, epochs=1, depth=1).operator
        >>> export_operator(operator, "small.pt2", jacobian=False)
        >>> torch.export.load("small.pt2").module()(torch.zeros(5, 3)).shape
        torch.Size([5, 2])
    """
    write_atomically(Path(path), exported_bytes(operator, Path(path).suffix, jacobian=jacobian))


def exported_bytes(operator: Operator, suffix: str, *, jacobian: bool | None = None) -> bytes:
    """Return what `export_operator` writes to a file with this suffix."""
    if (suffix := suffix.lower()) not in SUFFIXES.values():
        raise InputError(f"Cannot export to a {suffix!r} file. Name it .pt2 or .onnx.")
    for module in ("onnxscript", "onnxruntime") if suffix == ".onnx" else ():
        importlib.import_module(module)
    jacobian = has_jacobian(operator, jacobian)
    with torch.inference_mode(False), torch.no_grad(), _quietly():
        own = copy.deepcopy(operator).to("cpu", torch.float32).eval().requires_grad_(False)
        try:
            program = _program(own, jacobian)
            content, run = _as_torch(program) if suffix == ".pt2" else _as_onnx(program, jacobian)
            _compare(own, run, jacobian)
        except Exception as error:  # The exporters and the runtime have no common kind of error.
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise DinokitError(
                f"This operator's {type(operator.reduced.network).__name__} cannot be exported as "
                f"{suffix} ({cause}). Its code must not branch on values, and must take the "
                "batch size as x.shape[0] and not as len(x). If it does, try the other format, or "
                "leave the Jacobian out."
            ) from error
    return content


def has_jacobian(operator: Operator, wish: bool | None) -> bool:
    """Return whether an export gives J too, or raise if that is wished for and too large."""
    size = _BYTES_PER_ENTRY * len(operator.input_mean) * len(operator.output_mean)
    fits = size <= _LARGEST_TRACE or not operator.input_basis.is_sparse
    if wish and not fits:
        raise InputError(
            f"This full-resolution operator's Jacobian would take {size / 1e9:.0f} GB for each "
            "sample in an exported file. Leave it out, and differentiate the .pt2 file by autograd."
        )
    return fits if wish is None else wish


class _Exported(nn.Module):
    def __init__(self, operator: Operator, jacobian: bool) -> None:
        super().__init__()
        self.operator, self._jacobian = operator, jacobian

    def forward(self, m: Tensor) -> Any:
        return self.operator.value_and_jacobian(m) if self._jacobian else self.operator(m)


class _LinearAsProduct(torch.overrides.TorchFunctionMode):
    """On three dimensions, `linear` would fix the batch size of a recording."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) == 3 and args[2] is not None:
            return args[0] @ args[1].T + args[2]
        return func(*args, **(kwargs or {}))


class _Differentiated(nn.Module):
    """Gives a network explicit rows, by recording its backward pass as forward operations."""

    def __init__(self, network: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()

        def rows(x: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
            with _LinearAsProduct():
                y, pull_back, *_ = torch.func.vjp(network, x)
            return y, pull_back(seeds)[0]

        # Sizes that happen to be equal would be taken as one variable.
        count = max(inputs, outputs) + 1
        record = make_fx(rows, tracing_mode="symbolic", _allow_non_fake_inputs=True)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            self.rows = record(torch.zeros(count, inputs), torch.zeros(count, outputs))

    def value_and_rows(self, x: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        shape = x.shape[0], directions.shape[1]
        pairs = (part.expand(*shape, -1).flatten(0, 1) for part in (x[:, None], directions))
        y, rows = (part.unflatten(0, shape) for part in self.rows(*pairs))
        return y[:, 0], rows


def _program(operator: Operator, jacobian: bool) -> torch.export.ExportedProgram:
    operator = copy.deepcopy(operator)
    if (for_export := getattr(operator.reduced.network, "for_export", None)) is not None:
        operator.reduced.network = for_export()
    if jacobian and not hasattr(operator.reduced.network, "value_and_rows"):
        outputs, inputs = len(operator.reduced.output_scale), len(operator.reduced.input_scale)
        operator.reduced.network = _Differentiated(operator.reduced.network, inputs, outputs)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    example = torch.tensor(
        operator.input_basis.decode(np.zeros((3, len(operator.reduced.input_scale))))
    ).float()
    return torch.export.export(_Exported(operator, jacobian), (example,), dynamic_shapes=shapes)


def _as_torch(program: torch.export.ExportedProgram) -> tuple[bytes, _Runner]:
    torch.export.save(program, image := io.BytesIO())
    module = torch.export.load(io.BytesIO(image.getvalue())).module()
    return image.getvalue(), lambda m: found if isinstance(found := module(m), tuple) else [found]


def _as_onnx(program: torch.export.ExportedProgram, jacobian: bool) -> tuple[bytes, _Runner]:
    import onnxruntime

    names: dict[str, Any] = {
        "input_names": ["m"],
        "output_names": ["q", "jacobian"][: 1 + jacobian],
    }
    model = torch.onnx.export(program, dynamic_shapes=({0: "batch"},), verbose=False, **names)
    assert model is not None
    content = model.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda m: session.run(None, {"m": m.numpy()})


def _compare(operator: Operator, run: _Runner, jacobian: bool) -> None:
    basis, rng = operator.input_basis, np.random.default_rng(0)
    is_large = jacobian and len(basis.mean) * len(operator.output_mean) > _LARGEST_JACOBIAN
    for count in (1,) if is_large else (1, 2, 5):
        m = torch.tensor(basis.decode(rng.standard_normal((count, basis.rank)))).float()
        expected = operator.value_and_jacobian(m) if jacobian else [operator(m)]
        for ours, theirs in zip(expected, map(torch.as_tensor, run(m)), strict=True):
            allowed = _TOLERANCE * ours.double().norm()
            if ours.shape != theirs.shape or not (ours - theirs).double().norm() <= allowed:
                raise ValueError("the exported file gives other numbers than the operator")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporters' remarks on their own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
