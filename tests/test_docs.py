"""The code of the README and of every page runs, at a tiny size."""

import functools
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from torch.utils.data import DataLoader, TensorDataset

import toy
from dinokit import optim
from dinokit.cli.main import application
from dinokit.data import IndependentPrior
from dinokit.data.store import records
from dinokit.operators import infer, train
from dinokit.operators.inference.mcmc.catalogue import SAMPLERS
from dinokit.operators.networks.choice import NETWORKS
from dinokit.pde import generate, load_problem
from launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CELLS = 6
SMALL_DATA = f"--samples 30 --set cells={CELLS}"
# Appended to a page's command. The last value of an option counts.
SMALLER = {
    "check": SMALL_DATA,
    "generate": SMALL_DATA,
    "run": f"{SMALL_DATA} --epochs 1 --no-compare",
    "train": "--epochs 1",
    "propagate": "--samples 500",
    "optimize": "--samples 20 --solves 20 --set test_samples=20 --set iterations=2"
    " --set refine_samples=16 --set refine_steps=1",
    "design": "--samples 4",
    "sensitivity": "--set map_samples=2",
}
SHORT_CHAINS = "--chains 2 --draws 8 --set warmup=4"
SMALL_SPLIT = "--test-samples 5 --set train_samples=20"
# These have tests of their own, so here their options are only parsed.
RUN_ELSEWHERE = re.compile(
    r"dinokit(\.cli)? (benchmark|experiment|serve|generate http\S+) |\.envs/hippylib|^srun "
    r"|runs/geothermal"
)


def blocks_of(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take a reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    problem = load_problem("wells", cells=CELLS)
    data = generate(problem, folder / "runs" / "wells", samples=30)
    generate(problem, folder / "runs" / "other-data", samples=5, seed=1)
    generate(load_problem("line", cells=CELLS), folder / "runs/dino/data/line", samples=30)
    train(data, folder / "runs" / "model", recipe="fast", epochs=5)
    np.savetxt(folder / "heads.csv", data.outputs[0])
    np.save(folder / "fields.npy", data.parameters[:3])
    np.savez(folder / "samples.npz", m=data.parameters[:], q=data.outputs[:], J=data.jacobians[:])
    shutil.copytree(ROOT / "tests" / "reference" / "hippyflow_full", folder / "hippyflow_output")
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


class Regression(torch.nn.Linear):
    """A model that also gives its loss, as Hugging Face's do."""

    def forward(self, inputs, labels=None):
        outputs = super().forward(inputs)
        return outputs if labels is None else {"loss": (outputs - labels).square().mean()}


def optimizer_names():
    """The model and data that the optimizers' pages take a reader to have."""
    torch.manual_seed(0)
    model, inputs, targets = Regression(3, 1), torch.randn(128, 3), torch.randn(128, 1)
    data, mse = TensorDataset(inputs, targets), torch.nn.functional.mse_loss
    names = {"torch": torch, "DataLoader": DataLoader, "log": float}
    names |= {"model": model, "loss_function": mse, "inputs": inputs, "targets": targets}
    names |= {"optimizer": optim.NGN(model.parameters())}
    return names | {"data": data, "loader": DataLoader(data, 32)}


def newton_names():
    names = optimizer_names()
    features = names["inputs"]
    return names | {"features": features, "labels": features[:, 0] > 0, "x0": torch.zeros(3)}


def loop_names():
    from transformers import TrainingArguments

    names = optimizer_names()
    model, inputs, targets = names["model"], names["inputs"], names["targets"]

    def loss_on(rows):
        return model(inputs[rows], targets[rows])["loss"]

    return names | {
        "data": [{"inputs": x, "labels": y} for x, y in names["data"]],
        "parts": torch.arange(32).chunk(2),
        "batch_size": 32,
        "gradient_batch": torch.arange(32),
        "loss_of": loss_on,
        "loss_on": loss_on,
        "scaler": torch.amp.GradScaler("cpu"),
        "arguments": TrainingArguments("trainer", max_steps=2, report_to="none", use_cpu=True),
    }


def inference_names():
    m = torch.from_numpy(np.load("fields.npy")).float()
    return {"m": m, "observations": np.loadtxt("heads.csv")}


def tutorial_names():
    return {"out": Path("runs/tutorial"), "cells": CELLS, "samples": 30, "draws": 4}


NAMES = {
    "inference": inference_names,
    "prediction": inference_names,
    "optimizers": optimizer_names,
    "optimizers-loops": loop_names,
    "optimizers-newton": newton_names,
    "optimizers-rules": optimizer_names,
    "optimizers-sampling": optimizer_names,
    "tutorial": tutorial_names,
}


def run_shell(block, command):
    """Run each `dinokit` command of a block in this process, without its launcher."""
    for line in block.replace("\\\n", " ").splitlines():
        found = re.search(r"(?:^| )dinokit(?:\.cli)? ([a-z]+ .*)", line.partition("#")[0])
        if found is None:
            continue
        name, *words = shlex.split(re.sub(r"\$\(\(.*?\)\)", "0", found[1]))
        if RUN_ELSEWHERE.search(line):
            typer.main.get_command(application()).commands[name].make_context(name, words)
            continue
        if "--out" in words:
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        smaller = SHORT_CHAINS if "mcmc" in words else SMALLER.get(name, "")
        if "--test-samples" in words:
            smaller += f" {SMALL_SPLIT}"
        command(name, *words, *smaller.split()).succeeded()


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, files, command, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dinokit.pde.load_problem", functools.partial(load_problem, cells=CELLS))
    names = NAMES.get(page.stem, dict)()
    for language, block in blocks_of(page):
        if language == "sh":
            run_shell(block, command)
        else:
            exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_examples_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    examples = [ROOT / name for name in re.findall(r"examples/[\w/]+\.\w+", text)]
    assert [path for path in links + examples if not path.exists()] == []


def test_named_targets_and_extras_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"(?:^|`|=\S+ )make ([a-z-]+)(?=`|\s*#|$)", text, re.MULTILINE))
    assert {"demo", "docs"} <= targets
    assert targets <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    extras = set(",".join(re.findall(r'pip install "[^"\[]*\[(.+?)\]', text)).split(","))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras <= project["optional-dependencies"].keys()


def test_the_additions_of_the_architecture_page_work(tmp_path, monkeypatch):
    names = {}
    for _, block in blocks_of(ROOT / "docs" / "architecture.md"):
        exec(block, names)
    monkeypatch.setitem(records._KINDS, "HeavyTailedPrior", names["HeavyTailedPrior"])
    monkeypatch.setitem(NETWORKS, "shallow", names["Shallow"])
    monkeypatch.setitem(SAMPLERS, "walk", names["RandomWalk"])
    model = toy.Toy(side=2, sensors=2, bend=0)
    model.prior = names["HeavyTailedPrior"](IndependentPrior(std=0.5, size=4))
    data = generate(model, tmp_path, samples=40)
    operator = train(data, architecture="shallow", width=4, epochs=1).operator
    chains = {"method": "mcmc", "sampler": "walk", "warmup": 100, "draws": 400}
    posterior = infer(operator, [2.0, 2.0], 1e3, **chains)
    assert posterior.variance == pytest.approx(np.full(4, np.expm1(0.5) / 2), rel=0.3)
