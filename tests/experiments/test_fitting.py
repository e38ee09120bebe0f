"""The training loop, the networks and the readers of `vision` and `language`."""

import copy
import gzip
import hashlib
import json
import pickle

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from torchvision import datasets

import launch
from dinokit import optim
from dinokit.data import InputError
from dinokit.experiments import fitting
from dinokit.experiments.contenders import build_contender
from dinokit.experiments.images import Choice, Shape, digits, read_images, shifted
from dinokit.experiments.studies import language, vision
from dinokit.experiments.studies.vision import network
from dinokit.experiments.text import Text
from dinokit.experiments.transformer import SIZES, Transformer
from dinokit.operators.training.processes import Processes

CPU = Processes(torch.device("cpu"))
RNG = np.random.default_rng(0)


def choice(model="mlp", **changes):
    return Choice(lambda shape: network(model, shape), True, None, 8, 16, 0)._replace(**changes)


def fitted(task, tmp_path, optimizer="ngnmd", lr=0.01, steps=6, **settings):
    trial = {"optimizer": optimizer, "lr": lr, "seed": 0}
    chosen = fitting.FitSettings(**{"batch_size": 8} | settings)
    result = fitting.fit(task, steps, chosen, CPU, trial, tmp_path / "checkpoint")
    return {key: value for key, value in result.items() if not key.endswith("_ms")}


@pytest.mark.parametrize("optimizer", ["adam", "sgdm", "momo", "ngndan"])
def test_a_run_resumes_bit_for_bit(tmp_path, monkeypatch, optimizer):
    task, options = digits(choice(train_samples=32), CPU.device), {"schedule": "cosine"}
    whole = fitted(task, tmp_path, optimizer, **options)
    monkeypatch.setattr(fitting, "_CHECKPOINT_SECONDS", 0)
    training, started = task.training, []

    def interrupted(batches):
        for count, batch in enumerate(training(batches)):
            if count == 3:
                raise KeyboardInterrupt
            started.append(count)
            yield batch

    monkeypatch.setattr(task, "training", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted(task, tmp_path, optimizer, **options)
    assert fitted(task, tmp_path, optimizer, **options) == whole
    assert started == [0, 1, 2] * 2


def test_micro_batches_equal_one_batch(tmp_path):
    task = digits(choice(), CPU.device)
    whole, parts = (fitted(task, tmp_path, micro_batches=count)["loss"] for count in (1, 4))
    assert parts == pytest.approx(whole, rel=1e-4)


def test_a_diverged_run_has_no_metrics(tmp_path):
    result = fitted(digits(choice(), CPU.device), tmp_path, "sgdm", lr=1e12)
    assert result["loss"] is result["test_error"] is None
    assert result["first_loss"] == pytest.approx(np.log(10), abs=0.2)


def test_sgdm_is_ngnm_with_a_constant_step():
    x = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
    y = copy.deepcopy(x)
    theirs, ours = build_contender("sgdm", [x], 0.1), optim.NGNM([y], 0.1)
    for _ in range(5):
        x.grad, y.grad = x.detach().clone(), y.detach().clone()
        theirs.step()
        ours.step(loss=1e15)
    assert x.tolist() == pytest.approx(y.tolist())


def test_the_schedule_rises_and_falls():
    shares = [fitting.rate_share("cosine", step, 100) for step in (0, 9, 54, 99)]
    assert shares == pytest.approx([0.1, 1, 0.505, 0.01])


@pytest.mark.parametrize("optimizer", ["ngnmd", "ngndan"])
@pytest.mark.parametrize(
    ("model", "millions"),
    [("resnet20", 0.27), ("resnet110", 1.73), ("resnet18", 11.2), ("vit", 3.2)],
)
def test_each_image_model_takes_real_steps(tmp_path, model, millions, optimizer):
    result = fitted(digits(choice(model), CPU.device), tmp_path, optimizer, 1e-3, 3, batch_size=4)
    assert result["weights"] / 1e6 == pytest.approx(millions, rel=0.02)
    assert np.isfinite(result["loss"])
    assert [record["update_norm"] > 0 for record in result["records"]] == [True] * 3


@pytest.mark.parametrize("model", ["resnet18", "vit"])
def test_imagenet_sized_models_give_a_score_for_each_class(model):
    with torch.device("meta"):
        assert network(model, Shape(3, 224, 1000))(torch.empty(2, 3, 224, 224)).shape == (2, 1000)


@pytest.mark.parametrize("name", ["70M", "160M", "410M"])
def test_a_transformer_has_the_weights_of_its_name(name):
    with torch.device("meta"):
        count = sum(param.numel() for param in Transformer(SIZES[name]).parameters())
    assert count / 1e6 == pytest.approx(int(name[:-1]), rel=0.02)


def test_the_transformer_sees_earlier_tokens_and_their_order_but_no_later_ones():
    torch.manual_seed(0)
    model = Transformer(SIZES["tiny"]._replace(layers=1))
    first, later, swapped = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9], [2, 1, 3, 4]]))
    assert torch.equal(first[:3], later[:3])
    assert (first[3] - swapped[3]).abs().max() > 1e-5


def test_text_parts_do_not_overlap_and_targets_are_the_next_tokens():
    content = np.repeat(np.arange(200, dtype=np.uint8), 2)
    text = Text(content, SIZES["tiny"]._replace(context=4), 1000)
    ((inputs, targets),) = text.training(iter([(torch.arange(text.examples), 0)]))
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    assert targets.max() < 180
    for part, low in (("validation", 180), ("test", 190)):
        tokens = torch.cat([pair[1] for pair in text.held_out(part, 2, slice(None))])
        assert low <= tokens.min() < tokens.max() < low + 10


def test_a_large_vocabulary_merges_bytes(tmp_path):
    content = np.frombuffer("größer als alles andere ".encode() * 400 + b"\xff", np.uint8)
    text = Text(content, SIZES["tiny"]._replace(vocabulary=300, context=8), 64)
    assert text.examples < len(content) / 8 / 4
    assert fitted(text, tmp_path, steps=40)["loss"] < 0.5


def test_two_ranks_train_the_language_model_of_one(command, tmp_path):
    words = "experiment", "language", "--quick", "--json", "--set", "rates=0.003"
    words += "--set", "steps=6", "--set", "micro_batches=2"
    together = launch.run(*launch.TORCHRUN, "-m", "dinokit.cli", *words, "--out", tmp_path / "a")
    alone = command(*words, "--out", tmp_path / "b")
    two, one = (json.loads(outcome.succeeded().out) for outcome in (together, alone))
    assert two["processes_per_trial"] == 2
    found = (
        [row["validation perplexity"][0] for row in r["tables"]["By rate"]] for r in (two, one)
    )
    assert next(found) == pytest.approx(next(found), rel=1e-4)


def test_augmenting_shifts_and_mirrors():
    images = torch.zeros(2000, 2, 16, 16)
    images[:, :, 8, 5] = 1
    moved = shifted(images, torch.Generator().manual_seed(0))
    assert torch.equal(moved[:, 0], moved[:, 1])
    _, rows, columns = moved[:, 0].nonzero(as_tuple=True)
    assert len(rows) == 2000
    assert (set(rows.tolist()), set(columns.tolist())) == (set(range(4, 13)), set(range(1, 15)))


def write_idx(folder, opener=gzip.open, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, count in (("train", 40), ("t10k", 10)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.broadcast_to(labels[:, None, None], (count, 28, 28))
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            with opener(folder / f"{stem}-{kind}-ubyte{suffix}", "wb") as file:
                file.write(np.array([2048 + array.ndim, *array.shape], ">i4").tobytes())
                file.write(array.tobytes())


def test_fashion_mnist_is_read_in_debians_layout_and_in_torchvisions(tmp_path):
    write_idx(tmp_path / "a")
    write_idx(tmp_path / "b" / "FashionMNIST" / "raw", open, "")
    first, second = (read_images(tmp_path / name, choice(), CPU.device) for name in "ab")
    assert first.checksum == second.checksum
    assert (first.shape, first.examples) == ((1, 28, 10), 36)
    ((images, labels),) = first.held_out("test", 8, slice(None))
    assert torch.equal(images[:, 0, 0, 0].argsort(), labels.argsort())
    for file in sorted((tmp_path / "a").iterdir()):
        file.write_bytes(file.read_bytes()[:-12])
        with pytest.raises(InputError, match="Cannot read the images"):
            read_images(tmp_path / "a", choice(), CPU.device)


@pytest.mark.parametrize(("name", "key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")])
def test_cifar_is_opened_only_with_the_published_checksums(tmp_path, monkeypatch, name, key):
    loader = getattr(datasets, name)
    (folder := tmp_path / loader.base_folder).mkdir()
    entry = {"data": RNG.integers(256, size=(20, 3072), dtype=np.uint8), key: list(range(20))}
    content = pickle.dumps(entry | {loader.meta["key"]: []})
    for file in (*dict(loader.train_list), *dict(loader.test_list), loader.meta["filename"]):
        (folder / file).write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "load", pytest.fail)
        with pytest.raises(InputError, match="corrupted"):
            read_images(tmp_path, choice(), CPU.device)
    digest = hashlib.md5(content).hexdigest()
    for part in ("train_list", "test_list"):
        monkeypatch.setattr(loader, part, [[file, digest] for file, _ in getattr(loader, part)])
    monkeypatch.setitem(loader.meta, "md5", digest)
    images = read_images(folder, choice("resnet20"), CPU.device)
    assert (images.name, images.shape) == (name, (3, 32, 20))
    assert np.isfinite(fitted(images, tmp_path, steps=2)["loss"])


def test_a_folder_of_pictures_trains_alike_with_and_without_loaders(tmp_path):
    for part, count in (("train", 10), ("val", 2)):
        for name in ("cat", "dog"):
            (folder := tmp_path / part / name).mkdir(parents=True)
            for number in range(count):
                pixels = RNG.integers(256, size=(20 + number, 30, 3), dtype=np.uint8)
                picture = Image.fromarray(pixels).convert("L" if number % 2 else "RGB")
                picture.save(folder / f"{number}.JPEG")
    tasks = [read_images(tmp_path, choice(loaders=count), CPU.device) for count in (0, 2)]
    assert tasks[0].shape == (3, 16, 2)
    assert fitted(tasks[0], tmp_path) == fitted(tasks[1], tmp_path)
    (tmp_path / "val" / "dog" / "0.JPEG").write_text("no picture")
    with pytest.raises(InputError, match=r"dog/0\.JPEG"):
        fitted(tasks[1], tmp_path)


def test_pictures_that_change_in_place_get_another_checksum(tmp_path):
    def checksum(shade):
        for part in ("train", "val"):
            (folder := tmp_path / part / "cat").mkdir(parents=True, exist_ok=True)
            for number in range(2):
                Image.new("L", (8, 8), shade).save(folder / f"{number}.bmp")
        return read_images(tmp_path, choice(), CPU.device).checksum

    assert checksum(0) != checksum(1) == checksum(1)


def test_a_pretrained_classifier_is_fine_tuned_from_its_weights(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    (saved := transformers.ResNetForImageClassification(config)).save_pretrained(tmp_path / "net")
    options = vision.Options(model=str(tmp_path / "net"), image_size=16, quick=True)
    task = vision.task(options, None, CPU.device)
    torch.testing.assert_close(task.network().model.resnet.state_dict(), saved.resnet.state_dict())
    result = fitted(task, tmp_path, "autongn", steps=30, batch_size=32)
    assert result["loss"] < result["first_loss"]
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "net")
    assert vision.task(options, None, CPU.device).checksum != task.checksum


def test_a_pretrained_language_model_brings_its_own_tokens(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"to": 0, "be": 1, "or": 2}, "or"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "net")
    config = transformers.GPT2Config(vocab_size=3, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "net")
    (text := tmp_path / "text").write_text("to be or " * 300)
    options = language.Options(model=str(tmp_path / "net"), context=4)
    result = fitted(language.task(options, text), tmp_path, "autongn", steps=30)
    assert result["loss"] < 0.2 * result["first_loss"]
    with pytest.raises(InputError, match="at most 8 tokens"):
        language.task(options.replace(context=9), text)
    with pytest.raises(InputError, match="Cannot load the model"):
        language.task(options.replace(model=str(tmp_path)), text)
