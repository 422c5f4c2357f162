"""Thresholds, and the acceptance score of a whole reject rule."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, linear_problem
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rejectbench import REJECT, BadInput, Classifier, Condition, calibrate, softmax_confidence
from rejectbench.bench.report.encoding import ANSWER_COLUMNS, decode_frame, encode_frames
from rejectbench.bench.report.stored import read_run
from rejectbench.models.pretrained import load_pretrained_network
from rejectbench.models.spec import MODELS
from rejectbench.models.thresholds import Calibrator


def compute_coverage(classifier, x):
    return float((classifier.predict(x) != REJECT).float().mean())


def scale_scores(network, factor):
    return Wrapped(network, after=lambda scores: factor * scores)


@pytest.mark.parametrize(
    "create_classifier",
    [
        lambda network: Classifier(scale_scores(network, 300), confidence=softmax_confidence),
        lambda network: Classifier(network, confidence=lambda s: (s / 0.002).softmax(dim=1).max(dim=1).values),
        lambda network: Classifier(network, confidence=lambda s: (300 * s).log_softmax(dim=1).amax(dim=1)),
        lambda network: Classifier(Wrapped(network, after=lambda s: (60 * s).softmax(dim=1))),
        lambda network: Classifier(Wrapped(network, after=lambda s: (300 * s).log_softmax(dim=1))),
        lambda network: Classifier(network, detector=lambda x: torch.sigmoid(100 * network(x).amax(dim=1))),
        lambda network: Classifier(network, detector=lambda x: 1 - torch.sigmoid(-100 * network(x).amax(dim=1))),
    ],
)
def test_saturated_confidence_reaches_coverage(create_classifier):
    network, x, _ = linear_problem(inputs=200)
    assert compute_coverage(calibrate(create_classifier(network), x, coverage=0.4), x) == pytest.approx(0.4)


def test_unsaturated_threshold_stays_probability(problem):
    network, x, _ = problem
    threshold = calibrate(Classifier(network, confidence=softmax_confidence), x, coverage=0.5).threshold
    assert compute_coverage(Classifier(network, threshold, softmax_confidence), x) == 0.5


def test_true_ties_are_reported_or_refused():
    x = torch.tensor([0.9, 0.6, 0.6, 0.6, 0.3, 0.3])[:, None] * torch.tensor([1.0, 0.0])
    with pytest.warns(UserWarning, match=r"66\.67%, not 50\.00%"):
        assert compute_coverage(calibrate(nn.Identity(), x, coverage=0.5), x) == pytest.approx(4 / 6)
    with pytest.raises(BadInput, match="rejects nothing"):
        calibrate(nn.Identity(), x, coverage=0.8)


CONDITIONS = [
    Condition(1.5),
    Condition(0.3, softmax_confidence),
    Condition(tuple(np.linspace(-900, 100, 10)), lambda scores: -1000 * scores.topk(2).values[:, 1]),
]


@given(st.permutations(CONDITIONS), st.sampled_from([0.25, 0.5, 0.875]))
def test_calibration_ignores_order_of_conditions(conditions, coverage):
    network, x, _ = linear_problem()
    actual, expected = (
        calibrate(Classifier(network, conditions=c), x, coverage=coverage) for c in (conditions, CONDITIONS)
    )
    assert torch.equal(actual.predict(x), expected.predict(x)) and compute_coverage(actual, x) == coverage


def test_calibration_shifts_per_class_thresholds_together(problem):
    network, x, _ = problem
    thresholds = np.linspace(0, 3, 10)
    calibrated = calibrate(Classifier(network, thresholds), x, coverage=0.75)
    assert compute_coverage(calibrated, x) == 0.75 and np.ptp(calibrated.threshold - thresholds) < 1e-9


def test_condition_without_threshold_is_calibrated_alone(problem):
    network, x, _ = problem
    calibrated = calibrate(
        Classifier(network, confidence=softmax_confidence, conditions=[Condition(1.0)]), x, coverage=0.5
    )
    assert compute_coverage(calibrated, x) == 0.5 and calibrated.conditions[1].threshold == 1


def test_stored_acceptance_score_agrees_with_rule(project, cli):
    (project / "rule.py").write_text(
        "import mine, torch\nfrom rejectbench import *\n"
        "RULE = [Condition(torch.linspace(0, 3, 10)), Condition(0.3, softmax_confidence)]\n"
        "def forward(): return Classifier(mine.plain(), conditions=RULE)\n"
        "def backward(): return Classifier(mine.plain(), conditions=RULE[::-1])\n"
    )
    assert (
        cli("run --data tiny.npz --models rule.py:forward rule.py:backward --attacks pgd:steps=1 --out out").status == 0
    )
    answers = read_run(project / "out").answers
    assert ((answers.confidence >= 0) == (answers.prediction >= 0)).all() and 0 < (answers.prediction >= 0).mean() < 1
    assert (answers.groupby("index").confidence.nunique() == 1).all()


@given(st.lists(st.floats(1 - 1e-9, 1) | st.floats(-1e6, 1e6, allow_subnormal=False), min_size=1, max_size=30))
def test_stored_scores_keep_their_order(values):
    values = np.round(values, 13)
    answers = pd.DataFrame({"index": range(len(values)), "confidence": values, "set": "test", "model": "m"})
    (content,) = encode_frames({"answers": answers.reindex(columns=ANSWER_COLUMNS, fill_value=0)}).values()
    assert decode_frame("answers", content).confidence.rank().tolist() == answers.confidence.rank().tolist()


def test_labels_in_any_form_give_one_threshold(problem):
    network, x, y = problem
    forms = (y, y.tolist(), y.numpy()[:, None], np.eye(10)[y])
    assert len({calibrate(network, x, labels, accuracy=0.75).threshold for labels in forms}) == 1


def test_operating_points_meet_their_targets_on_test_set(mnist):
    gaps = []
    for spec in (MODELS[name] for name in MODELS.names() if "@95" in MODELS[name].benchmarked):
        classifier = spec.build_classifier(load_pretrained_network(spec, mnist))
        calibrator, reading = Calibrator(classifier, mnist.held_out.x), classifier.read_batched(mnist.test.x)
        for target in (95, 98):
            predictions = calibrator.calibrate(mnist.held_out.labels, target / 100, None).classifier.decide(reading)
            gaps.append(abs(100 * float((predictions == mnist.test.labels).float().mean()) - target))
    assert len(gaps) >= 18 and np.mean(gaps) <= 0.5 and max(gaps) <= 1.2
