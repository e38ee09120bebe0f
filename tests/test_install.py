"""The wheel works away from the checkout, on machines that have only some of the parts."""

import functools
import os
import re
import shutil
import sys
import sysconfig
import tomllib
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from launch import ROOT, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = list(PROJECT["tool"]["setuptools"]["package-dir"].values())
PIP = sys.executable, "-m", "pip", "--isolated"
OFFLINE = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
FENICSX = "fenics-dolfinx", "petsc4py", "setuptools"  # Its form compiler calls setuptools.


def packages_of(requirement):
    """Return the installed packages that pip would bring for a requirement."""
    wanted = Requirement(requirement)
    lines = distribution(wanted.name).requires or []
    if wanted.name == "dinokit":
        extras = PROJECT["project"]["optional-dependencies"]
        lines = [line for extra in wanted.extras for line in extras[extra]]
    needed = [
        x for x in map(Requirement, lines) if not x.marker or x.marker.evaluate({"extra": ""})
    ]
    return {canonicalize_name(wanted.name)}.union(*(packages_of(str(x)) for x in needed))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source).succeeded()
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", folder, wheel).succeeded()
    return folder


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Return a function that links the installed packages of some requirements into a folder."""
    owners = packages_distributions()

    @functools.cache
    def link(*requirements):
        folder = tmp_path_factory.mktemp("libraries")
        present = set().union(*map(packages_of, requirements)) - {"dinokit"}
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            name = re.split(r"[-.]", path.name)[0]
            if present & set(map(canonicalize_name, [name, *owners.get(name, ())])):
                (folder / path.name).symlink_to(path)
        return folder

    return link


@pytest.fixture
def machine(site, libraries, tmp_path):
    """Return a function that runs a script where only the wheel and one extra are installed."""

    def run_script(extra, *words, besides=(), ranks=1):
        path = f"{site}{os.pathsep}{libraries(f'dinokit[{extra}]', *besides)}"
        # -S leaves out this environment's own packages, and with them the editable checkout.
        return run(
            sys.executable, "-S", *words, cwd=tmp_path, env={"PYTHONPATH": path}, ranks=ranks
        )

    return run_script


@pytest.fixture
def dinokit(machine, site):
    def run_command(extra, line, **options):
        return machine(extra, site / "bin" / "dinokit", *line.split(), **options)

    return run_command


def test_the_wheel_holds_every_file_of_the_parts(site):
    def files(root):
        found = (path for folder in FOLDERS for path in (root / folder).rglob("*"))
        return {p.relative_to(root) for p in found if p.is_file() and "__pycache__" not in p.parts}

    assert files(site / "dinokit") == files(ROOT)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "dinokit"}


@pytest.mark.parametrize(("line", "extra"), [("--help", "cli"), ("train a --out b", "operators")])
def test_without_extras_the_command_names_one_and_its_own_wheel(dinokit, wheel, line, extra):
    dinokit("", line).refused(f'pip install "dinokit[{extra}] @ {wheel.as_uri()}"')


def test_the_optimizers_need_torch_alone(machine):
    printed = machine("optim", ROOT / "examples" / "optim" / "newton.py").succeeded().out
    assert printed.count("within the tolerance") == 3


def test_samples_go_from_a_cluster_without_torch_to_a_node_without_fenicsx(dinokit, tmp_path):
    generate = "generate wells --set cells=4 --samples 30 --out data"
    train = "train data --recipe fast --epochs 1 --out model"
    assert "30 samples" in dinokit("pde", generate, ranks=2, besides=FENICSX).succeeded().out
    dinokit("pde", train, besides=FENICSX).refused("torch", "dinokit[operators]")

    dinokit("operators", generate).refused("fenics-dolfinx")
    dinokit("operators", train).succeeded()
    dinokit("operators", "predict model data --out outputs.npy").succeeded()
    np.savetxt(tmp_path / "observed.csv", np.load(tmp_path / "outputs.npy")[0])
    infer = "infer model --observations observed.csv --noise 0.1 --method mcmc --draws 10 --out p"
    dinokit("operators", f"{infer} --set warmup=5").succeeded()
    assert (tmp_path / "p" / "posterior.vtu").exists()


def test_mpi4py_without_an_mpi_library_says_so(machine, tmp_path):
    """PyPI's mpi4py looks for the library only when it is imported."""
    (tmp_path / "mpi4py.py").write_text("raise RuntimeError('cannot load MPI library\\nlibmpi.so')")
    words = "generate", "wells", "--samples", 1, "--out", "data"
    machine("cli", "-m", "dinokit.cli", *words).refused("MPI library", "mpich")
