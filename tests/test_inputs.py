"""The inputs that are evaluated are those that the user meant, or the run stops."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, evaluate_row, exact_distances, linear_problem, tables
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from rejectbench import BadInput, Classifier, calibrate, load_data
from rejectbench.bench.data.dataset import Dataset, Split
from rejectbench.bench.data.sampling import is_ordered_by_class

BRIEF = {"attacks": "pgd:steps=1", "eps": 0}
NAMES = ["zebra", "Ant", "bee", "cat", "dog", "émeu"]


def create_byte_problem(shape=(1, 8, 8), classes=6, inputs=90):
    network, x, _ = linear_problem(shape, classes, inputs)
    pixels = (255 * x).round().byte()
    return network, pixels, network(pixels / 255).argmax(dim=1)


def save_images(root, pixels, labels, names, suffix=".png", convert=lambda image: image):
    for index, (image, label) in enumerate(zip(pixels[:, 0].numpy(), labels.tolist(), strict=True)):
        Path(root, names[label]).mkdir(parents=True, exist_ok=True)
        image_format = "TIFF" if suffix == ".tif" else "PNG"
        Image.fromarray(convert(image)).save(Path(root, names[label], f"{index:03}{suffix}"), image_format)


ENCODINGS = [lambda x: x, lambda x: x / 255, torch.Tensor.float, torch.Tensor.long, lambda x: x.double() / 255]
CONTAINERS = [lambda x: x, torch.Tensor.numpy, lambda x: x.permute(0, 2, 3, 1).numpy(), torch.Tensor.tolist]


@settings(max_examples=12)
@given(st.sampled_from(ENCODINGS), st.sampled_from(CONTAINERS))
def test_every_entry_point_converts_inputs_alike(encode, wrap):
    network, pixels, y = create_byte_problem((3, 5, 6), inputs=20)
    inputs, expected = wrap(encode(pixels)), calibrate(network, pixels / 255, coverage=0.5)
    assert calibrate(network, inputs, coverage=0.5).threshold == pytest.approx(expected.threshold)
    assert torch.equal(expected.predict(inputs), expected.predict(pixels / 255))
    assert evaluate_row(expected, inputs, y, **BRIEF).clean_accuracy_pct == 50


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.arange(40).view(4, 10), "scale is unknown"),
        (torch.arange(64).view(4, 1, 4, 4) % 17, "scale is unknown"),
        (torch.linspace(0, 255, 40).view(4, 10), "such as 255"),
        (torch.linspace(-2, 2, 40).view(4, 10), "mean="),
    ],
)
def test_unknown_scale_is_refused_everywhere(x, cause):
    model = nn.Flatten()
    for call in (
        Classifier(model).predict,
        lambda x: calibrate(model, x, coverage=0.5),
        lambda x: tables(model, x, [0] * 4),
    ):
        with pytest.raises(BadInput, match=cause):
            call(x)


@settings(max_examples=6)
@given(st.sampled_from(["npz", "sorted npz", "directory", "loader"]), st.sampled_from([".png", ".tif", ""]))
def test_equivalent_data_gives_same_verdicts(tmp_path_factory, form, suffix):
    (network, pixels, y), root = create_byte_problem(inputs=30), tmp_path_factory.mktemp("data")
    order = y.argsort() if form == "sorted npz" else torch.arange(30)
    np.savez(root / "data.npz", x=pixels[order], y=y[order])
    save_images(root / "images", pixels, y, list("012345"), suffix)
    (root / "source.py").write_text(
        "import numpy, pathlib\nfrom torch.utils.data import DataLoader\n"
        "def load():\n    x, y = numpy.load(pathlib.Path(__file__).with_name('data.npz')).values()\n"
        "    return DataLoader([{'image': a, 'label': b} for a, b in zip(x, y)], 7, shuffle=True)\n"
    )
    source = {"directory": root / "images", "loader": f"{root}/source.py:load"}.get(form, root / "data.npz")
    records = tables(network, None, None, data=source, attacks="audit:effort=0.2")["records"].query(
        "goal == 'untargeted'"
    )
    x, labels = load_data(source).test.rows(records["index"].tolist())
    assert sorted(x.flatten(1).tolist()) == sorted(pixels.flatten(1).tolist())
    assert (records.outcome == "fooled").tolist() == (exact_distances(network, x / 255, labels, "linf") < 0.01).tolist()


def test_loader_gives_what_its_sampler_and_collate_function_yield():
    Path("source.py").write_text(
        "import random, torch\nfrom torch.utils.data import *\n"
        "data = TensorDataset(torch.arange(20.0)[:, None].repeat(1, 3), torch.arange(20))\n"
        "def collate(batch):\n    x, y = default_collate(batch)\n    return (x + random.random()) / 32, y\n"
        "def load(): return DataLoader(data, 2, sampler=SubsetRandomSampler([17, 3, 8]), collate_fn=collate)\n"
    )
    first, second = (load_data("source.py:load").test for _ in range(2))
    assert first.labels.tolist() == (32 * first.x[:, 0]).long().tolist() == [3, 8, 17] and torch.equal(
        first.x, second.x
    )


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.arange(500) // 50, True),
        (np.arange(6) // 2, True),
        (np.arange(1000)[::-1], True),
        (np.tile(np.arange(200) // 20, 5), True),
        (np.r_[np.arange(100) % 2, np.zeros(800, int)], True),
        (np.r_[np.random.default_rng(0).integers(0, 5, 300), np.random.default_rng(1).integers(5, 10, 300)], True),
        (np.arange(500) % 10, False),
        *(
            (np.random.default_rng(0).integers(0, classes, count), False)
            for classes, count in ((2, 30), (10, 5000), (1000, 3000))
        ),
    ],
)
def test_class_order_is_detected(labels, expected):
    assert is_ordered_by_class(torch.from_numpy(labels.copy())) == expected


def test_sorted_file_is_sampled_by_row(project, cli, problem):
    _, x, y = problem
    order = y.argsort(stable=True)
    np.savez("sorted.npz", x=x[order], y=y[order])
    for count in (8, 20):
        assert (
            cli(f"run --data sorted.npz --models mine.py:plain --attacks pgd --samples {count} --out {count}").status
            == 0
        )
    small, large = (pd.read_csv(f"{count}/records.csv.gz") for count in (8, 20))
    assert set(small["index"]) < set(large["index"]) and large["index"].max() > 40
    assert large.label.tolist() == y[order][large["index"].tolist()].tolist() and cli("verify 20").status == 0


@given(st.integers(2, 12), st.integers(0, 100))
def test_held_out_split_is_stratified_and_independent_of_position(class_count, seed):
    labels = torch.randint(class_count, (2400,), generator=torch.Generator().manual_seed(seed))
    split = Split(torch.arange(2400)[:, None], labels)
    data = Dataset("given", split, lambda: split)
    assert sorted([*data.train.x[:, 0].tolist(), *data.held_out.x[:, 0].tolist()]) == list(range(2400))
    assert (data.held_out.labels.bincount() - labels.bincount() / 12).abs().max() < 1
    assert 0.35 < (data.held_out.x % 2).float().mean() < 0.65


@pytest.mark.parametrize(
    ("names", "kept_labels"),
    [(NAMES, range(6)), (sorted(NAMES), [0, 1, 2, 3, 5]), (list("012435"), range(6)), (list("123456"), range(6))],
    ids=["other order", "missing class", "swapped numbers", "numbers from 1"],
)
def test_contradicted_labels_need_class_names(names, kept_labels):
    network, pixels, y = create_byte_problem()
    is_kept = torch.isin(y, torch.tensor(kept_labels))
    save_images("images", pixels[is_kept], y[is_kept], names)
    with pytest.raises(BadInput, match="--class-names"):
        tables(network, None, None, data="images", **BRIEF)
    Path("names.txt").write_text("\r\n".join(names).upper() + " \r\n\r\n", encoding="utf-8-sig")
    assert evaluate_row(network, data="images", class_names="names.txt", **BRIEF).clean_accuracy_pct == 100


@pytest.mark.parametrize("error_rate", [0.2, 0.6, 1])
def test_weak_model_does_not_contradict_labels(error_rate):
    network, pixels, y = create_byte_problem()
    save_images("images", pixels, torch.where(torch.rand(90) < error_rate, torch.randint(6, (90,)), y), sorted(NAMES))
    assert evaluate_row(network, data="images", **BRIEF).inputs == 90


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x.view(-1, 5, 6, 3).permute(0, 3, 1, 2),
        lambda x: (x @ torch.eye(3)).permute(0, 3, 1, 2),
    ],
)
def test_channels_last_model_needs_layout(before):
    network, pixels, y = create_byte_problem((3, 5, 6))
    model, x = Wrapped(network, before), pixels.permute(0, 2, 3, 1)
    with pytest.raises(BadInput, match="--layout NHWC"):
        tables(model, x, y, **BRIEF)
    assert evaluate_row(model, x, y, layout="NHWC", **BRIEF).clean_accuracy_pct == 100


def test_wrong_layout_does_not_hide_wrong_labels():
    network, pixels, y = create_byte_problem((3, 5, 6))
    for index, (image, label) in enumerate(zip(pixels.permute(0, 2, 3, 1).numpy(), y.tolist(), strict=True)):
        Path("images", NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("images", NAMES[label], f"{index}.png"))
    for options, cause in (({}, "--layout"), ({"layout": "NHWC"}, "--class-names")):
        with pytest.raises(BadInput, match=cause):
            tables(Wrapped(network, lambda x: x.permute(0, 3, 1, 2)), None, None, data="images", **BRIEF | options)


@pytest.mark.parametrize(
    ("convert", "suffix", "is_decoded"),
    [
        (lambda image: image.astype("u2") * 257, ".png", True),
        (lambda image: image.astype("i4"), ".tif", True),
        (lambda image: image.astype("u2") * 4, ".png", False),
        (lambda image: image.astype("i4") * 1000, ".tif", False),
    ],
)
def test_wide_image_is_scaled_or_refused(convert, suffix, is_decoded):
    _, pixels, y = create_byte_problem(inputs=5)
    save_images("images", pixels, 0 * y, ["a"], suffix, convert)
    if is_decoded:
        assert torch.equal(load_data("images").test.x, pixels)
    else:
        with pytest.raises(BadInput, match="scale is unknown"):
            load_data("images")


def test_data_is_identified_by_content(mnist):
    _, pixels, y = create_byte_problem(inputs=12)
    save_images("mnist", pixels, y, NAMES)
    assert load_data("./mnist").builtin_name is None and load_data("builtin:mnist").builtin_name == "mnist"
    with pytest.raises(BadInput, match="names both"):
        load_data("mnist")
    np.savez("digits.npz", x=mnist.test.x[:, 0], y=mnist.test.labels)
    assert load_data("digits.npz").builtin_name == "mnist"


def test_other_file_format_is_named():
    Path("data.csv").write_text("a,label\n1,0\n")
    np.save("data.npy", np.zeros((3, 3)))
    torch.save(torch.zeros(3), "data.pt")
    for name in ("data.csv", "data.npy", "data.pt"):
        with pytest.raises(BadInput, match=r"is not an \.npz file.*numpy\.savez"):
            load_data(name)


def test_binary_pixels_stay_bytes():
    np.savez("binary.npz", x=np.eye(4, dtype=bool)[None].repeat(3, axis=0), y=[0, 1, 0])
    assert torch.equal(load_data("binary.npz").test.x[0, 0], 255 * torch.eye(4, dtype=torch.uint8))
