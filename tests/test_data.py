"""Data as people have it. Downloads come from a server on loopback."""

import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from rejectbench import BadInput, load_data
from rejectbench.bench.data import ambiguous
from rejectbench.models import inputs

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 6, 7), dtype=np.uint8)
LABELS = np.arange(24) % 3


def assert_is_the_data(split):
    pixels = split.x / 255 if split.x.dtype == torch.uint8 else split.x
    torch.testing.assert_close(pixels, torch.tensor(IMAGES)[:, None] / 255)
    assert split.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": IMAGES, "y": LABELS},
        {"X": IMAGES[:, None] / 255, "Y": LABELS[:, None].astype(float)},
        {"images": IMAGES[..., None].astype(">f4"), "labels": np.eye(3)[LABELS]},
        {
            "x_train": IMAGES[::-1],
            "y_train": LABELS,
            "x_test": IMAGES.astype(np.uint16),
            "y_test": LABELS.astype(np.uint8),
        },
        {"val_images": IMAGES[:2], "val_labels": LABELS[:2], "test_images": IMAGES, "test_labels": LABELS[:, None]},
        {"arr_0": np.asfortranarray(IMAGES), "arr_1": LABELS},
    ],
)
def test_npz_files(arrays):
    np.savez("data.npz", **arrays)
    assert_is_the_data(load_data("data.npz").test)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": IMAGES, "y": LABELS[1:]}, "24 inputs but 23 labels"),
        ({"x": IMAGES / 127.5 - 1, "y": LABELS}, "range from -1"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "NaN"),
        ({"x": np.zeros((24, 3, 5, 3)), "y": LABELS}, "NCHW or NHWC"),
        ({"x": IMAGES, "y": np.ones((24, 3))}, "one-hot"),
        ({"x": IMAGES, "y": LABELS - 1}, "whole numbers from 0"),
        ({"x": IMAGES, "y": LABELS.astype(str)}, "expected numbers"),
        ({"x": IMAGES, "images": IMAGES, "y": LABELS}, "both"),
        ({"pictures": IMAGES}, "has pictures"),
        ({"x": np.array([{}], dtype=object), "y": [0]}, "plain arrays"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "one input or more"),
    ],
)
def test_a_bad_npz_names_its_cause(arrays, cause):
    np.savez("data.npz", **arrays)
    with pytest.raises(BadInput, match=cause):
        load_data("data.npz")


def test_too_much_data_is_refused_before_it_is_read(monkeypatch):
    with zipfile.ZipFile("big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(5000))
    monkeypatch.setattr(inputs, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match="the limit is"):
        load_data("big.npz")


def save_folder(root, names=("ant", "bee", "cat"), mode="L"):
    for number, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Path(root, names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert(mode).save(
            Path(root, names[label], f"{number:02}.{'PNG' if number % 2 else 'png'}")
        )


@pytest.mark.parametrize("mode", ["L", "LA", "P"])
def test_a_folder_gives_its_classes_in_turn(mode):
    save_folder("pets", mode=mode)
    Path("pets/.ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "ant/._00.png", "ant/Thumbs.db", "notes.txt"):
        Path("pets", stray).write_text("not an image")
    assert_is_the_data(load_data("pets").test)


def test_folders_with_splits_numbers_and_colour():
    save_folder("set/train", ("0", "2", "10"), "RGBA")
    save_folder("set/test", ("0", "2", "10"))
    data = load_data("set")
    assert data.shape == (3, 6, 7) and data.test.labels[:3].tolist() == [0, 2, 10]
    assert len(data.train.x) == 22 and len(data.held_out.x) == 2


def test_a_bad_image_is_named():
    save_folder("pets")
    Image.new("L", (9, 9)).save("pets/cat/large.png")
    with pytest.raises(BadInput, match=r"large\.png is 9x9"):
        load_data("pets")
    Path("pets/cat/large.png").write_text("<html>")
    with pytest.raises(BadInput, match=r"large\.png"):
        load_data("pets")


@pytest.mark.parametrize(
    "result", ["x, y", "TensorDataset(x, y)", "DataLoader(TensorDataset(x, y), shuffle=True)", "(x[:9], y[:9]), (x, y)"]
)
def test_a_factory(result):
    np.savez("raw.npz", x=IMAGES, y=LABELS)
    Path("source.py").write_text(
        "import numpy, torch\nfrom torch.utils.data import *\n"
        f"def get():\n    x, y = map(torch.tensor, numpy.load('raw.npz').values())\n    return {result}\n"
    )
    assert_is_the_data(load_data("source.py:get").test)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the URL at which it is served."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{running.server_port}/"
        running.shutdown()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_a_named_set_downloads_or_says_where_to_put_it(server, monkeypatch):
    folder, url = server
    monkeypatch.setattr(torchvision.datasets.KMNIST, "mirrors", [url])
    with pytest.raises(BadInput, match=r"Put its four IDX files .*KMNIST.raw"):
        load_data("kmnist")
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS.astype(np.uint8))):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(torchvision.datasets.KMNIST, "resources", [(path.name, md5(path)) for path in folder.iterdir()])
    assert_is_the_data(load_data("KMNIST").test)
    assert_is_the_data(load_data(folder).test)


def test_cifar_loads_only_files_with_the_known_checksums(monkeypatch):
    folder = Path("cifar/cifar-10-batches-py")
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    (folder / "batch").write_bytes(pickle.dumps({"data": pixels, "labels": [3, 1, 4, 1], "label_names": []}))
    with pytest.raises(BadInput, match="Unpack the original"):
        load_data("cifar")
    known = [["batch", md5(folder / "batch")]]
    for name, value in (
        ("train_list", known),
        ("test_list", known),
        ("meta", {"filename": "batch", "key": "label_names", "md5": known[0][1]}),
    ):
        monkeypatch.setattr(torchvision.datasets.CIFAR10, name, value)
    assert load_data("cifar").test.x.flatten(1).tolist() == pixels.tolist()


def test_ambiguous_mnist_downloads_with_checksums(server, monkeypatch):
    folder, url = server
    x, labels = torch.rand(8, 1, 28, 28), torch.randint(10, (8, 10))
    torch.save(x, folder / "amnist_samples.pt")
    torch.save(labels, folder / "amnist_labels.pt")
    monkeypatch.setattr(ambiguous, "URL", url)
    with pytest.raises(BadInput, match="wrong checksum"):
        ambiguous.load_ambiguous("download")
    assert not list(Path(".cache").rglob("*.pt"))
    assert "not the published files" in ambiguous.load_ambiguous(str(folder))[0]
    monkeypatch.setattr(ambiguous, "MD5", {name: md5(folder / name) for name in ambiguous.MD5})
    name, split = ambiguous.load_ambiguous("download")
    assert name == "Ambiguous-MNIST" and torch.equal(split.x, x[4:]) and torch.equal(split.labels, labels[4:])


def test_the_stand_in_says_what_it_is():
    name, split = ambiguous.load_ambiguous("stand-in")
    assert "model-labelled" in name and split.labels.shape == (2000, 10)
    assert (split.labels != split.labels[:, :1]).any(dim=1).float().mean() > 0.5
