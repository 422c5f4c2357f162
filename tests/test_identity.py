"""Declared versions, checked by behavior."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from golden import GOLDEN_PATH, compute_attack_result, compute_training_result, has_same_values, list_pretrained_specs
from torch import nn

from rejectbench import BadInput, Recipe, load, load_weights
from rejectbench.attacks.base import ATTACKS
from rejectbench.models import pretrained
from rejectbench.models.networks import convnet
from rejectbench.models.spec import MODELS

GOLDEN = json.loads(GOLDEN_PATH.read_text())
HINT = "Its results changed. Increase its version, and run: python tests/golden.py"


@pytest.mark.parametrize("name", [name for name in ATTACKS.names() if ATTACKS[name].version])
def test_attack_version_changes_with_its_results(name):
    actual, expected = compute_attack_result(name), GOLDEN["attacks"][name]
    assert actual["version"] == expected["version"], "Run: python tests/golden.py"
    assert has_same_values(name, actual, expected), HINT


@pytest.mark.parametrize(
    "spec", [spec for spec in list_pretrained_specs() if spec.name in GOLDEN["training"]], ids=lambda spec: spec.name
)
def test_recipe_version_changes_with_its_training(spec):
    actual, expected = compute_training_result(spec), GOLDEN["training"][spec.name]
    assert actual["version"] == expected["version"], "Run: python tests/golden.py"
    assert has_same_values(spec.name, actual, expected), HINT


@pytest.fixture
def weights_directory(monkeypatch):
    directory = Path("weights").resolve()
    directory.mkdir()
    for name in ("lock.json", "cnn.safetensors", "rbf-ml.safetensors"):
        shutil.copy(pretrained.PRETRAINED_DIRECTORY / name, directory)
    monkeypatch.setattr(pretrained, "PRETRAINED_DIRECTORY", directory)
    return directory


def create_tanh_network(shape, class_count):
    return nn.Sequential(*(nn.Tanh() if isinstance(layer, nn.ReLU) else layer for layer in convnet(shape, class_count)))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("cnn", {"recipe": Recipe(epochs=9)}, "from {'epochs': 8} to {'epochs': 9}"),
        ("cnn", {"version": 2}, "version changed from 1 to 2"),
        ("cnn", {"network": create_tanh_network}, "outputs changed"),
        ("cnn", {"network": lambda shape, class_count: convnet(shape, 11)}, "layers changed"),
        ("rbf-ml", {"loss": partial(MODELS["rbf-ml"].loss, margin=500)}, "from [550] to [500]"),
    ],
)
def test_changed_recipe_names_command(mnist, name, change, cause):
    with pytest.raises(BadInput, match=f"rejectbench train {name} --retrain --out") as error:
        pretrained.load_pretrained_network(dataclasses.replace(MODELS[name], **change), mnist)
    assert cause in str(error.value)


def test_named_command_repairs_changed_weights(weights_directory, cli, monkeypatch):
    (weights_directory / "cnn.safetensors").write_bytes(b"damaged")
    result = cli("check cnn-screened")
    assert result.status == 2 and "cnn.safetensors changed" in result.err
    monkeypatch.setitem(MODELS._entries, "cnn", dataclasses.replace(MODELS["cnn"], recipe=Recipe(epochs=0)))
    assert cli(result.err.partition("run: rejectbench ")[2]).status == 0
    expected = load_weights(convnet((1, 28, 28), 10), weights_directory / "cnn.safetensors")
    assert torch.equal(load("cnn").network[0].weight, expected[0].weight) and load("rbf-ml").threshold is None
