"""Digests of forms and arrays that change with any edit, and not with the process or processor."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import ufl
from scipy import sparse
from ufl import classes
from ufl.corealg.traversal import unique_post_traversal

from dinokit.pde.fem.complex_numbers import real_vector
from dinokit.pde.fem.known_values import arrays_of

_COMMUTING = (classes.Sum, classes.Product, classes.Inner)


def digest(*things: Any) -> str:
    """Return a short hash of texts, numbers, arrays and sparse matrices."""
    hashed = hashlib.sha256()
    for thing in things:
        if sparse.issparse(thing):
            thing = thing @ np.random.default_rng(0).uniform(1, 2, thing.shape[1])
        hashed.update(_rounded(thing) if isinstance(thing, np.ndarray) else repr(thing).encode())
    return hashed.hexdigest()[:16]


def form_digest(form: ufl.Form, names: Mapping[Any, str]) -> str:
    """Return a hash of a form, with its tags and the values of all but the terminals in `names`.

    UFL's own signature orders terms by the count of objects that the process has made so far.
    """
    nodes = [n for each in form.integrals() for n in unique_post_traversal(each.integrand())]
    indices = {i for node in nodes if isinstance(node, classes.MultiIndex) for i in node}
    free = sorted((i for i in indices if isinstance(i, classes.Index)), key=lambda i: i.count())
    numbers = {index: f"i{number}" for number, index in enumerate(free)}
    known: dict[Any, str] = {}
    for node in nodes:
        operands = [known[operand] for operand in node.ufl_operands]
        if isinstance(node, classes.Conj) and isinstance(node.ufl_operands[0], classes.Inner):
            known[node] = operands[0]  # UFL adds it when it swaps an inner product.
        elif operands:
            ordered = sorted(operands) if isinstance(node, _COMMUTING) else operands
            known[node] = digest(type(node).__name__, *ordered)
        elif isinstance(node, classes.MultiIndex):
            known[node] = digest(*(numbers.get(index) or int(index) for index in node))
        else:
            known[node] = names[node] if node in names else _terminal(node)
    return digest(
        *sorted(digest(known[each.integrand()], _measure(each)) for each in form.integrals())
    )


def _terminal(node: Any) -> str:
    if isinstance(node, classes.ScalarValue):
        return digest(np.array([node.value().real, node.value().imag], dtype=np.float64))
    element = (
        str(node.ufl_element())
        if isinstance(node, classes.Argument | classes.Coefficient)
        else None
    )
    shape = None if isinstance(node, classes.Label) else node.ufl_shape
    return digest(type(node).__name__, shape, element, *arrays_of(node))


def _measure(integral: ufl.Integral) -> str:
    tags, wanted = integral.subdomain_data(), np.ravel(integral.subdomain_id())
    found = []
    if tags is not None and wanted.dtype.kind == "i":
        find = tags.find if hasattr(tags, "find") else lambda tag: dict(tags).get(tag, ())
        found = [np.asarray(find(tag), dtype=np.int64) for tag in wanted.tolist()]
    return digest(integral.integral_type(), sorted(integral.metadata().items()), *found)


def _rounded(array: np.ndarray) -> bytes:
    """Keep eight digits. Among numbers of both signs, the rounding of the largest is zero."""
    if array.dtype.kind == "c":
        array = real_vector(array)
    if array.dtype.kind != "f":
        return array.astype(np.int64).tobytes()
    if array.size > 81 and array.min() <= 0 <= array.max():
        array = np.where(np.abs(array) > 1e-13 * np.abs(array).max(), array, 0.0)
    bits = (np.ravel(array).astype(np.float64) + 0.0).view(np.uint64)
    return ((bits + np.uint64(2**25)) >> np.uint64(26)).tobytes()
