"""The command line, as a user meets it."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import ROOT, csv_files, edit_file, list_uncached_jobs

from rejectbench.bench.harness import scoring
from rejectbench.bench.report.stored import read_run

RUN = "run --data tiny.npz --models mine.py:build --attacks audit --eps 0.015"


@pytest.mark.skipif(not hasattr(sys, "get_lazy_imports"), reason="needs lazy imports")
def test_help_doesnt_import_torch():
    script = (
        "import sys\nfrom rejectbench.bench.cli import main\n"
        "try: main(['run', '--help'])\nfinally: assert 'torch' not in sys.modules"
    )
    assert (
        "--samples" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --models rbf-lm", "Did you mean 'rbf-ml'"),
        ("run --attacks fsgm", "Did you mean 'fgsm'"),
        ("run --attacks pgd:step=3", "Did you mean 'steps'"),
        ("run --attacks pgd:colour=3", "The settings are: step_size, steps."),
        ("run --layout CHW", "NCHW or NHWC"),
        ("run --class-names gone.txt", "Can't read --class-names"),
        ("run --attacks pgd:steps=-3", "steps=-3"),
        ("run --attacks foolbox:LinfPDG", "Did you mean 'LinfPGD'"),
        ("run --data mnsit", "Did you mean 'mnist'"),
        ("run --data gone.npz", "No such file"),
        ("run --models gone.py:build", "No such file"),
        ("run --models mine.py:biuld", "Did you mean 'build'"),
        ("run --models mine.py", "mine.py:build"),
        ("run --models mine.py:build", "fails on inputs of shape [1, 28, 28]"),
        ("run --models cnn@101", "operating point"),
        ("run --models cnn@99.99", "reaches only"),
        ("run --models cnn --data tiny.npz", "no training split"),
        ("run --samples 0", "1 or more"),
        ("run --samples many", "--samples"),
        ("run --eps 0.1 -1", "from 0"),
        ("run --eps 8", "8/255"),
        ("run --device cuda:99", "no device"),
        ("run --workers 0", "1 or more"),
        ("run --size huge", "Unknown size"),
        ("run --out .", "left alone"),
        ("run --out mine.py/below", "not a writable directory"),
        ("report .", "not a rejectbench results folder"),
        ("compare gone gone", "not a rejectbench results folder"),
    ],
)
def test_bad_input_gets_one_line(project, cli, line, message, monkeypatch):
    monkeypatch.setattr("rejectbench.bench.harness.zoo.train", None)  # the answer must come before any long work
    finished = cli(line)
    assert finished.status == 2 and message in finished.err and finished.err.count("\n") == 1
    assert not Path("rejectbench-out").exists()


def test_check(project, cli):
    assert cli("check mine.py:build --data tiny.npz").status == 0
    edit_file("mine.py", "= 0.5", "= 1e9")
    finished = cli("check mine.py:build --data tiny.npz")
    assert finished.status == 1 and "rejects every input" in finished.out


def test_the_cache_follows_everything_that_decides_a_result(project, cli, problem):
    command = "run --data tiny.npz --models mine.py:build --attacks pgd:steps=2 --eps 0.015"
    cli(command)
    assert not list_uncached_jobs(cli, command)
    for old, new in (
        ("0.015", "0.02"),
        ("steps=2", "steps=3"),
        ("--eps", "--seed 1 --eps"),
        ("--eps", "--norm l2 --eps"),
    ):
        assert list_uncached_jobs(cli, command.replace(old, new))
    assert [job.split()[4] for job in list_uncached_jobs(cli, f"{command} --models mine.py:plain")] == [
        "mine.py:plain,"
    ]
    edit_file("mine.py", "= 0.5", "= 0.6")
    assert list_uncached_jobs(cli, command)
    edit_file("mine.py", "= 0.6", "= 0.5")
    assert not list_uncached_jobs(cli, command)
    torch.save({key: 2 * value for key, value in problem[0].state_dict().items()}, "weights.pt")
    assert list_uncached_jobs(cli, command)


def test_a_new_model_costs_its_own_jobs_and_only_adds_rows(project, cli, monkeypatch):
    cli(f"{RUN} --samples 16 --no-count-transfers --out one")
    judged, original = [], scoring.transfer
    monkeypatch.setattr(
        scoring, "transfer", lambda models, *rest: judged.append(len(models)) or original(models, *rest)
    )
    cli(f"{RUN} --samples 16 --no-count-transfers --models mine.py:plain --out two")
    assert sorted(judged) == [1, 2]  # the old examples on the new model, and the new examples on both
    for table in Path("one").glob("*.csv"):
        assert set(table.read_text().splitlines()) <= set(Path("two", table.name).read_text().splitlines())


def test_a_plugin_trains_once_and_imports_its_own_models_package(project, cli, problem):
    _, x, y = problem
    np.savez("split.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    Path("code/models").mkdir(parents=True)
    Path("code/models/__init__.py").write_text(
        "from torch import nn\ndef net(shape, classes): return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))\n"
    )
    Path("code/plugin.py").write_text(
        "import models\nfrom rejectbench import *\n"
        "register_model(ModelSpec('../=1+1|<b>', models.net, recipe=Recipe(epochs=2)))\n"
        "register_model(ModelSpec('=1+1|<b>', models.net))\n"
    )
    command = "run --data split.npz --plugin code/plugin.py --models *1+1* --attacks pgd:steps=2 --out deep/out"
    assert any("train" in job for job in list_uncached_jobs(cli, command))
    assert cli(command).status == 0
    assert not list_uncached_jobs(cli, command) and any(
        "train" in job for job in list_uncached_jobs(cli, f"{command} --retrain")
    )
    assert [path.name for path in Path("deep").iterdir()] == ["out"]
    assert "\n'=1+1|<b>," in Path("deep/out/untargeted.csv").read_text()
    assert "| =1+1\\|&lt;b&gt; |" in Path("deep/out/README.md").read_text()
    assert set(read_run(Path("deep/out")).records.model) == {"=1+1|<b>", "../=1+1|<b>"}
    edit_file("code/plugin.py", "epochs=2", "epochs=3")
    assert sum("train" in job for job in list_uncached_jobs(cli, command)) == 1


def test_a_rerun_replaces_our_files_and_keeps_the_users(project, cli):
    cli(f"{RUN} --samples 4")
    Path("rejectbench-out/notes.txt").write_text("mine")
    cli(RUN.replace("audit", "pgd:steps=1"))
    assert Path("rejectbench-out/notes.txt").exists() and not Path("rejectbench-out/rubbish.csv").exists()


def test_verify_catches_altered_records_and_evidence(project, cli):
    cli(f"{RUN} --out out")
    assert cli("verify out").status == 0
    shutil.copytree("out", "altered")
    records = pd.read_csv("altered/records.csv.gz", dtype=str)
    records.loc[records.query("goal == 'untargeted' and outcome == 'fooled'").index[0], "outcome"] = "resisted"
    Path("altered/records.csv.gz").write_bytes(gzip.compress(records.to_csv(index=False).encode()))
    assert cli("verify altered").status == 1
    for path in Path("out/evidence").iterdir():
        with safetensors.safe_open(path, "pt") as file:
            tensors, metadata = (
                {"rows": file.get_tensor("rows").clone(), "points": 1 - file.get_tensor("points")},
                file.metadata(),
            )
        safetensors.torch.save_file(tensors, path, metadata)
    assert cli("verify out").status == 1


def test_compare(project, cli):
    edit_file("mine.py", "= 0.5", "= 2.2")
    cli(f"{RUN} --out base")
    cli(f"{RUN} --seed 1 --out reseeded")
    assert cli("compare base reseeded").status == 0
    cli(f"{RUN.replace('0.015', '0.001')} --out weaker")
    assert "eps" in cli("compare base weaker").err
    cli(f"{RUN.replace('build', 'plain')} --out renamed")
    renamed = cli("compare base renamed")
    assert renamed.status == 1 and "**Missing models:** mine.py:build" in renamed.out
    edit_file("mine.py", "= 2.2", "= -9")
    cli(f"{RUN} --out loosened")
    loosened = cli("compare base loosened")
    assert loosened.status == 1 and loosened.out.startswith("## rejectbench: FAIL, lost robustness")
    assert "Which inputs flipped" in loosened.out
    assert cli("compare base loosened --threshold 100").status == 0


def test_compare_fails_a_new_flag_and_admits_a_small_sample(project, cli):
    cli(f"{RUN} --samples 4 --out base")
    assert "too small to tell" in cli("compare base base").out
    edit_file("mine.py", "plain(), threshold", "nn.Sequential(Blocked(), plain()), threshold")
    edit_file(
        "mine.py", "def plain", "class Blocked(nn.Module):\n    def forward(self, x): return x.detach()\n\ndef plain"
    )
    cli(f"{RUN} --samples 4 --out new")
    finished = cli("compare base new")
    assert finished.status == 1 and "zero gradients" in finished.out


def test_results_from_a_later_format_are_refused(project, cli):
    cli(f"{RUN} --samples 2 --out out")
    edit_file("out/manifest.json", '"format": 2', '"format": 99')
    assert "newer rejectbench" in cli("report out").err


def test_the_committed_results_are_what_their_records_give(cli):
    shutil.copytree(ROOT / "results", "copy")
    derived = [path for path in Path("copy").rglob("*") if path.suffix in (".csv", ".md", ".png")]
    for path in derived:
        path.unlink()
    assert cli("report copy").status == 0
    assert all(path.exists() for path in derived)
    assert csv_files("copy") == csv_files(ROOT / "results")
    assert not json.loads(Path("copy/manifest.json").read_text())["failed_jobs"]


@pytest.mark.parametrize("page", ["docs/your-model.md", "docs/library.md", "docs/attacks.md"])
def test_the_docs_examples_run(page, cli):
    """A Python block that starts with `# name.py` is saved, any other is run; so is each `rejectbench` command."""
    ran = 0
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if named := re.match(r"# (\S+\.py)\n", block):
            Path(named[1]).write_text(block)
        elif language == "python":
            exec(block, {"__name__": "__main__"})
        for line in block.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            status = (
                cli(arguments).status
                if program == "rejectbench"
                else subprocess.run([sys.executable, *arguments]).returncode
            )
            assert status == int("exits with 1" in line), line
        ran += 1
    assert ran
