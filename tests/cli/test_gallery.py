"""The gallery's problems have right derivatives, and their samples can be drawn."""

import re
import runpy
import shlex
from pathlib import Path

import h5py
import matplotlib.image
import numpy as np
import openpyxl
import pytest

from dinokit.pde import check_model, generate, load_problem
from launch import ROOT


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples" / "gallery").glob("*.py")), ids=lambda path: path.stem
)
def test_a_problem_of_the_gallery(script, command, tmp_path):
    problem = load_problem(f"{script}:problem", cells=24 if script.stem == "invasion" else 8)
    assert check_model(problem).faults == []
    generate(problem, tmp_path / "data", samples=1)
    command("info", tmp_path / "data", "--plot", tmp_path / "sample.png").succeeded()
    drawn, shown = (
        matplotlib.image.imread(path)
        for path in (tmp_path / "sample.png", ROOT / "docs" / "gallery" / f"{script.stem}.png")
    )
    assert drawn.shape == shown.shape


def test_from_a_mesh_and_a_spreadsheet_to_a_control(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    example = runpy.run_path("examples/geothermal.py")
    example["write_mesh"]("field.msh", 60.0)
    Path("wells.csv").write_text("well,easting,northing\nnorth,0,100\neast,130,0\n")
    Path("wish.csv").write_text("well,time (years),temperature\neast,3,330\n")
    problem = example["problem"]("field.msh", "wells.csv")
    rock = problem.prior.sample(np.random.default_rng(5))[:-1]

    def readings(injection):
        parts = problem.outputs.split(problem.linearize(np.append(rock, injection)).value)
        return np.reshape([parts["pressure"], parts["temperature"]], (2, 3, 2))

    book = openpyxl.Workbook()
    book.active.append(["Well", "Time (years)", "Pressure (Pa)", "Temperature (K)"])
    for year, well in np.ndindex(3, 2):
        book.active.append([["North", "East"][well], year + 1, *readings(1.5e6)[:, year, well]])
    book.save("survey.xlsx")
    page = (ROOT / "docs" / "gallery.md").read_text().replace("\\\n", " ")
    smaller = {
        "generate": "--samples 80",
        "train": "--recipe fast --set width=48 --set depth=2 --epochs 80",
        "optimize": "--samples 200",
    }
    for name, words in re.findall(r"^dinokit (\w+) (.*runs/geothermal.*)", page, re.MULTILINE):
        command(name, *shlex.split(f"{words} {smaller.get(name, '')}")).succeeded()
    with h5py.File("runs/geothermal/optimum/optimum.h5") as file:
        assert readings(file["control"][0])[1, 2, 1] == pytest.approx(330, abs=1.5)
    assert abs(readings(1.5e6)[1, 2, 1] - 330) > 4


def test_what_cannot_be_drawn_is_refused(command, toy_data, tmp_path):
    command("info", toy_data.path, "--plot", tmp_path / "a.pdf").refused("ends in .png")
    command("info", tmp_path, "--plot", tmp_path / "a.png").refused("holds none")
    assert not list(tmp_path.iterdir())
