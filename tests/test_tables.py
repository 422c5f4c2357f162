"""Metrics and statistics against values worked by hand, and text that stays text."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from rejectbench.bench.report import attack_tables, statistics, text, uncertainty, verdicts
from rejectbench.bench.report.stored import Run

COLUMNS = ["index", "target", "outcome", "clean_prediction", "rmsd", "clean_log10_confidence", "log10_confidence"]


def run_of(goal, rows, **frames):
    records = pd.DataFrame(rows, columns=COLUMNS).assign(
        model="m", attack="a", goal=goal, label=0, norm="l2", eps=np.nan
    )
    records = records.assign(mad=records.rmsd / 2, linf=records.rmsd * 2, l2=records.rmsd)
    return Run({"attacks": {"a": {"kind": "minimum distance"}}}, {"records": records, **frames})


def test_targeted_metrics():
    rows = [
        (0, 1, "fooled", 0, 0.1, -1, -400),
        (0, 2, "fooled", 0, 0.3, -1, -400 + np.log10(3)),
        (1, 1, "resisted", 0, None, np.log10(0.3), None),
        (1, 2, "resisted", 0, None, np.log10(0.3), None),
        (2, 1, "fooled", 1, 0, -9, -1),  # wrong to begin with, so left out
    ]
    (row,) = attack_tables.targeted(run_of("targeted", rows)).itertuples()
    assert (row.inputs, row.success_pct, row.msps) == (2, 50, 1)
    assert (row.log10_roc, row.rmsd, row.mad, row.linf) == pytest.approx((399, 0.2, 0.1, 0.4))  # 0.2 / 2e-400


def test_untargeted_shares_and_the_median_distance():
    rows = [
        (0, None, "fooled", 0, 0.5, 0, 0),
        (1, None, "rejected", 0, 0.1, 0, 0),
        (2, None, "fooled", 0, 0.2, 0, 0),
        (3, None, "resisted", 0, None, 0, 0),
    ]
    (row,) = attack_tables.untargeted(run_of("untargeted", rows)).itertuples()
    assert (row.success_pct, row.rejected_pct) == (50, 25)
    assert attack_tables.distances(run_of("untargeted", rows[:3])).median_distance[0] == 0.5
    assert attack_tables.distances(run_of("untargeted", rows)).median_distance[0] == np.inf


def test_a_transfer_cell():
    transfers = pd.DataFrame({"model": "m", "attack": "a", "eps": np.nan, "label": 0, "on m": [1, -1, -1, 0]})
    table = attack_tables.transfer(run_of("untargeted", [(0, None, "fooled", 0, 1, 0, 0)], transfers=transfers))
    assert attack_tables.transfer_matrix(table).to_numpy().tolist() == [["m", 4, "25.0 (50.0)"]]


def test_intervals_and_tests():
    assert statistics.interval(0, 10) == pytest.approx((0, 100 * (1 - 0.025**0.1)))
    assert statistics.interval(5, 10) == pytest.approx((18.7086, 81.2914), abs=1e-3)
    assert statistics.sign_test(4, 1) == pytest.approx(6 / 32)


def test_a_claim_can_get_each_verdict():
    ones, zeros = pd.Series(np.ones(10)), pd.Series(np.zeros(10))
    assert verdicts.lower(zeros, ones, "").verdict == verdicts.HOLDS
    assert verdicts.lower(ones, zeros, "").verdict == verdicts.FAILS
    assert verdicts.lower(zeros[:4], ones[:4], "").verdict == verdicts.UNKNOWN
    assert [verdicts.share_between(count, 100, 0, 50, "").verdict for count in (10, 48, 90)] == [
        verdicts.HOLDS,
        verdicts.UNKNOWN,
        verdicts.FAILS,
    ]


@given(st.lists(st.integers(0, 9), min_size=1), st.lists(st.integers(0, 9), min_size=1))
def test_auroc_and_aupr_match_scikit_learn(positives, negatives):
    truth, scores, arrays = (
        [1] * len(positives) + [0] * len(negatives),
        positives + negatives,
        (np.array(positives), np.array(negatives)),
    )
    assert uncertainty.auroc(*arrays) == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert uncertainty.average_precision(*arrays) == pytest.approx(metrics.average_precision_score(truth, scores))


@given(st.text("=+-@' |<>,\"a1[]*_`&", min_size=1))
def test_any_name_stays_text(name):
    table = pd.DataFrame({"model": [name], "count": [1]})
    cell = list(csv.reader(io.StringIO(text.to_csv(table))))[1][0]
    assert not cell.lstrip().startswith(tuple("=+-@")) and text.from_csv_text(cell) == name
    row = text.to_markdown(table).splitlines()[2]
    assert "<" not in row and row.replace("\\|", "").count("|") == 3
