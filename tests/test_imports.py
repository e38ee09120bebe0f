"""Each part imports only what the machines that it is meant for have."""

import ast
import sys

import pytest

from launch import ROOT, python

FENICSX = {"dolfinx", "ufl", "basix", "ffcx", "petsc4py", "dolfin"}
PARTS = {f"dinokit.{name}" for name in ("cli", "data", "experiments", "operators", "optim", "pde")}
FORBIDDEN = {
    "pde": {"torch", *PARTS - {"dinokit.pde", "dinokit.data"}},
    "data": {"torch", "mpi4py", *FENICSX, *PARTS - {"dinokit.data"}},
    "operators": {"mpi4py", *FENICSX, "dinokit.pde", "dinokit.cli", "dinokit.experiments"},
    "experiments": {"dinokit.cli"},
}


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


def test_help_loads_no_numerical_library():
    blocked = "sys.modules.update(dict.fromkeys(['numpy', 'torch', 'h5py', 'pydantic', 'mpi4py']))"
    code = f"import sys; {blocked}; from dinokit.cli.main import main; main()"
    assert "generate" in python(code, "--help").succeeded().out
