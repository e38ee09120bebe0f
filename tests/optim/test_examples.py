"""Every example runs, and learns."""

import re
import runpy

import pytest

import launch

EXAMPLES = launch.ROOT / "examples" / "optim"
ON_THEIR_OWN = {"newton.py", "several_processes.py"}


def numbers_after(word, text):
    return [float(number) for number in re.findall(rf": {word} (\d+\.\d+)", text)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted({f.name for f in EXAMPLES.glob("*.py")} - ON_THEIR_OWN))
def test_training_example(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / name))
    losses = numbers_after("loss", capsys.readouterr().out)
    assert losses[-1] < losses[0] / 3


def test_newton_example(capsys):
    runpy.run_path(str(EXAMPLES / "newton.py"))
    printed = capsys.readouterr().out
    assert printed.count("within the tolerance") == 3
    assert max(numbers_after("error", printed)) < 0.25


def test_example_on_several_processes():
    outcome = launch.run(*launch.TORCHRUN, EXAMPLES / "several_processes.py")
    first, last, *sharded = numbers_after("loss", outcome.succeeded().out)
    assert last < first / 3
    assert sharded == pytest.approx([first, last], abs=2e-4)
