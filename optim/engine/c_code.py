"""Turns a pass of `kernel` into C++, by running it on symbols that write down what is done to them.

So the arithmetic is written once, and a compilation takes a fraction of a second.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

from .kernel import Arrays, KernelOptions, Pass, working_dtype

MOST_SUMS = 2
_STORED = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "_Float16",
    torch.bfloat16: "Brain",
}
# Each lane and each tile has its own sum, so that neither addresses nor threads change a result.
_SOURCE = """
typedef {real} real;
typedef long long count;
struct Brain {{
    unsigned short bits;
    explicit Brain(float x) {{
        unsigned word;
        __builtin_memcpy(&word, &x, 4);
        bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    }}
    operator float() const {{
        unsigned word = unsigned(bits) << 16;
        float x;
        __builtin_memcpy(&x, &word, 4);
        return x;
    }}
}};
static inline float root(float x) {{ return __builtin_sqrtf(x); }}
static inline double root(double x) {{ return __builtin_sqrt(x); }}
static inline float magnitude(float x) {{ return __builtin_fabsf(x); }}
static inline double magnitude(double x) {{ return __builtin_fabs(x); }}
enum {{ LANES = 16, TILE = 16384, SUMS = {sums} }};

static void tile(count length, const double* c, double* totals, {parameters}) {{
    {coefficients}
    real sums[SUMS][LANES] = {{}};
    count start = 0;
    for (; start + LANES <= length; start += LANES) {{
        #pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {{ count i = start + lane; {body} }}
    }}
    #pragma GCC unroll 1
    for (count i = start; i < length; i++) {{ const int lane = 0; {body} }}
    for (int k = 0; k < SUMS; k++) {{
        totals[k] = 0;
        for (int lane = 0; lane < LANES; lane++) totals[k] += sums[k][lane];
    }}
}}

extern "C" void run(int blocks, const count* table, const double* c, double* totals, int threads) {{
    for (int b = 0; b < blocks; b++) {{
        const count* row = table + {width} * {block};
        const count tiles = (row[0] + TILE - 1) / TILE;
        double* parts = (double*) __builtin_malloc(sizeof(double) * SUMS * (tiles + 1));
        #pragma omp parallel for num_threads(threads) if (tiles > 3)
        for (count t = 0; t < tiles; t++) {{
            const count at = TILE * {tile}, rest = row[0] - at;
            tile(rest < TILE ? rest : TILE, c, parts + SUMS * t, {arguments});
        }}
        for (count k = 0; k < SUMS * tiles; k++) totals[k % SUMS] += parts[k];
        __builtin_free(parts);
    }}
}}
"""


def _operation(template: str) -> Callable[..., Any]:
    return lambda self, *others: self.made(template, self, *others)


class _Symbol:
    """One element of an array, with as much of a tensor's interface as the kernel uses."""

    dtype = None

    def __init__(self, lines: list[str], name: str) -> None:
        self.lines, self.name = lines, name

    def made(self, template: str, *operands: Any) -> _Symbol:
        names = (x.name if isinstance(x, _Symbol) else f"real({x!r})" for x in operands)
        name = f"t{len(self.lines)}"
        self.lines.append(f"const auto {name} = {template.format(*names)};")
        return _Symbol(self.lines, name)

    __add__ = __radd__ = _operation("{} + {}")
    __sub__ = _operation("{} - {}")
    __mul__ = __rmul__ = _operation("{} * {}")
    __truediv__ = _operation("{} / {}")
    __eq__ = _operation("{} == {}")
    __lt__ = _operation("{} < {}")
    __gt__ = _operation("{} > {}")
    __or__ = _operation("{} | {}")
    sqrt = _operation("root({})")
    abs = _operation("magnitude({})")
    maximum = _operation("{0} < {1} ? {1} : {0}")

    def copy_(self, other: _Symbol) -> Self:
        self.name = other.name
        return self

    def add_(self, other: _Symbol, alpha: _Symbol | None = None) -> Self:
        return self.copy_(self + (other if alpha is None else alpha * other))

    def mul_(self, other: _Symbol) -> Self:
        return self.copy_(self * other)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any, __: Any = None) -> _Symbol:
        assert function is torch.where
        return operands[0].made("{} ? {} : {}", *operands)


def source(
    function: Pass,
    options: KernelOptions,
    names: tuple[str, ...],
    dtypes: tuple[torch.dtype | None, ...],
    *,
    backwards: bool,
) -> tuple[str, int]:
    """Return the code of a pass with these coefficients and types of arrays, and how many sums.

    Its `run` takes a table with a row for each block: the length, and the address of each array.
    """
    stored = [_STORED[dtype] for dtype in dtypes if dtype is not None]
    lines = [f"const real x{k} = a{k}[i];" for k in range(len(stored))]
    symbols = [_Symbol(lines, f"x{k}") for k in range(len(stored))]
    rest = iter(symbols)
    arrays: Any = [None if dtype is None else next(rest) for dtype in dtypes]
    c = {name: _Symbol(lines, f"c{k}") for k, name in enumerate(names)}
    terms: list[Any] = function(options, c, Arrays(*arrays))
    lines += [f"sums[{k}][lane] += {term.name};" for k, term in enumerate(terms)]
    for k, symbol in enumerate(symbols):
        if symbol.name != f"x{k}":
            lines.append(f"a{k}[i] = {stored[k]}({symbol.name});")
    assert dtypes[0] is not None
    code = _SOURCE.format(
        real=_STORED[working_dtype(dtypes[0])],
        sums=MOST_SUMS,
        parameters=", ".join(f"{kind}* __restrict a{k}" for k, kind in enumerate(stored)),
        arguments=", ".join(f"({kind}*) row[{k + 1}] + at" for k, kind in enumerate(stored)),
        coefficients=" ".join(f"const real c{k} = c[{k}];" for k in range(len(names))),
        body=" ".join(lines),
        width=1 + len(stored),
        block="(blocks - 1 - b)" if backwards else "b",
        tile="(tiles - 1 - t)" if backwards else "t",
    )
    return code, len(terms)
