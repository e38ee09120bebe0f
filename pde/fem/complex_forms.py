"""Splitting complex UFL expressions into real and imaginary parts, for a real build of FEniCSx."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import ufl
from dolfinx import fem
from ufl import classes
from ufl.algorithms import expand_derivatives, extract_type
from ufl.algorithms.apply_algebra_lowering import apply_algebra_lowering
from ufl.corealg.traversal import unique_post_traversal

from dinokit.data import InputError
from dinokit.pde.fem.complex_numbers import real_space, real_vector

_LINEAR = (
    classes.Sum,
    classes.Indexed,
    classes.IndexSum,
    classes.ComponentTensor,
    classes.ListTensor,
    classes.Restricted,
    classes.CellAvg,
    classes.FacetAvg,
    classes.Grad,
)


class Pair(NamedTuple):
    """The real and the imaginary part of an expression."""

    real: Any
    imag: Any

    @classmethod
    def of_real(cls, real: Any) -> Pair:
        """Return the pair whose imaginary part is zero."""
        shape = real.ufl_shape, real.ufl_free_indices, real.ufl_index_dimensions
        return cls(real, classes.Zero(*shape))

    @property
    def is_real(self) -> bool:
        """Whether the imaginary part is zero, whatever the values."""
        return isinstance(self.imag, classes.Zero)


class _RealConstant(fem.Constant):
    original: fem.Constant


class _RealFunction(fem.Function):
    original: fem.Function


def is_complex(form: ufl.Form) -> bool:
    """Whether a form holds a complex number, constant or function."""
    inputs = *form.constants(), *form.coefficients()
    return bool(extract_type(form, classes.ComplexValue)) or any(map(_holds_complex, inputs))


def inputs_of(form: ufl.Form) -> set[Any]:
    """Return a form's constants and functions, with the user's in place of their real copies."""
    return {getattr(one, "original", one) for one in (*form.constants(), *form.coefficients())}


def copier(*inputs: Any) -> Callable[[], None]:
    """Return a function that updates the real copies among these constants and functions."""
    copies = [one for one in inputs if isinstance(one, _RealConstant | _RealFunction)]
    pairs = [(_array(one), _array(one.original)) for one in copies]

    def update() -> None:
        for copy, original in pairs:
            copy[...] = real_vector(original).reshape(copy.shape)

    return update


def real_residual(form: ufl.Form, states: Sequence[fem.Function]) -> tuple[Any, ...]:
    """Return the real form with the same solution, and the functions for the complex `states`.

    The test functions are real, so it does not matter whether the form conjugates them.
    """
    (v,), space = form.arguments(), real_space(states[0].function_space)
    functions = [fem.Function(space) for _ in states]
    known = {state: Pair(*ufl.split(own)) for state, own in zip(states, functions, strict=True)}
    parts = Splitter(known).form(form)
    tested = zip(parts, ufl.TestFunctions(space), strict=False)
    return sum(ufl.replace(part, {v: test}) for part, test in tested), *functions


class Splitter:
    """Splits expressions, given the parts of some `known` terminals.

    A complex constant or function gets a real copy, which `copier` keeps up to date.
    """

    def __init__(self, known: Mapping[Any, Pair]) -> None:
        self._known: dict[Any, Any] = dict(known)

    def __call__(self, expression: Any) -> Pair:
        """Return the parts of an expression."""
        expression = apply_algebra_lowering(expression)
        if extract_type(expression, (classes.CoefficientDerivative, classes.VariableDerivative)):
            expression = expand_derivatives(expression)
        for node in unique_post_traversal(expression):
            if node not in self._known:
                operands = [self._known[operand] for operand in node.ufl_operands]
                self._known[node] = _operator(node, operands) if operands else _terminal(node)
        return self._known[expression]

    def form(self, form: ufl.Form) -> list[ufl.Form]:
        """Return the real part of a form, and the imaginary part unless that is zero."""
        pairs = [(integral, self(integral.integrand())) for integral in form.integrals()]
        count = 1 if all(pair.is_real for _, pair in pairs) else 2
        return [
            ufl.Form([one.reconstruct(pair[k]) for one, pair in pairs if pair[k] != 0])
            for k in range(count)
        ]


def _holds_complex(node: Any) -> bool:
    return isinstance(node, fem.Constant | fem.Function) and np.dtype(node.dtype).kind == "c"


def _array(holder: Any) -> np.ndarray:
    return holder.value if isinstance(holder, fem.Constant) else holder.x.array


def _terminal(node: Any) -> Any:
    if isinstance(node, classes.MultiIndex | classes.Label):
        return node
    if isinstance(node, classes.ComplexValue):
        return Pair(ufl.as_ufl(node.value().real), ufl.as_ufl(node.value().imag))
    if not _holds_complex(node):
        return Pair.of_real(node)
    copy: Any
    if isinstance(node, fem.Constant):
        copy = _RealConstant(node.ufl_domain(), np.zeros((*node.ufl_shape, 2)))
        pair = Pair(*(copy[(slice(None),) * len(node.ufl_shape) + (k,)] for k in range(2)))
    else:
        pair = Pair(*ufl.split(copy := _RealFunction(real_space(node.function_space))))
    copy.original = node
    copier(copy)()
    return pair


def _operator(node: Any, operands: list[Any]) -> Any:
    def rebuilt(k: int) -> Any:
        return node._ufl_expr_reconstruct_(*(o[k] if isinstance(o, Pair) else o for o in operands))

    a = operands[0]
    match node:
        case classes.Variable():
            return a
        case classes.Conj():
            return Pair(a.real, -a.imag)
        case classes.Real() | classes.Imag():
            return Pair.of_real(a.real if isinstance(node, classes.Real) else a.imag)
        case classes.Grad():  # UFL finds no mesh in a constant.
            zero = Pair.of_real(node).imag
            return Pair(*(zero if _is_constant(own) else ufl.grad(own) for own in a))
        case classes.Power() if _is_modulus(node.ufl_operands[0], a) and operands[1].is_real:
            # Without the root, so that |u|^2 has a derivative at u = 0.
            return Pair.of_real(a.real.ufl_operands[0] ** (operands[1].real / 2))
    if all(operand.is_real for operand in operands if isinstance(operand, Pair)):
        return rebuilt(0) if isinstance(node, classes.Condition) else Pair.of_real(rebuilt(0))
    if isinstance(node, (*_LINEAR, classes.Conditional)):
        return Pair(rebuilt(0), rebuilt(1))
    if isinstance(node, classes.Product):
        one, other = node.ufl_operands
        product = _product(*operands)
        is_square = classes.Conj(one) == other or classes.Conj(other) == one
        return Pair.of_real(product.real) if is_square else product
    if type(node) not in _FUNCTIONS:
        raise InputError(
            f"A form applies {type(node).__name__} to a complex value, which has no meaning or is "
            "not supported. Apply it to real(...), imag(...) or abs(...)."
        )
    return _FUNCTIONS[type(node)](*operands)


def _is_constant(expression: Any) -> bool:
    return not extract_type(expression, (classes.FormArgument, classes.GeometricQuantity))


def _is_modulus(node: Any, pair: Pair) -> bool:
    return isinstance(node, classes.Abs) and isinstance(pair.real, classes.Sqrt)


def _product(a: Pair, b: Pair) -> Pair:
    """`Product` does not sum over an index that its factors share, as `*` would."""
    times = classes.Product
    return Pair(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )


def _square(a: Pair) -> Any:
    return classes.Product(a.real, a.real) + classes.Product(a.imag, a.imag)


def _quotient(a: Pair, b: Pair) -> Pair:
    if not b.is_real:
        return _quotient(_product(a, Pair(b.real, -b.imag)), Pair.of_real(_square(b)))
    return Pair(a.real / b.real, a.imag / b.real)


def _modulus(a: Pair) -> Pair:
    if shape := a.real.ufl_shape:
        rows = [_modulus(Pair(a.real[i, ...], a.imag[i, ...])).real for i in range(shape[0])]
        return Pair.of_real(ufl.as_tensor(rows))
    return Pair.of_real(ufl.sqrt(_square(a)))


def _power(a: Pair, b: Pair) -> Pair:
    if b.is_real and isinstance(b.real, classes.RealValue) and float(b.real).is_integer():
        one, count = Pair.of_real(ufl.as_ufl(1.0)), int(b.real)
        power = reduce(_product, [a] * abs(count), one)
        return power if count >= 0 else _quotient(one, power)
    return _exp(_product(b, _ln(a)))


def _exp(a: Pair) -> Pair:
    return Pair(ufl.exp(a.real) * ufl.cos(a.imag), ufl.exp(a.real) * ufl.sin(a.imag))


def _ln(a: Pair) -> Pair:
    return Pair(ufl.ln(_square(a)) / 2, ufl.atan2(a.imag, a.real))


def _sinh(a: Pair) -> Pair:
    return Pair(ufl.sinh(a.real) * ufl.cos(a.imag), ufl.cosh(a.real) * ufl.sin(a.imag))


def _cosh(a: Pair) -> Pair:
    return Pair(ufl.cosh(a.real) * ufl.cos(a.imag), ufl.sinh(a.real) * ufl.sin(a.imag))


def _sin(a: Pair) -> Pair:
    return Pair(*reversed(_sinh(Pair(a.imag, a.real))))


def _cos(a: Pair) -> Pair:
    return _cosh(Pair(-a.imag, a.real))


_FUNCTIONS: dict[type, Callable[..., Pair]] = {
    classes.Division: _quotient,
    classes.Power: _power,
    classes.Abs: _modulus,
    classes.Sqrt: lambda a: _power(a, Pair.of_real(ufl.as_ufl(0.5))),
    classes.Exp: _exp,
    classes.Ln: _ln,
    classes.Sin: _sin,
    classes.Cos: _cos,
    classes.Tan: lambda a: _quotient(_sin(a), _cos(a)),
    classes.Sinh: _sinh,
    classes.Cosh: _cosh,
    classes.Tanh: lambda a: _quotient(_sinh(a), _cosh(a)),
}
