"""Choosing each integral's quadrature once, so that a form and its derivatives share it."""

from collections import defaultdict

import ufl
from ufl.algorithms import estimate_total_polynomial_degree, expand_derivatives, extract_elements
from ufl.algorithms.apply_integral_scaling import compute_integrand_scaling_factor


def with_quadrature(form: ufl.Form, *, finer: int = 0) -> ufl.Form:
    """Return the form with a degree on every integral, raised by `finer`.

    A plain measure takes UFL's estimate, which is exact for polynomials, up to 2 p + 4 for elements
    of degree p. Beyond that the integrand is hardly ever a polynomial and the estimate means
    nothing, so it takes 2 p + 2.
    """
    elements = extract_elements(form)
    p = max(
        1, *(element.embedded_superdegree for element in elements if not element.is_quadrature), 0
    )
    estimates: dict[object, int] = defaultdict(int)
    for integral in form.integrals():
        if "quadrature_degree" not in integral.metadata():
            estimate = estimate_total_polynomial_degree(expand_derivatives(integral.integrand()))
            estimate += compute_integrand_scaling_factor(integral)[1]
            estimates[_region(integral)] = max(estimates[_region(integral)], estimate)

    def fixed(integral: ufl.Integral) -> ufl.Integral:
        metadata, estimate = dict(integral.metadata()), estimates[_region(integral)]
        if at_points := [e for e in extract_elements(integral) if e.is_quadrature]:
            return integral.reconstruct(
                metadata={"quadrature_degree": at_points[0].degree} | metadata
            )
        if metadata.get("quadrature_rule", "default") == "default":
            usual = estimate if estimate <= 2 * p + 4 else 2 * p + 2
            metadata["quadrature_degree"] = metadata.get("quadrature_degree", usual) + finer
        else:  # Another rule is chosen for its points, as in mass lumping.
            metadata.setdefault("quadrature_degree", min(estimate, 2 * p + 2))
        return integral.reconstruct(metadata=metadata)

    return ufl.Form([fixed(integral) for integral in form.integrals()])


def _region(integral: ufl.Integral) -> object:
    return integral.integral_type(), integral.subdomain_id()
