"""This processor's vector registers in C, and FFCx's statements written for them."""

import ctypes
import functools
from typing import Any

from ffcx.codegeneration import lnodes
from ffcx.codegeneration.C.formatter import Formatter, math_table
from llvmlite import binding

# The number of doubles in a register, and how the vector function ABI names that kind.
_KINDS = {"avx512f": (8, "e"), "avx2": (4, "d"), "neon": (2, "n")}
_FEATURES = binding.get_host_cpu_features()
LANES, _ABI = next((kind for name, kind in _KINDS.items() if _FEATURES.get(name)), (2, "b"))
_LARGEST_POWER_BY_PRODUCTS = 16

_PRELUDE = f"""
#include <math.h>
#include <stdint.h>
#define LANES {LANES}
typedef double vec __attribute__((vector_size(8 * LANES)));
typedef int64_t mask __attribute__((vector_size(8 * LANES)));
#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE _Pragma("GCC unroll 8") for (int l = 0; l < LANES; ++l)
#define VEC(x) ((x) - (vec){{0}})

INLINE vec choose(mask c, vec a, vec b) {{ return (vec)((c & (mask)a) | (~c & (mask)b)); }}
INLINE vec gather(const double *from, const int32_t *at) {{
  return (vec){{{", ".join(f"from[at[{lane}]]" for lane in range(LANES))}}};
}}
INLINE void scatter(double *to, const int32_t *at, vec x) {{ EACH_LANE to[at[l]] += x[l]; }}
INLINE vec power(vec x, int n) {{
  vec y = n & 1 ? x : VEC(1.0);
  _Pragma("GCC unroll 4") for (int bit = 1; bit < 5; ++bit) {{ x *= x; if (n >> bit & 1) y *= x; }}
  return y;
}}
INLINE vec vec_fabs(vec x) {{ return (vec)((mask)x & INT64_MAX); }}
INLINE vec vec_fmin(vec a, vec b) {{ return choose((a < b) | (b != b), a, b); }}
INLINE vec vec_fmax(vec a, vec b) {{ return choose((a > b) | (b != b), a, b); }}
"""


@functools.cache
def vector_math_library() -> ctypes.CDLL | None:
    """Load glibc's vector versions of exp, log and so on for all kernels, if this system has it."""
    try:
        return ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return None


class VectorFormatter(Formatter):
    """Writes each variable of FFCx's syntax tree as a vector. Tables and indices stay scalar."""

    def __init__(self) -> None:
        super().__init__("float64")
        self._functions: dict[str, int] = {}

    def prelude(self) -> str:
        """Return the definitions that all text formatted so far needs."""
        return _PRELUDE + "".join(_define(*function) for function in self._functions.items())

    def __call__(self, node: Any) -> str:  # type: ignore[override]
        """Return a node as C."""
        match node:
            case lnodes.VariableDecl() if node.symbol.dtype == lnodes.DataType.BOOL:
                return f"mask {node.symbol.name} = {self(node.value)};\n"
            case lnodes.VariableDecl():
                return f"vec {node.symbol.name} = {self._vector(node.value)};\n"
            case lnodes.And() | lnodes.Or():
                return f"({self(node.lhs)}) {node.op[0]} ({self(node.rhs)})"
            case lnodes.Not():
                return f"~({self(node.arg)})"
            case lnodes.EQ() | lnodes.NE() | lnodes.LT() | lnodes.GT() | lnodes.LE() | lnodes.GE():
                return f"{self._vector(node.lhs)} {node.op} {self._vector(node.rhs)}"
            case lnodes.Conditional():
                branches = f"{self._vector(node.true)}, {self._vector(node.false)}"
                return f"choose({self(node.condition)}, {branches})"
            case lnodes.MathFunction():
                return self._call(node)
            case lnodes.ForRange():
                return f"#pragma GCC unroll 16\n{super().__call__(node)}"
        return super().__call__(node)

    def _format_number(self, x: Any) -> str:
        return repr(float(x)) if isinstance(x, float) else str(x)

    def _vector(self, node: Any) -> str:
        return f"VEC({self(node)})"

    def _call(self, node: Any) -> str:
        name = math_table["float64"].get(node.function, node.function)
        arguments = [self._vector(argument) for argument in node.args]
        exponent = getattr(node.args[-1], "value", 0.5) if name == "pow" else 0.5
        if float(exponent).is_integer() and abs(exponent) <= _LARGEST_POWER_BY_PRODUCTS:
            product = f"power({arguments[0]}, {abs(int(exponent))})"
            return product if exponent >= 0 else f"(1.0 / {product})"
        if f" vec_{name}(" not in _PRELUDE:
            self._functions[name] = len(arguments)
        return f"vec_{name}({', '.join(arguments)})"


def _define(name: str, count: int) -> str:
    """Define `vec_name` as the C library's vector function, or else as a loop over the lanes."""
    names = "ab"[:count]
    signature = f"({', '.join(f'vec {one}' for one in names)})"
    symbol = f"_ZGV{_ABI}N{LANES}{'v' * count}_{name}"
    if hasattr(vector_math_library(), symbol):
        return f"vec {symbol}{signature} __attribute__((const));\n#define vec_{name} {symbol}\n"
    call = f"{name}({', '.join(f'{one}[l]' for one in names)})"
    return f"INLINE vec vec_{name}{signature} {{ EACH_LANE a[l] = {call}; return a; }}\n"
