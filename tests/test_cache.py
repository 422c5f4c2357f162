"""A changed model, attack or recipe never gets a cached result, and an edit that changes nothing costs nothing."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, edit_file, evaluate_row, linear_problem, list_uncached_jobs
from hypothesis import given, settings
from hypothesis import strategies as st

from rejectbench import Classifier

OPTIONS = {"attacks": "pgd:steps=1", "cache": True}
# Each expression gives the number in `value.txt`, in `late.py` and in the environment.
SETTING_SOURCES = [
    "NAMESPACE.value",
    "SERIES.iloc[0]",
    "SLOTS.value",
    "float(Path('value.txt').read_text())",
    "__import__('late').VALUE",
    "float(os.environ['VALUE'])",
    "float(Path('value.txt').read_text()) if (scores.abs() > 3.5).any() else 0.0",
]
MODEL_SOURCE = """
import argparse, os, mine, pandas
from pathlib import Path
from rejectbench import Classifier
class Slots: __slots__ = ("value",)
NAMESPACE, SLOTS = argparse.Namespace(value=float(os.environ["VALUE"])), Slots()
SLOTS.value, SERIES = NAMESPACE.value, pandas.Series([NAMESPACE.value])
def build(): return Classifier(mine.plain(), 0.0, lambda scores: scores.amax(dim=1) - (%s))
"""


@pytest.mark.parametrize("expression", SETTING_SOURCES)
def test_changed_setting_is_never_served_from_cache(project, problem, expression, monkeypatch):
    network, x, _ = problem
    Path("model.py").write_text(MODEL_SOURCE % expression)
    for value in (1.5, 2.5):
        Path("value.txt").write_text(str(value))
        Path("late.py").write_text(f"VALUE = {value}")
        monkeypatch.setenv("VALUE", str(value))
        expected = 100 * float((network(x).amax(dim=1) >= value).float().mean())
        assert evaluate_row("model.py:build", data="tiny.npz", **OPTIONS).coverage_pct == pytest.approx(expected)


@settings(max_examples=5)
@given(st.lists(st.floats(1, 3), min_size=2, max_size=2))
def test_live_model_is_recomputed(values):
    (network, x, y), setting = linear_problem(), pd.Series([0.0])
    classifier = Classifier(network, 0.0, lambda scores: scores.amax(dim=1) - setting.iloc[0])
    for setting.iloc[0] in values:
        expected = 100 * float((classifier.predict(x) >= 0).float().mean())
        assert evaluate_row(classifier, x, y, **OPTIONS).coverage_pct == pytest.approx(expected)
    assert not Path(".cache").exists()


def test_edited_file_is_imported_again(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    importlib.import_module("mine")
    edit_file("mine.py", "= 0.5", "= 1e9")
    assert evaluate_row("mine.py:build", data="tiny.npz", **OPTIONS).coverage_pct == 0


def test_files_of_one_name_are_two_models(project, cli):
    for directory, sign in (("old", 1), ("new", -1)):
        Path(directory).mkdir()
        Path(directory, "layers.py").write_text(
            f"import torch\nclass Sign(torch.nn.Module):\n    def forward(self, x): return {sign} * x\n"
        )
        Path(directory, "model.py").write_text(
            "import layers, mine, torch\ndef build(): return torch.nn.Sequential(mine.plain(), layers.Sign())\n"
        )
    command = "run --data tiny.npz --models old/model.py:build new/model.py:build --attacks pgd:steps=1 --out out"
    assert cli(command).status == 0
    assert pd.read_csv("out/accuracy.csv").set_index("model").right.to_dict() == {
        "new/model.py:build": 0,
        "old/model.py:build": 64,
    }
    edit_file("new/model.py", "def build(): return", "def build():\n    import layers\n    return")
    assert "imported inside a function" in cli(command).err


def test_factories_that_share_one_network_are_refused(project, cli):
    Path("shared.py").write_text(
        "import mine\nNETWORK = mine.plain()\ndef first(): return NETWORK\n"
        "def second():\n    NETWORK[1].weight.data *= -1\n    return NETWORK\n"
    )
    result = cli("check shared.py:first shared.py:second --data tiny.npz")
    assert result.status == 2 and "changed when a later model was built" in result.err


RECIPE_SOURCE = """
import json, pathlib, torch
from rejectbench import *
def create_network(shape, classes): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))
def compute_loss(network, x, labels, progress):
    settings = json.loads(pathlib.Path("settings.json").read_text())
    return torch.nn.functional.cross_entropy(network(x), labels, label_smoothing=%s)
register_model(ModelSpec("linear", create_network, compute_loss, Recipe(epochs=4), lambda net: Classifier(net, -9)))
"""


@pytest.mark.parametrize("expression", ["settings[0]", "settings[0] if 0.4 < progress < 0.6 else 0"])
def test_weights_are_retrained_when_loss_changes(problem, cli, expression):
    _, x, y = problem
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    Path("settings.json").write_text("[0.1]")
    Path("plugin.py").write_text(RECIPE_SOURCE % expression)
    command = "run --data data.npz --plugin plugin.py --models linear --attacks pgd:steps=1"
    assert cli(command).status == 0 and not list_uncached_jobs(cli, command)
    if "progress" not in expression:
        edit_file("plugin.py", "compute_loss", "renamed_loss")
        edit_file("plugin.py", "-9", "-8")
        assert not any("train" in job for job in list_uncached_jobs(cli, command))
    Path("settings.json").write_text("[0.2]")
    assert "train linear" in list_uncached_jobs(cli, command)[0]


@pytest.mark.parametrize("condition", ["next(STEPS) % 10**6 > LIMIT", "random.random() * 10**6 < LIMIT"])
def test_weights_are_retrained_when_untaken_branch_changes(problem, cli, condition):
    _, x, y = problem
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    Path("settings.json").write_text("[0.1]")
    header = "import itertools, random\nSTEPS, LIMIT = itertools.count(), 100\n"
    Path("plugin.py").write_text(header + RECIPE_SOURCE % f"0.1 if {condition} else 0")
    command = "run --data data.npz --plugin plugin.py --models linear --attacks pgd:steps=1"
    assert cli(command).status == 0 and not list_uncached_jobs(cli, command)
    edit_file("plugin.py", "100", "200")
    assert "train linear" in list_uncached_jobs(cli, command)[0]


def test_plugin_attack_is_not_cached(project, cli):
    Path("plugin.py").write_text(
        "from rejectbench import *\nregister_attack('noop', lambda model, x, goal: x + 0 * model(x).sum())\n"
    )
    command = "run --data tiny.npz --plugin plugin.py --models mine.py:build --attacks noop pgd:steps=1"
    assert cli(command).status == 0 and [job.split()[2] for job in list_uncached_jobs(cli, command)] == ["noop"]


def test_unwritable_cache_stops_nothing(problem, cli, monkeypatch):
    _, x, y = problem
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    monkeypatch.setenv("REJECTBENCH_CACHE", "data.npz/cache")
    result = cli("train cnn --data data.npz")
    assert result.status == 0 and "Can't write to the cache" in result.err


def test_refactoring_invalidates_nothing(cli):
    """A copy of the package, with a renamed function and a reworded message, reuses this one's weights and jobs."""
    command = "run --models rbf-ml@98 --attacks pgd:steps=1 --samples 2"
    assert cli(command).status == 0
    shutil.copytree(ROOT / "src" / "rejectbench", "copy/rejectbench", ignore=shutil.ignore_patterns("__pycache__"))
    for path in Path("copy/rejectbench/models").glob("*.py"):
        path.write_text(path.read_text().replace("convnet", "create_features").replace("metric_learning", "hinge"))
    edit_file("copy/rejectbench/attacks/base.py", "Can't read the setting", "Invalid setting")
    arguments = [sys.executable, "-m", "rejectbench", *command.split(), "--dry-run"]
    output = subprocess.check_output(arguments, env=os.environ | {"PYTHONPATH": str(Path("copy").resolve())}, text=True)
    assert "1 jobs, 1 cached" in output
