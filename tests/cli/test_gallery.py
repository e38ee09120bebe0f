"""The gallery's problems have right derivatives, and their samples can be drawn."""

import matplotlib.image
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


def test_what_cannot_be_drawn_is_refused(command, toy_data, tmp_path):
    command("info", toy_data.path, "--plot", tmp_path / "a.pdf").refused("ends in .png")
    command("info", tmp_path, "--plot", tmp_path / "a.png").refused("holds none")
    assert not list(tmp_path.iterdir())
