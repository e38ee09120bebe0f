"""Writing C that assembles a form on several cells at once, from FFCx's description of it.

FFCx splits an integrand into terms `factor(q) * test_table[q][i] * trial_table[q][j]`, for
quadrature points q. Its own statements compute the factors, here on vectors. The sums over q are
ours: they keep one row of the element matrix in registers, and add it straight to the result.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import ffcx
import numpy as np
import ufl
from ffcx.analysis import analyze_ufl_objects
from ffcx.codegeneration import lnodes
from ffcx.codegeneration.backend import FFCXBackend
from ffcx.codegeneration.definitions import create_dof_index, create_quadrature_index
from ffcx.codegeneration.integral_generator import IntegralGenerator
from ffcx.ir.representation import compute_ir

from dinokit.pde.fem.assembly.registers import VectorFormatter

_TYPES = """
typedef struct { const double *values; const int32_t *dofs; const vec *signs; } field;
typedef struct {
  int64_t batches;
  const int32_t *orientations;
  const double *const *constants;
  const field *fields;
  const vec *signs[2];
  const int32_t *targets;
  double *out;
  vec *work;
} job;

INLINE void read_field(vec *w, field f, int64_t batch, int size) {
  for (int k = 0; k < size; ++k) w[k] = gather(f.values, f.dofs + (batch * size + k) * LANES);
  if (f.signs) for (int k = 0; k < size; ++k) w[k] *= f.signs[batch * size + k];
}
INLINE void read_nodes(vec *x, field f, int64_t batch, int nodes, int dimension) {
  for (int k = 0; k < nodes; ++k)
    for (int d = 0; d < 3; ++d) x[3 * k + d] =
      d < dimension ? gather(f.values + d, f.dofs + (batch * nodes + k) * LANES) : VEC(0.0);
}
"""


class Integral(NamedTuple):
    """What the caller of the function `integral_<number>` has to know."""

    kind: str
    """UFL's name for what it integrates over, such as "exterior_facet"."""
    subdomains: list[int]
    """The tags of the parts of the mesh that it covers, with -1 for all of it."""
    coefficients: list[int]
    """The places in `form.coefficients()` of the fields that follow the mesh's nodes."""
    needs_permutations: bool
    work_size: int
    """The number of vectors of scratch space."""


def write_source(form: ufl.Form) -> tuple[str, list[Integral]]:
    """Return C code with one function for each of the form's integrals."""
    options = ffcx.get_options(
        {"scalar_type": np.float64, "sum_factorization": False, "part": "full"}
    )
    analysis: Any = analyze_ufl_objects([form], np.float64)
    (data,), formatter = analysis.form_data, VectorFormatter()
    described = compute_ir(analysis, {}, "", options, False).integrals
    functions, integrals = [], []
    for number, (group, ir) in enumerate(zip(data.integral_data, described, strict=True)):
        enabled = zip(data.reduced_coefficients, ir.enabled_coefficients, strict=True)
        coefficients = [coefficient for coefficient, used in enabled if used]
        writer = _IntegralWriter(ir, options, formatter)
        body = writer.body(coefficients, group.domain)
        functions.append(f"void integral_{number}(const job *restrict job) {{\n{body}}}\n")
        integrals.append(
            Integral(
                kind=group.integral_type,
                subdomains=[-1 if tag == "otherwise" else int(tag) for tag in group.subdomain_id],
                coefficients=[form.coefficients().index(one) for one in coefficients],
                needs_permutations=bool(ir.expression.needs_facet_permutations),
                work_size=writer.work_size,
            )
        )
    return formatter.prelude() + _TYPES + "".join(functions), integrals


class _IntegralWriter:
    """Writes the loop over the batches of one integral."""

    def __init__(self, ir: Any, options: Any, formatter: VectorFormatter) -> None:
        self._ir, self._text = ir.expression, formatter
        self._generator = IntegralGenerator(ir, FFCXBackend(ir, options))
        self._sides = 2 if self._ir.integral_type == "interior_facet" else 1
        self.work_size = 0
        # For each block of the element tensor, number of points and table of the last argument:
        # the products that multiply this table.
        self._terms: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def body(self, coefficients: list[Any], domain: ufl.Mesh) -> str:
        """Return the statements of the function."""
        generator, rules = self._generator, list(self._ir.integrand)
        cell = rules[0][0]
        tables = generator.generate_quadrature_tables(cell, self._ir)
        tables += generator.generate_element_tables(cell) + generator.generate_geometry_tables()
        factors = "".join(self._factors(*rule) for rule in rules)
        sums = "".join(self._block(*block) for block in self._terms.items())
        return (
            f"{self._text(lnodes.StatementList(tables))}{self._constants()}"
            "vec *restrict work = job->work;\ndouble *restrict out = job->out;\n"
            "for (int64_t batch = 0; batch < job->batches; ++batch) {\n"
            "const int32_t *entity_local_index = job->orientations + 4 * batch;\n"
            "const int32_t *quadrature_permutation = entity_local_index + 2;\n"
            f"{self._inputs(coefficients, domain)}{factors}{sums}}}\n"
        )

    def _constants(self) -> str:
        values = [
            f"job->constants[{number}][{k}]"
            for number, constant in enumerate(self._ir.original_constant_offsets)
            for k in range(np.prod(constant.ufl_shape, dtype=int))
        ]
        return f"const double c[] = {{{', '.join(values)}}};\n" if values else ""

    def _inputs(self, coefficients: list[Any], domain: ufl.Mesh) -> str:
        dimension = domain.geometric_dimension
        nodes = self._sides * domain.ufl_coordinate_element().dim // dimension
        spans = [
            (self._ir.coefficient_offsets[one], self._sides * one.ufl_element().dim)
            for one in coefficients
        ]
        return (
            f"vec coordinate_dofs[{3 * nodes}], w[{max(map(sum, spans), default=1)}];\n"
            f"read_nodes(coordinate_dofs, job->fields[0], batch, {nodes}, {dimension});\n"
        ) + "".join(
            f"read_field(w + {start}, job->fields[{number}], batch, {size});\n"
            for number, (start, size) in enumerate(spans, 1)
        )

    def _factors(self, cell: Any, rule: Any) -> str:
        """Return code that puts one rule's weighted factors in `work`, and note their terms."""
        generator, integrand = self._generator, self._ir.integrand[cell, rule]
        generator.init_scopes()  # What is constant for a rule of one point is not so for the next.
        before = self._statements(generator.generate_piecewise_partition(rule, cell))
        inside = self._statements(generator.generate_varying_partition(rule, cell))
        symbols, count = generator.backend.symbols, len(rule.weights)
        point = create_quadrature_index(rule, symbols.quadrature_loop_index)
        weight = self._text(symbols.weights_table(rule)[point.global_index])
        stored: dict[tuple[int, int], str] = {}
        for block, terms in sorted(integrand["block_contributions"].items()):
            for term in terms:
                tables = [argument.tabledata for argument in term.ma_data]
                # Where the tables are the same at all points, the factors are added up first.
                points = 1 if all(table.is_piecewise for table in tables) else count
                node = term.factor_indices_comp_indices[0][0]
                if (node, points) not in stored:
                    expression = integrand["factorization"].nodes[node]["expression"]
                    value = f"VEC({self._text(generator.get_var(rule, cell, expression))})"
                    if points < count:
                        place = f"work[{self.work_size}]"
                        before += f"{place} = VEC(0.0);\n"
                        inside += f"{place} += {value} * {weight};\n"
                    else:
                        place = f"work[{self.work_size} + iq]"
                        inside += f"{place} = {value} * {weight};\n"
                    stored[node, points] = place
                    self.work_size += points
                names = "ij"[-len(tables) :]
                indices = [
                    create_dof_index(table, lnodes.Symbol(name, lnodes.DataType.INT))
                    for table, name in zip(tables, names, strict=True)
                ]
                found = generator.get_arg_factors(term, len(tables), rule, cell, point, indices)[0]
                *first, last = (self._text(lnodes.as_lexpr(table)) for table in found)
                self._terms[block][points][last].append(" * ".join([stored[node, points], *first]))
        return f"{{\n{before}for (int iq = 0; iq < {count}; ++iq) {{\n{inside}}}\n}}\n"

    def _statements(self, parts: Any) -> str:
        return self._text(lnodes.StatementList([line for part in parts for line in part]))

    def _block(self, dofs: tuple[tuple[int, ...], ...], terms: Any) -> str:
        """Return code that adds up one block of the element tensor, row by row."""
        shape = self._ir.tensor_shape
        each_j = f"#pragma GCC unroll 32\nfor (int j = 0; j < {len(dofs[-1])}; ++j)"
        code = f"vec row[{len(dofs[-1])}];\n{each_j} row[j] = VEC(0.0);\n"
        for points, by_table in terms.items():
            code += f"for (int iq = 0; iq < {points}; ++iq) {{\n"
            for table, products in by_table.items():
                code += f"{{ vec f = {' + '.join(products)};\n{each_j} row[j] += f * {table}; }}\n"
            code += "}\n"
        target = "batch"
        for axis, (size, local) in enumerate(zip(shape, dofs, strict=True)):
            step = local[1] - local[0] if len(local) > 1 else 0
            index = f"{local[0]} + {step} * {'ij'[axis - len(dofs)]}"
            signs = f"job->signs[{axis}]"
            code += f"if ({signs}) {{\n{each_j} row[j] *= {signs}[batch * {size} + {index}]; }}\n"
            target = f"({target}) * {size} + {index}"
        code += f"{each_j} scatter(out, job->targets + ({target}) * LANES, row[j]);\n"
        return f"for (int i = 0; i < {len(dofs[0]) if len(dofs) == 2 else 1}; ++i) {{\n{code}}}\n"
