"""Every experiment at its quick size, checked against what theory or a peer says of it."""

import bz2
import json

import numpy as np
import pytest
from matplotlib.image import imread
from sklearn.datasets import dump_svmlight_file

from dinokit.experiments import sweep
from dinokit.experiments.logistic import read_libsvm, synthetic
from dinokit.experiments.studies.hessian_averaging import turning_point
from dinokit.experiments.sweep import matching


@pytest.fixture
def tables(command, tmp_path):
    def run(name, *words):
        out = tmp_path / name
        command("experiment", name, "--quick", "--out", out, *words).succeeded()
        pictures = list(out.glob("*.png"))
        assert pictures
        assert all(imread(picture).std() > 0.01 for picture in pictures)
        text = (out / "results.json").read_text()
        return list(json.loads(text, parse_constant=pytest.fail)["tables"].values())

    return run


def test_dino(tables):
    table, counts, *_ = tables("dino")
    assert [len(matching(table, problem=name)) for name in ("line", "wells")] == [8, 3]
    assert all(row["output error"] < 0.3 for row in matching(table, optimizer="Adam"))
    (with_,), (without,) = (matching(counts, samples=64, jacobians=flag) for flag in (True, False))
    assert with_["output_error"] < without["output_error"] / 2


def test_hessian_averaging(tables):
    steps, _, local = tables("hessian-averaging")
    for row in matching(steps, gradients="exact"):
        assert row["Newton"] < row["cyclic uniform"] < row["random uniform"] < row["subsampled"]
    for method, power in {"cyclic uniform": -1, "random uniform": -0.45, "subsampled": 0}.items():
        found = [row["exponent of k"] for row in matching(local, method=method)]
        assert found == pytest.approx([power] * 2, abs=0.12)


def test_hessian_averaging_on_a_file(tables, tmp_path):
    features, labels = synthetic(150, 6, 10, False, seed=0)
    dump_svmlight_file(features, labels + 1, str(plain := tmp_path / "a.txt"), zero_based=False)
    (packed := tmp_path / "mine.libsvm.bz2").write_bytes(bz2.compress(plain.read_bytes()))
    assert read_libsvm(packed)[0] == pytest.approx(features)
    assert (read_libsvm(packed)[1] == labels).all()
    (exact,) = matching(tables("hessian-averaging", "--data", packed)[0], gradients="exact")
    assert exact["problem"] == "mine"
    assert exact["Newton"] < exact["cyclic weighted"] < 30


def test_synthetic_data_has_its_condition_number_and_coherence():
    low, high = (synthetic(1000, 20, 100, coherent, seed=1)[0] for coherent in (False, True))
    assert [np.linalg.cond(low), np.linalg.cond(high)] == pytest.approx([100, 100])
    leverages = [np.square(np.linalg.qr(x).Q).sum(axis=1).max() for x in (low, high)]
    assert leverages[0] < 0.1 < 0.9 < leverages[1]


def test_the_turning_point_is_after_the_last_slow_step():
    steps = np.array([1, 3, 10, 30])
    assert turning_point(steps, np.array([0.9, 2, 0.5, 0.1])) == 10
    assert turning_point(steps, np.array([0.9, 2, 0.5, 1.1])) is None


def test_adaptive_sampling(tables):
    errors, rates = tables("adaptive-sampling")
    for problem in ("strongly convex", "convex", "nonconvex"):
        last = {row["method"]: row["10"] for row in matching(errors, problem=problem)}
        assert last["norm test"] < last["full gradient"] / 5
    (convex,) = matching(rates, problem="convex", method="norm test, summable")
    assert float(convex["error"].removeprefix("k^")) == pytest.approx(-1, abs=0.15)
    assert convex["sample gradients, power of 1/eps"] == pytest.approx(2, abs=0.3)


def test_ngn_toys(tables):
    diabetes, rosenbrock, theorem, rates, *_ = tables("ngn-toys")
    assert diabetes[-1]["NGN-M"] < 0.1
    assert diabetes[-1]["NGN-M version 2"] == diabetes[-1]["SGDM"] == "diverged"
    assert all(row["NGN-M"] < 0.01 and row["SGDM, undamped"] == "diverged" for row in rosenbrock)
    assert all(row["mean f - f*"] < row["bound"] for row in theorem)
    assert [row["exponent of K"] for row in rates] == pytest.approx([-0.5] * 4, abs=0.15)


def test_vision(tables):
    summary, by_rate = tables("vision")
    assert len(summary) == 15
    assert min(row["test accuracy %"] for row in summary) > 40
    (ours,), (adam,) = (matching(summary, optimizer=name) for name in ("NGN-MDv1", "AdamW"))
    assert ours["sensitivity"] < adam["sensitivity"]
    assert len(by_rate) == 45


def test_language(tables):
    summary, _ = tables("language")
    assert [row["optimizer"] for row in summary] == ["AdamW", "Momo-Adam", "NGN-MDv1"]
    assert all(1 < row["test perplexity"] < 40 for row in summary)
    assert all(0 < row["update ms"] < row["iteration ms"] for row in summary)


def test_tuning(tables, tmp_path, monkeypatch):
    best, every = tables("tuning")
    assert len(best) == 5
    adam = {row["setting"]: row["validation loss"] for row in matching(every, optimizer="AdamW")}
    assert min(adam) < best[0]["setting"] == min(adam, key=adam.get) < max(adam)
    assert all(row["validation loss"] < 1 for row in best[:2])
    count = len(list((tmp_path / "tuning").glob("trials/*.json")))
    monkeypatch.setattr(sweep, "version", lambda package: "another")
    tables("tuning")
    assert len(list((tmp_path / "tuning").glob("trials/*.json"))) == 2 * count


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["hessian-averaging", "adaptive-sampling", "vision", "language"])
def test_on_a_gpu(tables, tmp_path, name):
    assert tables(name, "--device", "cuda")[0]
    files = (tmp_path / name).glob("trials/*.json")
    assert {json.loads(file.read_text())["device"] for file in files} == {"cuda"}


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["visoin"], "The nearest is 'vision'"),
        (["vision", "--set", "epoch=1"], "The nearest is 'epochs'"),
        (["vision", "--set", "optimizers=adam,lion"], "'lion' is none of"),
        (["vision", "--set", "model=resnet7"], "'resnet7' is none of"),
        (["vision", "--set", "rates=0"], "rates"),
        (["vision", "--set", "workers=2"], "--workers"),
        (["vision", "--quick", "--set", "micro_batches=5"], "a multiple of"),
        (["vision", "--data", "missing"], "does not exist"),
        (["vision", "--data", "."], "holds no images"),
        (["language"], "needs a text"),
        (["language", "--data", "words"], "too short"),
        (["language", "--data", "."], "one text file"),
        (["hessian-averaging", "--data", "words"], "not a LIBSVM file"),
        (["hessian-averaging", "--data", "three"], "3 different labels"),
        (["hessian-averaging", "--data", "wide"], "up to 10000 features"),
        (["ngn-toys", "--data", "words"], "takes no --data"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(command, tmp_path, monkeypatch, words, phrase):
    monkeypatch.chdir(tmp_path)
    texts = {"words": "to be", "three": "1 1:1\n2 1:1\n3 1:1", "wide": "1 1:1\n2 999999999:1"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    command("experiment", *words, "--out", "out").refused(phrase)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_anything_else_is_refused(command, tmp_path):
    command("experiment", "ngn-toys", "--quick", "--out", tmp_path / "a").succeeded()
    command("experiment", "vision", "--quick", "--out", tmp_path / "a").refused(
        "another experiment"
    )
    command("experiment", "vision", "--quick", "--out", tmp_path).refused("something other")
