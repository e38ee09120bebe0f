"""Writes a pass as a C loop, by recording what its torch code does to one weight."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..kernel import Arrays, Form, Pass, working_dtype
from .loop import CHUNK, LOOP

_EXPRESSIONS = {
    "abs": "choose({0} < 0, -{0}, {0})",
    "add": "{0} + {1}",
    "clone": "{0}",
    "copy": "{1}",
    "div": "divide({0}, {1})",
    "eq": "{0} == {1}",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "scalar_tensor": "{0}",
    "sqrt": "root({0})",
    "where": "choose({0}, {1}, {2})",
}

Dtypes = tuple[torch.dtype | None, ...]
"""The type of each of the `Arrays`, or None where there is none."""

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "_Float16",
    torch.bfloat16: "bfloat16",
}


class _Recorder(TorchDispatchMode):
    """Turns each torch operation into a C statement on vectors."""

    def __init__(self) -> None:
        super().__init__()
        self.statements: list[str] = []
        self.used: set[str] = set()
        self.changed: set[str] = set()
        self._names: dict[Tensor, str] = {}

    def declare(self, tensor: Tensor, expression: str) -> str:
        name = self._names[tensor] = f"t{len(self._names)}"
        return f"{'mask' if tensor.dtype == torch.bool else 'vector'} {name} = {expression};"

    def name(self, operand: Tensor | float) -> str:
        return self._names[operand] if isinstance(operand, Tensor) else f"all({float(operand)!r})"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **kwargs or {}), func.overloadpacket.__name__
        operands = [self.name(argument) for argument in args]
        expression = _EXPRESSIONS[operation.rstrip("_")].format(*operands)
        self.used.update(operands)
        if operation.endswith("_"):
            self.changed.add(self.name(result))
            self.statements.append(f"{self.name(result)} = {expression};")
        else:
            self.statements.append(self.declare(result, expression))
        return result


def c_source(function: Pass, form: Form, names: tuple[str, ...], dtypes: Dtypes) -> tuple[str, int]:
    """Return the source and the number of its sums.

    It defines `run(rows, weights, threads, table, coefficients, sums)`. `sums` must be zero, with
    room for the totals and then for weights // CHUNK + rows partial sums.
    """
    c_types = {n: C_TYPES[dtype] for n, dtype in enumerate(dtypes) if dtype is not None}
    dtype, recorder = working_dtype(dtypes[0] or torch.float32), _Recorder()
    c = {name: torch.ones((), dtype=dtype, device="cpu") for name in names}
    samples: list[Any] = [d and torch.ones(1, dtype=dtype, device="cpu") for d in dtypes]
    coefficients = [recorder.declare(value, f"all(c[{n}])") for n, value in enumerate(c.values())]
    kinds = {n: "BFLOAT16" if name == "bfloat16" else "PLAIN" for n, name in c_types.items()}
    loads = [recorder.declare(samples[n], f"LOAD_{kind}(a{n})") for n, kind in kinds.items()]
    with recorder:
        terms = function(form, c, Arrays(*samples))
    used = recorder.used | {recorder.name(term) for term in terms}
    read = [n for n in c_types if recorder.name(samples[n]) in used]
    written = [n for n in c_types if recorder.name(samples[n]) in recorder.changed]
    stores = [f"STORE_{kinds[n]}(a{n}, {recorder.name(samples[n])});" for n in written]
    sums = [f"ADD_TO_SUM({n}, {recorder.name(term)});" for n, term in enumerate(terms)]
    source = LOOP.substitute(
        real=C_TYPES[dtype],
        single=int(dtype == torch.float32),
        chunk=CHUNK,
        sums=len(terms),
        pointers=" ".join(
            f"{name} *a{n} = ({name} *)row[{column} * rows];"
            for column, (n, name) in enumerate(c_types.items(), 1)
        ),
        coefficients=" ".join(coefficients),
        prefetches=" ".join(f"__builtin_prefetch(a{n} + ahead);" for n in read),
        statements=" ".join([*loads, *recorder.statements, *stores, *sums]),
    )
    return source, len(terms)
