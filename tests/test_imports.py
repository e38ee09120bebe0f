"""Each part imports only what the machines that it is meant for have."""

import ast
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from dinokit.cli.main import how_to_install
from launch import ROOT, python

FENICSX = {"dolfinx", "ufl", "basix", "ffcx", "petsc4py", "dolfin"}
PARTS = {f"dinokit.{name}" for name in ("cli", "data", "experiments", "operators", "optim", "pde")}
FORBIDDEN = {
    "pde": {"torch", *PARTS - {"dinokit.pde", "dinokit.data"}},
    "data": {"torch", "mpi4py", *FENICSX, *PARTS - {"dinokit.data"}},
    "operators": {"mpi4py", *FENICSX, "dinokit.pde", "dinokit.cli", "dinokit.experiments"},
    "experiments": {"dinokit.cli"},
}

PACKAGE_OF = {
    "PIL": "pillow",
    "arviz_stats": "arviz-stats",
    "llvmlite": "numba",
    "neuralop": "neuraloperator",
    "zlib_ng": "zlib-ng",
    "pydantic_core": "pydantic",
    "pytorch_optimizer": "pytorch-optimizer",
    "sklearn": "scikit-learn",
    "sksparse": "scikit-sparse",
}
# For each part: its extra, and what it imports from elsewhere for some of its work.
INSTALLED_BY = {
    "cli": ("cli", {"torch"}),
    "data": ("data", {"gmsh", "netCDF4"}),
    "experiments": ("experiments", {*FENICSX, "hippylib", "mpi4py"}),
    "operators": ("operators", {"onnxruntime"}),
    "optim": ("optim", set()),
    "pde": ("pde", {*FENICSX, "hippylib", "gmsh"}),
}


def packages_in(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = set()
    for wanted in map(Requirement, extras["optional-dependencies"][extra]):
        names |= {wanted.name}.union(*map(packages_in, wanted.extras))
    return names


def imported_by(part):
    names = set()
    for file in (ROOT / part).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {prefix + alias.name for alias in node.names}
    return {".".join(name.split(".")[: 1 + name.startswith("dinokit")]) for name in names}


@pytest.mark.parametrize("part", FORBIDDEN)
def test_a_part_keeps_to_its_imports(part):
    assert "dinokit.data" in imported_by(part)
    assert not imported_by(part) & FORBIDDEN[part]


def test_the_optimizers_import_torch_alone():
    assert imported_by("optim") - sys.stdlib_module_names - {"dinokit.optim"} == {"torch"}


@pytest.mark.parametrize("part", INSTALLED_BY)
def test_an_extra_lists_what_its_part_imports(part):
    extra, elsewhere = INSTALLED_BY[part]
    modules = imported_by(part) - sys.stdlib_module_names - PARTS
    assert {PACKAGE_OF.get(name, name) for name in modules - elsewhere} <= packages_in(extra)
    assert [name for name in modules if how_to_install(name) is None] == []


@pytest.mark.parametrize("name", ["dataset-1", "models-1/mlp.safetensors"])
def test_info_loads_no_slow_library(name):
    blocked = "sys.modules.update(dict.fromkeys(['scipy.sparse', 'torch', 'pydantic']))"
    code = f"import sys; {blocked}; from dinokit.cli.main import main; main()"
    assert "parameters" in python(code, "info", ROOT / "tests" / "formats" / name).succeeded().out


def test_help_loads_no_numerical_library():
    blocked = "sys.modules.update(dict.fromkeys(['numpy', 'torch', 'h5py', 'pydantic', 'mpi4py']))"
    code = f"import sys; {blocked}; from dinokit.cli.main import main; main()"
    assert "generate" in python(code, "--help").succeeded().out


def test_the_data_package_leaves_sparse_matrices_until_they_are_needed():
    python("import sys, dinokit.data; assert 'scipy.sparse' not in sys.modules").succeeded()


def test_torch_keeps_its_own_blas_after_petsc_has_exposed_another():
    code = """
import dolfinx.fem.petsc, dinokit.operators, torch
ones = torch.ones(9, 40, 40)
assert (ones @ ones == 40).all() and (ones.double() @ ones.double() == 40).all()
assert torch.linalg.eigh(ones[0]).eigenvalues.max().round() == 40
"""
    assert "may crash" not in python(code).succeeded().err
    assert "may crash" in python("import dolfinx.fem.petsc, torch, dinokit.optim").succeeded().err
