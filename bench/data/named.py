"""The data sets known by name. MNIST and Fashion-MNIST's test split ship with the package."""

__lazy_modules__ = ["torchvision"]

import contextlib
import gzip
import hashlib
import math
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from rejectbench.bench.data.dataset import Dataset, Split, create_split
from rejectbench.errors import BadInput, one_line
from rejectbench.models.inputs import check_size, to_float_inputs
from rejectbench.storage import cache_folder

BUNDLED = Path(__file__).with_name("bundled")
TORCHVISION_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "kmnist": "KMNIST", "cifar10": "CIFAR10"}
_CIFAR_FOLDER = "cifar-10-batches-py"


def named_dataset(name: str) -> Dataset:
    if name == "cifar10":
        return _cifar(cache_folder() / "data", download=True)
    return Dataset(name, _named_split(name, "t10k"), lambda: _named_split(name, "train"), 10, builtin_name=name)


def dataset_in(folder: Path) -> Dataset | None:
    """The IDX or CIFAR-10 files that `folder` holds, directly or where torchvision puts them."""
    for root in (folder, folder.resolve().parent if folder.name == _CIFAR_FOLDER else folder):
        if (root / _CIFAR_FOLDER).is_dir():
            return _cifar(root, download=False)
    places = [folder, folder / "raw", *(folder / name / "raw" for name in TORCHVISION_NAMES.values())]
    found = [place for place in places if _idx_file(place, "t10k", "images")]
    if len(found) > 1:
        raise BadInput(f"{folder} holds several data sets. Give one of: {', '.join(map(str, found))}")
    if not found:
        return None
    place, test = found[0], _idx_split(found[0], "t10k")
    load_training = (lambda: _idx_split(place, "train")) if _idx_file(place, "train", "images") else None
    return Dataset(folder.resolve().name, test, load_training)


def identify_builtin(dataset: Dataset) -> Dataset:
    """Return the bundled MNIST if `dataset` has its content, else `dataset`."""
    if dataset.builtin_name or dataset.test.x.shape != (10_000, 1, 28, 28):
        return dataset
    mnist = named_dataset("mnist")
    is_mnist = _has_equal_content(dataset.test, mnist.test) and (
        not dataset.can_train or _has_equal_content(dataset.full_training_split, mnist.full_training_split)
    )
    return mnist if is_mnist else dataset


def _has_equal_content(first: Split, second: Split) -> bool:
    return torch.equal(first.labels, second.labels) and all(
        torch.allclose(to_float_inputs(part), to_float_inputs(other), rtol=0, atol=1e-6)
        for part, other in zip(first.x.split(1000), second.x.split(1000), strict=True)
    )


def _named_split(name: str, part: str) -> Split:
    place = Path(TORCHVISION_NAMES[name], "raw")
    if _idx_file(BUNDLED / place, part, "images"):
        _verify_bundled(place, part)
        return _idx_split(BUNDLED / place, part)
    root = cache_folder() / "data"
    if not (_idx_file(root / place, part, "images") and _idx_file(root / place, part, "labels")):
        _from_torchvision(name, root, True, f"Put its four IDX files (*-ubyte.gz) in {root / place}")
    return _idx_split(root / place, part)


def _verify_bundled(place: Path, part: str) -> None:
    for line in (BUNDLED / "checksums.sha256").read_text().splitlines():
        digest, name = line.split()
        is_wanted = name.startswith(f"{place.as_posix()}/{part}")
        if is_wanted and hashlib.sha256((BUNDLED / name).read_bytes()).hexdigest() != digest:
            raise BadInput(f"{BUNDLED / name} is damaged. Reinstall rejectbench.")


def _cifar(root: Path, download: bool) -> Dataset:
    def split(train: bool) -> Split:
        # torchvision checks each batch's MD5 before it unpickles it.
        advice = f"Unpack the original cifar-10-python.tar.gz in {root}"
        loaded = _from_torchvision("cifar10", root, download, advice, train)
        return create_split(loaded.data, loaded.targets, "CIFAR-10")

    return Dataset("cifar10", split(False), lambda: split(True), 10, builtin_name="cifar10")


def _from_torchvision(name: str, root: Path, download: bool, advice: str, train: bool = False) -> Any:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return getattr(torchvision.datasets, TORCHVISION_NAMES[name])(root, train=train, download=download)
    except (OSError, RuntimeError) as error:
        raise BadInput(f"Couldn't get {name}. {advice}, and run again. ({one_line(error)[:160]})") from error


def _idx_file(folder: Path, part: str, kind: str) -> Path | None:
    return next((path for path in sorted(folder.glob(f"{part}-{kind}?idx?-ubyte*")) if path.is_file()), None)


def _idx_split(folder: Path, part: str) -> Split:
    images, labels = _idx_file(folder, part, "images"), _idx_file(folder, part, "labels")
    if images is None or labels is None:
        raise BadInput(f"{folder} needs both {part}-images-idx3-ubyte and {part}-labels-idx1-ubyte.")
    return create_split(_read_idx(images), _read_idx(labels), str(images))


def _read_idx(path: Path) -> torch.Tensor:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if magic[:3] != b"\0\0\x08":
                raise ValueError("it is not an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            check_size(math.prod(shape), str(path))
            return torch.from_numpy(np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape).copy())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise BadInput(f"Can't read {path}: {error}") from error
