"""Output directories lose nothing, and the files of release 0.1.0 open whole."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, csv_files, exact_distances, executor, tables, untargeted
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rejectbench import BadInput, evaluate
from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.quantization import find_quantized_examples
from rejectbench.bench.report.stored import read_run
from rejectbench.models.training import train
from rejectbench.output_directory import get_committed_path, open_transaction

RUN = "run --data tiny.npz --models mine.py:build --attacks pgd --eps 0.03 --samples 6"
NAMES = ("a", "b", "sub/c")


def write_version(directory, content):
    with open_transaction(directory, lambda _: NAMES) as transaction:
        for name in NAMES:
            transaction.write_file(name, content)


def read_versions(directory):
    return {get_committed_path(directory, name).read_bytes() for name in NAMES}


@given(st.sampled_from(["write_bytes", "rename", "replace"]), st.integers(0, 2))
def test_interrupted_write_leaves_one_whole_version(tmp_path_factory, method_name, call_index):
    directory, original, calls = tmp_path_factory.mktemp("out"), getattr(Path, method_name), []
    write_version(directory, b"old")

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) > call_index or method_name == "rename":
            raise KeyboardInterrupt
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, method_name, fail_once)
        write_version(directory, b"new")
    assert read_versions(directory) == {b"new" if method_name == "replace" else b"old"}
    write_version(directory, b"next")
    assert {(directory / name).read_bytes() for name in NAMES} == read_versions(directory) == {b"next"}


def test_concurrent_writers_do_not_mix(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: write_version(tmp_path, bytes([index])), range(12)))
    assert len(read_versions(tmp_path)) == 1


def test_export_replaces_only_its_own_files(project, cli):
    cli(f"{RUN} --out out")
    assert cli("verify out --png images").status == cli("verify out --png images").status == 0
    edited = min(Path("images").glob("*.png"))
    Image.new("L", (2, 2)).save(edited)
    result = cli("verify out --png images")
    assert result.status == 2 and edited.name in result.err and Image.open(edited).size == (2, 2)


def test_train_refuses_users_file_before_training(cli, monkeypatch):
    monkeypatch.setattr("rejectbench.bench.harness.zoo.train", None)
    Path("weights").mkdir()
    Path("weights/lock.json").write_text("{}")
    assert "lock.json exists" in cli("train rbf-ml --retrain --out weights").err


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_quantized_example_is_found_where_one_exists(problem, norm):
    network, x, _ = problem
    x = (255 * x).round() / 255
    y, eps = network(x).argmax(dim=1), {"linf": 2.6 / 255, "l2": 0.08}[norm]
    model, goal = executor(network, x), untargeted(y, norm, eps)
    adv_inputs = ATTACKS["audit"](model, x, goal).points
    quantized = find_quantized_examples(model, x, adv_inputs, goal) / 255
    exists = exact_distances(network, x, y, norm) < {"linf": 2 / 255, "l2": 0.95 * eps}[norm]
    assert goal.ball.distance(quantized, x).max() <= eps + 1e-6
    assert exists.sum() > 10 and (network(quantized).argmax(dim=1) != y)[exists].all()


def test_evaluate_stores_inputs_only_on_request(problem):
    tables(*problem, out="out", evidence=True, attacks="pgd")
    assert list(Path("out").rglob("*.safetensors"))
    tables(*problem, out="out", attacks="pgd", cache=True)
    assert not list(Path().rglob("*.safetensors")) and not Path(".cache").exists()


def test_cache_may_be_inside_output_directory(project, cli, monkeypatch):
    monkeypatch.setenv("REJECTBENCH_CACHE", "out/cache")
    assert cli(f"{RUN} --out out").status == cli(f"{RUN} --out out").status == 0


def test_verify_uses_retrained_weights(cli, monkeypatch):
    def train_briefly(spec, x, labels, *arguments):
        return train(spec, x[:256], labels[:256], 10)

    monkeypatch.setattr("rejectbench.bench.harness.zoo.train", train_briefly)
    assert cli("run --models cnn --retrain --attacks pgd --samples 2 --workers 1 --out out").status == 0
    monkeypatch.setattr("rejectbench.bench.harness.zoo.train", None)
    assert cli("verify out").status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": "cnn", "attacks": []}, "names no attack"),
        ({"model": {"a": "cnn-noise*"}}, "matches 2 models"),
        ({"model": "cnn", "evidence": True}, "needs out"),
    ],
)
def test_unclear_argument_is_refused(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        evaluate(**arguments)


@pytest.fixture
def released_files():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1", ".", dirs_exist_ok=True)


def test_format_1_results_open_whole(released_files, cli):
    expected = {name: content for name, content in csv_files("user").items() if name != "leaderboard.csv"}
    leaderboard = pd.read_csv("user/leaderboard.csv")
    assert cli("report user").status == 0 and read_run(Path("user")).manifest["format"] == 1
    for name, content in expected.items():
        if name.endswith(".csv"):
            pd.testing.assert_frame_equal(pd.read_csv(Path("user", name)), pd.read_csv(io.BytesIO(content)), atol=2e-4)
        else:
            assert Path("user", name).read_bytes() == content
    pd.testing.assert_frame_equal(pd.read_csv("user/leaderboard.csv")[list(leaderboard)], leaderboard)


def test_format_1_evidence_and_weights_verify(released_files, cli):
    result = cli("verify user")
    assert result.status == 0 and not result.out.startswith("0 of")
    result = cli("verify pretrained")
    assert result.status == 1 and "weights changed" in result.out and "rbf-ml@98" in result.out


def test_format_1_run_compares_with_new_run(released_files, cli):
    data = dict(np.load("data.npz"))
    options = "--models mine.py:build mine.py:build@cov80 --attacks audit pgd:steps=20 ddn fgsm --eps 20/255"
    # Format 1 took the first inputs of this sorted file, so the new run gets just those.
    np.savez("first.npz", **data | {key: data[key][:12] for key in ("x_test", "y_test")})
    assert cli(f"run --data first.npz {options} --samples 12 --out new").status == 0
    result = cli("compare user new")
    # The operating point moves with the held-out split; the model without one is unchanged.
    assert result.status != 2 and "another version" in result.out and "| mine.py:build | robust" not in result.out
