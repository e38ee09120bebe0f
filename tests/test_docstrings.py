"""The examples in the docstrings run, and print what they show."""

import doctest
import importlib

import pytest

from launch import ROOT

PARTS = ("cli", "data", "experiments", "operators", "optim", "pde")
MODULES = [
    ".".join(("dinokit", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")
    for part in PARTS
    for path in sorted((ROOT / part).rglob("*.py"))
    # The adapter's example runs with the other tests that need legacy FEniCS.
    if ">>> " in path.read_text() and path.name != "hippylib_model.py"
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_of_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, tried = doctest.testmod(importlib.import_module(name), optionflags=flags, verbose=False)
    assert tried
    assert not failed
