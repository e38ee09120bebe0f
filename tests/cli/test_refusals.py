"""Bad input gets one message and a status, and changes no file."""

import shlex
import shutil

import pytest

from launch import dinokit, python

CASES = {
    "generate well --samples 1 --out new": ["'well'", "nearest is 'wells'"],
    "generate line --samples 1 --out new --set cels=8": ["'cels'", "nearest is 'cells'"],
    "generate line --samples 1 --out new --set cells=eight": ["cells", "integer"],
    "generate line --samples 1 --out new --set cells": ["KEY=VALUE"],
    "generate line --samples 0 --out new": ["samples"],
    "generate line --out new": ["'samples' is required"],
    "generate line --samples 1 --out new --set sensors=outside.csv": ["1.5", "outside"],
    "generate line --samples 1 --out new --config broken.toml": ["not valid TOML", "line 1"],
    "generate line --samples 1 --out new --config none.toml": ["none.toml"],
    "generate none.py:problem --samples 1 --out new": ["none.py"],
    "generate line --samples 1 --out notes": ["notes", "thesis.txt"],
    "generate line --samples 1 --out notes/thesis.txt": ["thesis.txt"],
    "generate line --samples 1 --set cells=4 --out data": ["data", "problem"],
    "run line --out notes": ["thesis.txt"],
    "run line --out new --optimizer adamm": ["nearest is 'adam'"],
    "run line --out new --set widht=8": ["nearest is 'width'"],
    "train none --out new": ["none is not a dataset"],
    "train notes --out new": ["notes is not a dataset"],
    "train damaged --out new": ["is damaged", "dinokit generate"],
    "train data --out notes": ["thesis.txt"],
    "train data --out data": ["data"],
    "train data --out new --recipe quick": ["recipe", "fast"],
    "train data --out new --lr -1": ["lr"],
    "train data --out new --device tpu": ["cpu, cuda"],
    "train data --out new --device cuda:99": ["cuda"],
    "train data --out new --test-samples 200": ["held out"],
    "train data --out new --set architecture=fnoo": ["nearest is 'fno'"],
    "train data --out new --set optimizer_options={beta=1}": ["beta"],
    "evaluate none data": ["none is not a model"],
    "evaluate notes/thesis.txt data": ["not a dinokit model"],
    "info none": ["does not exist"],
    "info damaged --verify": ["is damaged"],
    "import notes --out new": ["mq_data.npz"],
    "import none.npz --out new": ["no file"],
    "benchmark speed": ["Unknown benchmark"],
}


@pytest.fixture
def folder(toy_data, tmp_path, monkeypatch):
    for name in ("data", "damaged"):
        shutil.copytree(toy_data.path, tmp_path / name)
    min((tmp_path / "damaged").glob("shard-*")).write_bytes(b"")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("Chapter 1")
    (tmp_path / "outside.csv").write_text("x,y\n0.5,0.5\n1.5,0.5\n")
    (tmp_path / "broken.toml").write_text("cells: 8\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("line", CASES)
def test_bad_input_is_refused(folder, command, line):
    before = content(folder)
    command(*shlex.split(line)).refused(*CASES[line])
    assert content(folder) == before


def test_two_ranks_give_one_message(folder):
    dinokit("generate", "well", "--samples", 1, "--out", "new", ranks=2).refused("'wells'")


@pytest.mark.parametrize(
    ("missing", "words", "remedy"),
    [
        ("torch", "train data --out new", ".[operators]"),
        ("dolfinx", "generate line --samples 1 --out new", "fenics-dolfinx"),
    ],
)
def test_a_missing_part_says_what_to_install(folder, missing, words, remedy):
    code = f"import sys; sys.modules['{missing}'] = None; from dinokit.cli.main import main; main()"
    python(code, *words.split()).refused(missing, remedy)
