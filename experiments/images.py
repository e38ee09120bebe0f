"""Labelled images, read by torchvision, as a task for `fit`."""

import hashlib
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision.transforms import v2

from dinokit.data import InputError
from dinokit.experiments.fitting import Batch, Part, Task
from dinokit.optim.seeding import generator_at

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_VALIDATION_SHARE, _MOST_FOR_VALIDATION = 10, 5000
_SHIFT = 4
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Shape(NamedTuple):
    """What a network needs to know of square images."""

    channels: int
    size: int
    classes: int


class Choice(NamedTuple):
    """How the images are used."""

    build: Callable[[Shape], nn.Module]
    augment: bool
    train_samples: int | None
    held_out_samples: int | None
    image_size: int
    """The side to which the pictures of a folder are cut."""
    loaders: int
    """The processes that decode them."""


class Images(Task):
    """Validation samples are a fixed random part of the training set."""

    name: str
    shape: Shape

    def __init__(self, training: int, test: int, choice: Choice) -> None:
        self._choice = choice
        order = torch.randperm(training, generator=generator_at(0, "validation"))
        held = min(max(1, training // _VALIDATION_SHARE), _MOST_FOR_VALIDATION)
        self._fitting, most = order[held:][: choice.train_samples], choice.held_out_samples
        tests = torch.randperm(test, generator=generator_at(0, "test"))
        self._held = {"validation": order[:held][:most], "test": tests[:most]}
        self.examples = len(self._fitting)

    def network(self) -> nn.Module:
        return self._choice.build(self.shape)

    def training(self, batches: Iterator[tuple[Tensor, int]]) -> Iterator[Batch]:
        augment = self._choice.augment
        requests = ((self._fitting[rows], seed if augment else None) for rows, seed in batches)
        return self._load(requests, test=False)

    def held_out(self, part: Part, size: int, share: slice) -> Iterator[Batch]:
        requests = ((rows, None) for rows in self._held[part].split(size)[share])
        return self._load(requests, test=part == "test")

    def _load(self, requests: Iterator[tuple[Tensor, int | None]], test: bool) -> Iterator[Batch]:
        raise NotImplementedError


class _Arrays(Images):
    """Small images, kept on the device. Augmenting shifts and mirrors a whole batch at once."""

    def __init__(self, name: str, sets: list[Batch], choice: Choice, device: torch.device) -> None:
        super().__init__(len(sets[0][1]), len(sets[1][1]), choice)
        images, labels = sets[0]
        self.name, self.shape = name, Shape(images.size(1), images.size(2), int(labels.max()) + 1)
        digest = hashlib.sha256()
        for tensor in (*sets[0], *sets[1]):
            digest.update(tensor.contiguous().numpy().data)
        self.checksum = digest.hexdigest()
        spread, mean = torch.std_mean(images[self._fitting[:5000]].float(), (0, 2, 3), keepdim=True)
        self._mean, self._spread = mean.to(device), spread.clamp(min=1e-6).to(device)
        self._sets = [(images.to(device), labels.to(device)) for images, labels in sets]

    def _load(self, requests: Iterator[tuple[Tensor, int | None]], test: bool) -> Iterator[Batch]:
        images, labels = self._sets[test]
        for rows, seed in requests:
            batch = images.index_select(0, rows := rows.to(images.device))
            batch = batch if seed is None else shifted(batch, generator_at(seed, "augment"))
            yield batch.float().sub_(self._mean).div_(self._spread), labels[rows]


def shifted(images: Tensor, generator: torch.Generator) -> Tensor:
    """Move each image by up to 4 pixels each way, fill with black, and mirror every other one."""
    count, size = len(images), images.shape[-1]
    starts = torch.randint(2 * _SHIFT + 1, (2, count), generator=generator).to(images.device)
    mirrored = torch.rand(count, 1, 1, 1, generator=generator).to(images.device) < 0.5
    windows = nn.functional.pad(images, [_SHIFT] * 4).unfold(2, size, 1).unfold(3, size, 1)
    moved = windows[torch.arange(count, device=images.device), :, starts[0], starts[1]]
    return torch.where(mirrored, moved.flip(-1), moved)


class _Folders(Images):
    """Pictures of any size in `train/CLASS/` and `val/CLASS/`, with ImageNet's usual crops."""

    def __init__(self, root: Path, choice: Choice) -> None:
        self._sets = [_Pictures(root / part, choice.image_size) for part in ("train", "val")]
        training, test = (pictures.folder for pictures in self._sets)
        if training.classes != test.classes:
            raise InputError(f"train and val in {root} have other classes. Give both the same.")
        super().__init__(len(training), len(test), choice)
        self.name, self.shape = root.name, Shape(3, choice.image_size, len(training.classes))
        digest = hashlib.sha256()
        for file, _ in (*training.samples, *test.samples):
            content = hashlib.sha256(Path(file).read_bytes()).digest()
            digest.update(repr(file[len(str(root)) :]).encode() + content)
        self.checksum = digest.hexdigest()

    def _load(self, requests: Iterator[tuple[Tensor, int | None]], test: bool) -> Iterator[Batch]:
        pictures, workers = self._sets[test], self._choice.loaders
        # Or each loader would import torch anew, which takes seconds.
        multiprocessing.set_forkserver_preload([__name__])
        for batch in DataLoader(pictures, None, sampler=requests, num_workers=workers):
            if isinstance(batch, str):
                raise InputError(batch)
            yield batch


class _Pictures(Dataset):
    """Gives a whole batch for its indices and its seed, or else a message."""

    def __init__(self, root: Path, size: int) -> None:
        self.folder = datasets.ImageFolder(root)
        last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**_IMAGENET)]
        self._plain = v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *last])
        self._random = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), *last])

    def __getitem__(self, request: tuple[Tensor, int | None]) -> Batch | str:
        rows, seed = request
        change, images, labels = self._plain if seed is None else self._random, [], []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            for row in rows.tolist():
                try:
                    picture, label = self.folder[row]
                except OSError as error:
                    return f"Cannot read {self.folder.samples[row][0]}: {error}. Replace it."
                images.append(change(picture))
                labels.append(label)
        return torch.stack(images), torch.tensor(labels)


def digits(choice: Choice, device: torch.device) -> Images:
    """Return the 1797 digits of 8 by 8 pixels that come with scikit-learn."""
    from sklearn.datasets import load_digits

    found = load_digits()
    images, labels = torch.tensor(found.images, dtype=torch.uint8), torch.tensor(found.target)
    sets = list(zip(images[:, None].split(1500), labels.split(1500), strict=True))
    return _Arrays("digits", sets, choice, device)


def read_images(root: Path, choice: Choice, device: torch.device) -> Images:
    """Read whichever of Fashion-MNIST, CIFAR-10, CIFAR-100 or ImageNet's layout a folder holds."""
    loaders: dict[str, Any] = {
        "FashionMNIST": datasets.FashionMNIST,
        datasets.CIFAR10.base_folder: datasets.CIFAR10,
        datasets.CIFAR100.base_folder: datasets.CIFAR100,
    }
    found = [path for path in (root, *map(root.joinpath, loaders)) if path.name in loaders]
    if len(found := [path for path in found if path.is_dir()]) > 1:
        raise InputError(f"{root} holds several datasets. Give one of them, such as {found[0]}.")
    try:
        if found:
            loader = loaders[found[0].name]
            return _Arrays(loader.__name__, _sets(loader, found[0].parent), choice, device)
        if (root / "train").is_dir() and (root / "val").is_dir():
            return _Folders(root, choice)
        if files := sorted(root.glob("*-ubyte*")):
            return _Arrays("FashionMNIST", _loose_files(files), choice, device)
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError, EOFError, AssertionError, KeyError) as error:
        cause = str(error).partition(" You can use download")[0].rstrip(".")
        raise InputError(f"Cannot read the images in {root}: {cause}. Get them again.") from None
    raise InputError(
        f"{root} holds no images that can be read. Give --data a folder with Fashion-MNIST's four "
        "files, with cifar-10-batches-py or cifar-100-python, or with train/CLASS and val/CLASS."
    )


def _sets(loader: Any, root: Path) -> list[Batch]:
    """torchvision opens CIFAR's files only if they have the published checksums."""
    sets = []
    for train in (True, False):
        found = loader(root, train=train)
        images, labels = torch.as_tensor(found.data), torch.as_tensor(found.targets)
        if len(images) != len(labels) or len(labels) < 2:
            raise ValueError(f"there are {len(images)} images and {len(labels)} labels")
        sets.append((images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2), labels))
    return sets


def _loose_files(files: list[Path]) -> list[Batch]:
    """Lay out Fashion-MNIST's files, packed or not, as torchvision wants them."""
    with tempfile.TemporaryDirectory() as name:
        (raw := Path(name, "FashionMNIST", "raw")).mkdir(parents=True)
        for file in files:
            if file.suffix != ".gz":
                (raw / file.name).symlink_to(file.resolve())
            elif file.with_suffix("") not in files:
                datasets.utils.extract_archive(file, raw)
        return _sets(datasets.FashionMNIST, Path(name))
