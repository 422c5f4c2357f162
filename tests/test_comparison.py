"""The leaderboard counts every error, and `compare` passes no regression."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import Wrapped, edit_file, evaluate_row, exact_distances, tables
from hypothesis import given, settings
from hypothesis import strategies as st

from rejectbench.bench.report.comparison import compare_measure
from rejectbench.bench.report.input_losses import Cell, Measure
from rejectbench.output_directory import compute_sha256

RUN = "run --data tiny.npz --models mine.py:build --attacks audit:effort=0.2 --eps 0.015"


def test_leaderboard_counts_transfers_and_minimum_distance_attacks(problem):
    network, x, y = problem
    expected = int((exact_distances(*problem, "linf") < 0.01).sum())
    hard_labels = Wrapped(network, after=lambda scores: (scores == scores.amax(dim=1, keepdim=True)).float())
    models, options = {"hard": hard_labels, "soft": network}, {"attacks": "audit:effort=0.05"}
    with_transfers, alone = (evaluate_row(models, x, y, count_transfers=flag, **options) for flag in (True, False))
    assert alone.accepted_errors < expected - 3 <= with_transfers.accepted_errors <= expected
    assert (with_transfers.attack, with_transfers.error_sources) == ("audit", "audit:effort=0.05; transfer")
    without_audit = evaluate_row(network, x, y, attacks=["pgd:steps=1", "ddn-linf"])
    assert without_audit.accepted_errors == expected and "ddn-linf" in without_audit.error_sources


@pytest.mark.parametrize(("norm", "eps"), [("linf", 4 / 255), ("linf", 1 / 70), ("l2", 0.0987651)])
def test_stored_distance_is_never_above_eps(problem, norm, eps):
    distances = tables(*problem, attacks="pgd:step_size=2", norm=norm, eps=eps)["records"][norm]
    assert distances.max() == eps


LOSSES = st.lists(st.lists(st.sampled_from([0, 0, 1]), min_size=14, max_size=14), min_size=3, max_size=3).map(np.array)


@settings(max_examples=300)
@given(st.sampled_from(list(Measure)), LOSSES, LOSSES, LOSSES, st.integers(0, 14), st.sampled_from([0, 10, 40]))
def test_more_harm_never_turns_fail_into_pass(measure, base, new, extra, harmed_count, tolerance):
    def get_verdict(losses):
        offset = -4 if measure == Measure.DISTANCE else 0
        cells = {
            str(index): tuple(Cell(pd.Series(rows[index] + offset), 0) for rows in (base, losses)) for index in range(3)
        }
        return compare_measure("model", measure, cells, tolerance)["verdict"]

    new[:, :harmed_count] = 1
    assert get_verdict(new) != "worse" or get_verdict(new + extra) == "worse"


@pytest.mark.parametrize("cell_count", [1, 12, 100])
@pytest.mark.parametrize(("worse_count", "expected"), [(4, "can't tell"), (5, "worse")])
def test_verdict_does_not_depend_on_cell_count(cell_count, worse_count, expected):
    pair = Cell(pd.Series(np.zeros(50)), 0), Cell(pd.Series(np.arange(50) < worse_count, dtype=float), 0)
    assert (
        compare_measure("model", Measure.RISK, dict.fromkeys(map(str, range(cell_count)), pair), 0)["verdict"]
        == expected
    )


def test_changed_plugin_helper_is_refused(project, cli):
    Path("helper.py").write_text("STRENGTH = 1.0\n")
    Path("plugin.py").write_text(
        "from rejectbench import register_attack\n"
        "def attack(model, x, goal):\n    import helper\n"
        "    return goal.project(x + helper.STRENGTH * model.climb(x, goal)[1].sign(), x)\n"
        "register_attack('step', attack)\n"
    )
    command = "run --data tiny.npz --models mine.py:build --plugin plugin.py --attacks step --samples 4 --out"
    cli(f"{command} base")
    edit_file("helper.py", "\n", "  # a comment\n")
    cli(f"{command} commented")
    assert cli("compare base commented").status == 0
    edit_file("helper.py", "1.0", "0.0")
    cli(f"{command} weakened")
    result = cli("compare base weakened")
    assert result.status == 2 and "plug-in attack step" in result.err


def test_files_of_another_run_and_missing_cells_are_refused(project, cli):
    cli(f"{RUN} 0.02 --samples 8 --out base")
    shutil.copytree("base", "new")
    records = pd.read_csv("new/records.csv.gz", dtype=str)
    content = gzip.compress(records[records.eps != "0.02"].to_csv(index=False).encode())
    Path("new/records.csv.gz").write_bytes(content)
    assert "may come from another run" in cli("compare base new").err
    manifest = json.loads(Path("new/manifest.json").read_text())
    manifest["sha256"]["records.csv.gz"] = compute_sha256(content)
    Path("new/manifest.json").write_text(json.dumps(manifest))
    assert "only one has" in cli("compare base new").err and "only one has" in cli("compare new base").err


def test_lost_certificates_are_reported(project, cli):
    cli(f"{RUN} --out base")
    edit_file("mine.py", "plain(), threshold", "nn.Sequential(nn.Softshrink(0.0), plain()), threshold")
    cli(f"{RUN} --out new")
    result = cli("compare base new")
    assert result.status == 0 and "lost certificates" in result.out


def test_comment_gives_forced_rejections_of_report(project, cli):
    for threshold, directory in (("1.0", "base"), ("2.2", "new")):
        Path("mine.py").write_text(Path("mine.py").read_text() + f"THRESHOLD = {threshold}\n")
        cli(f"{RUN} --out {directory}")
    (line,) = [line for line in cli("compare base new").out.splitlines() if "worse | mine.py:build | forced" in line]
    assert all(
        f"| {pd.read_csv(f'{name}/forced_rejection.csv').forced_pct[0]:.2f}% |" in line for name in ("base", "new")
    )


def test_closed_pipe_does_not_change_status(project, cli):
    cli(f"{RUN} --samples 2 --out out")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        for arguments, expected in (("compare out out", 0), ("run --help", 141)):
            assert (
                subprocess.run([sys.executable, "-m", "rejectbench", *arguments.split()], stdout=pipe).returncode
                == expected
            )
