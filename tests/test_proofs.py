"""Interval bounds are sound, and the run holds its attacks against them."""

import random

import pytest
import torch
from helpers import Wrapped, exact_distances, tables
from hypothesis import assume, given
from hypothesis import strategies as st
from test_engine import HandWritten
from torch import nn

from rejectbench import Classifier, RBFHead, calibrate, evaluate, load, register_attack
from rejectbench.attacks.audit import Audit
from rejectbench.bench.harness.proofs import BrokenProof
from rejectbench.models.certificates import Prover
from rejectbench.models.intervals import NotCertifiable, box_around, through
from rejectbench.models.networks import Ramp
from rejectbench.models.robust import EQUAL_COVERAGE


def random_network(head):
    network = nn.Sequential(
        *(Ramp(), nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.AvgPool2d(2, 1), nn.Flatten(), nn.Linear(12, 5), nn.BatchNorm1d(5), head),
    )
    for tensor in (*network.parameters(), network[2].running_mean):
        nn.init.normal_(tensor)  # so that some BatchNorm scales are negative
    return network.eval().requires_grad_(False)


HEADS = st.sampled_from(
    [lambda: nn.Linear(5, 4), lambda: RBFHead(5, 4), lambda: RBFHead(5, 4, None, p=2), lambda: RBFHead(5, 4, 1, p=2)]
)


def points_in(box, count):
    """Half of them are corners, where the extremes tend to be."""
    shares = torch.rand(count, *box.lower.shape, dtype=box.lower.dtype)
    shares[::2] = shares[::2].round()
    return torch.lerp(box.lower, box.upper, shares)


@given(HEADS, st.floats(0, 0.5), st.integers(0, 1000))
def test_every_output_lies_within_its_bounds(head, eps, seed):
    torch.manual_seed(seed)
    box = box_around(torch.rand(3, 2, 6, 6).double(), eps)
    points = points_in(box, 50).flatten(0, 1)
    for layer in random_network(head()).double():
        box, points = through(layer, box), layer(points)
        outputs = points.unflatten(0, (50, 3))
        assert (box.lower - 1e-8 <= outputs).all() and (outputs <= box.upper + 1e-8).all()


@given(HEADS, st.sampled_from([{}, {"reject_column": 1}, {"mean": 0.4, "std": -0.9}]), st.integers(0, 1000))
def test_no_proved_input_has_an_accepted_error_nearby(head, options, seed):
    torch.manual_seed(seed)
    x, labels = torch.rand(40, 2, 6, 6), torch.randint(3, (40,))
    classifier = Classifier(random_network(head()), **options)
    assume(len(classifier.scores(x).unique(dim=0)) == len(x))  # a network with dead units can't be calibrated
    classifier = calibrate(classifier, x, coverage=0.5, per_class=seed % 2 == 0)
    prove = Prover(classifier, x[:2])
    assert prove(x, labels, 0).sum() >= 10
    for eps in (0.001, 0.01, 0.1):
        answers = classifier.predict(points_in(box_around(x, eps), 20).flatten(0, 1)).view(20, -1)
        assert not (((answers >= 0) & (answers != labels)).any(dim=0) & prove(x, labels, eps)).any()


def test_a_linear_models_proofs_are_exact(problem):
    (row,) = tables(*problem)["leaderboard"].itertuples()
    truth = 100 * (exact_distances(*problem, "linf") < 0.01).float().mean()
    assert row.risk_pct == row.not_ruled_out_pct == pytest.approx(truth)


def test_a_hand_written_network_is_covered(problem):
    classifier, x = Classifier(HandWritten()), problem[1]
    prove, answers = Prover(classifier, x[:2]), classifier.predict(x)
    assert prove(x, answers, 0).sum() > 50 and not prove(x, answers, 0.5).any()


class Negated(nn.ReLU):
    def forward(self, x):
        return -x


def hooked(network):
    network[1].register_forward_hook(lambda layer, inputs, scores: -scores)
    return network


def replace_convolution_method(network):
    layer = nn.Conv2d(1, 1, 1)
    layer._conv_forward = lambda x, weight, bias: x.sin()
    return nn.Sequential(layer, network)


def negate_bright_inputs(x):
    try:
        return -x if x.max() > 0.76 else x
    except ValueError:  # what fx raises for control flow
        return x


@pytest.mark.parametrize(
    "change",
    [
        lambda network: nn.Sequential(network, nn.GELU()),
        lambda network: nn.Sequential(network, Negated()),
        lambda network: Wrapped(network, lambda x: x + x.sin()),
        lambda network: Wrapped(network, lambda x: x if x.sum() > 0 else -x),
        lambda network: network.bfloat16(),
        hooked,
        replace_convolution_method,
        lambda network: Wrapped(network, lambda x: -x if isinstance(x, torch.Tensor) and len(x) > 50 else x),
        lambda network: Wrapped(network, negate_bright_inputs),
        lambda network: Wrapped(network, lambda x: -x if random.random() < 1e-3 else x),
    ],
)
def test_anything_else_is_not_certifiable(problem, change):
    with pytest.raises(NotCertifiable):
        Prover(Classifier(change(problem[0])), problem[1][:2])


def test_patched_class_is_not_certifiable(problem, monkeypatch):
    class ShiftedClassifier(Classifier):
        def normalise(self, x):
            return (x - 0.2).abs() + 0.2

    network, x, _ = problem
    with pytest.raises(NotCertifiable):
        Prover(ShiftedClassifier(network), x[:2])
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: (x - 0.2).abs())
    with pytest.raises(NotCertifiable):
        Prover(Classifier(nn.Sequential(nn.ReLU(), network)), x[:2])


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.1]), st.sampled_from([None, 0.3, (0.0, 0.5, 0.2)]))
def test_no_certificate_is_contradicted_by_brute_force(seed, eps, threshold):
    torch.manual_seed(seed)
    network, x = nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 3)), torch.rand(30, 2)
    classifier = Classifier(network, threshold, mean=[0.5, 0.4], std=[0.2, -0.3])
    labels, offsets = classifier.scores(x).argmax(dim=1), torch.cartesian_prod(*[torch.linspace(-eps, eps, 21)] * 2)
    predictions = classifier.predict((x[:, None] + offsets).clamp(0, 1).flatten(0, 1)).view(30, -1)
    has_error = ((predictions >= 0) & (predictions != labels[:, None])).any(dim=1)
    assert not (Prover(classifier, x[:2])(x, labels, eps) & has_error).any()


def test_the_leaderboard_says_not_certifiable(problem):
    network, x, y = problem
    board = tables(Wrapped(network, torch.sin), x[:4], y[:4])["leaderboard"]
    assert board.not_ruled_out_pct.tolist() == ["not certifiable"]


def test_audit_attacks_certified_inputs_briefly(problem):
    given_to_it = []

    class Counting(Audit):
        goals = ("untargeted",)

        def __call__(self, model, x, goal):
            given_to_it.append((len(x), len(self.rounds)))
            return x

    register_attack("counting", Counting())
    tables(*problem, attacks="counting")
    open_count = int((exact_distances(*problem, "linf") < 0.01).sum())
    assert given_to_it[:2] == [(open_count, len(Audit().rounds)), (64 - open_count, 1)]


@pytest.mark.parametrize("attacks", [["pgd"], ["audit"]])
def test_a_broken_proof_stops_the_run(problem, monkeypatch, attacks):
    monkeypatch.setattr(Prover, "__call__", lambda self, x, labels, eps: torch.ones_like(labels, dtype=torch.bool))
    with pytest.raises(BrokenProof):
        tables(*problem, attacks=attacks)


def test_rbf_certified_is_proved_on_the_whole_test_set(mnist):
    classifier, x, labels = load("rbf-certified"), mnist.test.x / 255, mnist.test.labels
    safe = Prover(classifier, x[:2])(x, labels, 0.3) & (classifier.predict(x) == labels)
    assert 1 - safe.float().mean() < 0.0668


def test_the_softmax_baseline_has_rbf_robusts_coverage(mnist):
    x = mnist.held_out.x / 255
    ours, baseline = ((load(name).predict(x) >= 0).sum() for name in ("rbf-robust", f"cnn-robust{EQUAL_COVERAGE}"))
    assert abs(ours - baseline) <= 3


def test_rbf_robust_holds():
    (row,) = evaluate("rbf-robust", eps=0.3, samples=20)["leaderboard"].itertuples()
    assert row.at_risk <= 2
