"""Ambiguous digits, ten labels to an image: the real Ambiguous-MNIST, or the bundled stand-in."""

import hashlib
import urllib.request
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rejectbench.bench.data.dataset import Split
from rejectbench.bench.data.named import BUNDLED
from rejectbench.errors import BadInput, one_line
from rejectbench.models.checkpoints import read_checkpoint
from rejectbench.storage import cache_folder, write_atomically

URL = "https://github.com/BlackHC/ddu_dirty_mnist/releases/download/data-v1.0.0/"
MD5 = {"amnist_samples.pt": "4f7865093b1d28e34019847fab917722", "amnist_labels.pt": "3bfc055a9f91a76d8d493e8b898c3c95"}


def load_ambiguous(source: str) -> tuple[str, Split]:
    """The set's name for tables, and its test half. `source` is "stand-in", "download" or a folder."""
    if source == "stand-in":
        with np.load(BUNDLED / "ambiguous-stand-in.npz") as arrays:
            split = Split(torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"]).long())
        return "ambiguous stand-in (model-labelled)", split
    folder = Path(source).expanduser()
    if source == "download":
        folder = cache_folder() / "data" / "AmbiguousMNIST"
        for name in MD5:
            _download(name, folder)
    elif (folder / "AmbiguousMNIST").is_dir():
        folder /= "AmbiguousMNIST"
    x, labels = (_tensor(folder / name) for name in MD5)
    fits = x.shape[1:] == (1, 28, 28) and labels.shape == (len(x), 10) and len(x) > 1
    if not (fits and x.min() >= -1e-3 and x.max() <= 1.001 and labels.min() >= 0 and labels.max() <= 9):
        raise BadInput(f"{folder} must hold N x 1 x 28 x 28 images in [0,1], and N x 10 labels from 0 to 9.")
    genuine = all(_is_intact(folder / name) for name in MD5)
    half = len(x) // 2
    name = "Ambiguous-MNIST" if genuine else "ambiguous digits from a folder (not the published files)"
    return name, Split(x[half:].float().clamp(0, 1), labels[half:].long())


def _download(name: str, folder: Path) -> None:
    if _is_intact(folder / name):
        return
    advice = f"Put {' and '.join(MD5)} from {URL} in {folder}"
    try:
        with urllib.request.urlopen(URL + name, timeout=30) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise BadInput(f"Couldn't download {name}. {advice}. ({one_line(error)})") from error
    if _md5(content) != MD5[name]:
        raise BadInput(f"The download of {name} has the wrong checksum. {advice}.")
    write_atomically(folder / name, content)


def _is_intact(path: Path) -> bool:
    return path.is_file() and _md5(path.read_bytes()) == MD5[path.name]


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _tensor(path: Path) -> Tensor:
    if not path.is_file():
        raise BadInput(
            f"No such file: {path}. --ambiguous takes stand-in, download, or a folder with {' and '.join(MD5)}."
        )
    if not isinstance(tensor := read_checkpoint(path), Tensor):
        raise BadInput(f"{path} holds a {type(tensor).__name__}; expected one tensor.")
    return tensor
