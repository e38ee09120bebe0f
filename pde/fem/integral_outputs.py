"""Outputs that are any integrals of the state and the parameter, or functions of such integrals."""

from collections.abc import Sequence
from typing import Any

import basix.ufl
import dolfinx
import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse
from ufl import classes
from ufl.algorithms import expand_derivatives, extract_type
from ufl.algorithms.check_arities import ArityMismatch, check_form_arity

from dinokit.data import InputError, Part
from dinokit.pde.fem.assembly import VectorAssembler, assemble_vector
from dinokit.pde.fem.assembly.batches import integration_entities
from dinokit.pde.fem.complex_forms import Pair
from dinokit.pde.fem.discretized import Discretized, Nonlinear
from dinokit.pde.fem.formulas import Formula
from dinokit.pde.fem.parameters import ParameterDerivative
from dinokit.pde.fem.quadrature import with_quadrature
from dinokit.pde.fem.submeshes import entity_maps
from dinokit.pde.fem.variables import Variables


class Integrated(ufl.Constant):
    """The number that a `form` integrates to."""

    def __init__(self, form: ufl.Form) -> None:
        super().__init__(form.ufl_domains()[0])
        self.form = form


def integral(form: ufl.Form) -> Any:
    """Return the value of a form as a number, of which `Functionals` can take any UFL function.

    >>> from ufl import dx, ln
    >>> from dinokit.pde import Functionals
    >>> loudness = Functionals(lambda u: [ln(integral(u**2 * dx))])
    """
    if not isinstance(form, ufl.Form) or form.arguments() or form.empty():
        raise InputError("`integral` takes a form without test functions, such as u**2 * dx.")
    refuse_integrals(form)
    return Integrated(form)


def refuse_integrals(form: ufl.Form) -> None:
    """Raise if a form holds a result of `integral`."""
    if any(isinstance(one, Integrated) for one in form.constants()):
        raise InputError(
            "The result of `integral` is for `Functionals`, and cannot stand inside another "
            "integral, a residual or an output at points. Move it outside."
        )


def functional(given: Any, variables: Variables, name: str, subject: str) -> Discretized:
    """Return the output that is a form, or an expression of `integral`s. A complex one is two."""
    expression = integral(given) if isinstance(given, ufl.Form) and not given.empty() else given
    if not isinstance(expression, classes.Expr) or expression.ufl_shape or expression == 0:
        raise InputError(
            f"{subject} must be an integral, as u * dx is, or one number made of such."
        )
    integrals = list(extract_type(expression, Integrated))
    forms = [one.form for one in integrals]
    for form in forms:
        _require_region(form, subject)
    forms.append(expression * ufl.dx(variables.state.space.mesh))
    variables.require_in(forms, subject)
    real = {
        one: variables.splitter().form(with_quadrature(one.form, finer=variables.finer))
        for one in integrals
    }
    rows = [_linear_row(form, variables) for form in real.get(expression, ())]
    pair = variables.splitter({one: _as_pair(own) for one, own in real.items()})(expression)
    scalars = pair[:1] if pair.is_real else pair
    parts = [Part(name, len(scalars), components=len(scalars), entries=np.arange(len(scalars)))]
    if rows and all(row is not None for row in rows):
        return Discretized(sparse.csr_array(np.array(rows)), parts, forms)
    return Nonlinear(None, parts, forms, [_IntegralOutputs(scalars, variables)])


def _require_region(form: ufl.Form, subject: str) -> None:
    for each in form.integrals():
        tag, kind = each.subdomain_id(), each.integral_type()
        is_tagged = isinstance(tag, int) and kind in ("cell", "exterior_facet", "interior_facet")
        if is_tagged and not len(integration_entities(ufl.Form([each]), kind, tag)):
            raise InputError(f"{subject} integrates over nothing. Check its tag {tag}.")


def _as_pair(forms: list[ufl.Form]) -> Pair:
    numbers = [classes.Zero() if form.empty() else Integrated(form) for form in forms]
    return Pair(*numbers) if numbers[1:] else Pair.of_real(numbers[0])


def _linear_row(form: ufl.Form, variables: Variables) -> np.ndarray | None:
    """Return the row that gives a real form from the state, or None if there is no such row."""
    if variables.parameters.functions.keys() & form.coefficients():
        return None
    if form.empty():
        return np.zeros(len(variables.real_u.x.array))
    v = ufl.TestFunction(variables.real_u.function_space)
    tested = ufl.replace(form, {variables.real_u: v})
    try:
        check_form_arity(expand_derivatives(tested), (v,))
    except ArityMismatch:
        return None
    return assemble_vector(tested, entity_maps(tested))


class _IntegralOutputs:
    """Real scalar `expressions` of `Integrated` real forms, constants and numbers in m."""

    def __init__(self, expressions: Sequence[Any], variables: Variables) -> None:
        self._variables = variables
        self._formula = Formula(expressions, 1, _is_number)
        self._numbers = [_number(node, variables) for node in self._formula.inputs]

    def value(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        """Return q."""
        return self._formula(self._inputs(u, m))

    def derivatives(
        self, u: np.ndarray, m: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """Return dq/du, and dq/dm at a fixed u if that is not zero."""
        slopes = self._formula.derivative(self._inputs(u, m))
        rows = zip(*(one.derivatives() for one in self._numbers), strict=True)
        by_state, by_m = (slopes @ sparse.vstack(own, format="csr") for own in rows)
        return by_state, by_m if by_m.nnz else None

    def _inputs(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        self._variables.real_u.x.array[:] = u
        self._variables.parameters.load(m)
        return np.concatenate([one.value() for one in self._numbers])


class _Integral:
    """A form times the test function 1, so that its value is assembled as a vector."""

    def __init__(self, form: ufl.Form, variables: Variables) -> None:
        domain, u = form.ufl_domains()[0], variables.real_u
        mesh = dolfinx.mesh.Mesh(domain.ufl_cargo(), domain)
        one = ufl.TestFunction(
            fem.functionspace(mesh, basix.ufl.real_element(mesh.basix_cell(), ()))
        )
        tested = ufl.Form([_times(each, one) for each in form.integrals()])
        by_state = expand_derivatives(ufl.derivative(form, u))
        self._value, self._size = VectorAssembler(tested, entity_maps(tested)), len(u.x.array)
        self._by_state = (
            None if by_state.empty() else VectorAssembler(by_state, entity_maps(by_state))
        )
        self._by_m = ParameterDerivative(tested, variables.parameters, np.arange(1))

    def value(self) -> np.ndarray:
        return self._value.assemble()

    def derivatives(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        row = np.zeros(self._size) if self._by_state is None else self._by_state.assemble()
        return sparse.csr_array(row[None]), self._by_m.assemble()


class _Values:
    """A constant, or a part of the parameter that is a few numbers."""

    def __init__(self, node: Any, variables: Variables) -> None:
        parameters, is_part = variables.parameters, isinstance(node, fem.Function)
        self._array = node.x.array if is_part else node.value
        size = self._array.size
        self._by_state = sparse.csr_array((size, len(variables.real_u.x.array)))
        self._by_m = sparse.csr_array((size, parameters.size))
        if node in parameters.functions:
            self._by_m = parameters.expansion(parameters.functions[node])

    def value(self) -> np.ndarray:
        return self._array.ravel()

    def derivatives(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        return self._by_state, self._by_m


def _is_number(node: Any) -> bool:
    return isinstance(node, classes.Constant | classes.FormArgument | classes.GeometricQuantity)


def _number(node: Any, variables: Variables) -> _Integral | _Values:
    if isinstance(node, Integrated):
        return _Integral(node.form, variables)
    if isinstance(node, fem.Constant) or (
        isinstance(node, fem.Function) and node.ufl_element().is_real
    ):
        return _Values(node, variables)
    raise InputError(
        "A functional holds a field outside any integral. Write it as u * dx, or as a function of "
        "integrals such as ln(integral(u * dx))."
    )


def _times(each: ufl.Integral, one: Any) -> ufl.Integral:
    factor = one("+") if each.integral_type() == "interior_facet" else one
    return each.reconstruct(each.integrand() * factor)
