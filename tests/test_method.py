"""The papers' equations, against values worked by hand."""

import math

import pytest
import torch
from helpers import Wrapped
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rejectbench import REJECT, BadInput, Classifier, RBFHead, calibrate, calibrate_with_negatives
from rejectbench.models import duq, losses, probabilities
from rejectbench.models.heads import FixedCodeHead

DISTANCES, LABELS = torch.tensor([[1.0, 3.0, 7.0], [6.0, 2.0, 4.0]]), torch.tensor([0, 2])


def test_metric_learning():
    assert losses.metric_learning(DISTANCES, LABELS, 5) == ((1 + 2 + 0) + (0 + 3 + 4)) / 2


def test_a_negative_example_is_pushed_from_every_class():
    assert losses.metric_learning(DISTANCES[:1], torch.tensor([REJECT]), 5) == 4 + 2 + 0


def test_soft_metric_learning():
    by_hand = (1 + 2.126928 + 0.126928) + (0.313262 + 3.048587 + 4)
    assert losses.soft_metric_learning(DISTANCES, LABELS, 5).item() == pytest.approx(by_hand / 2)


def test_lenet5_losses():
    first = 1 + math.log(sum(map(math.exp, (-5, -1, -3, -7))))
    second = 4 + math.log(sum(map(math.exp, (-5, -6, -2, -4))))
    assert losses.lenet5(DISTANCES, LABELS, 5).item() == pytest.approx((first + second) / 2)
    assert losses.true_distance(DISTANCES, LABELS) == 2.5


@pytest.mark.parametrize(("p", "expected"), [(1, [-5, -7]), (2, [-17, -25])])
def test_rbf_head(p, expected):
    head = RBFHead(2, 2, dimensions=2, p=p)
    head.projection.weight.data = torch.tensor([[1.0, 0], [0, 2], [1, 1], [0, -1]])
    head.projection.bias.data = torch.tensor([0.0, 0, 0, -2])
    assert head(torch.tensor([[1.0, 2.0]])).tolist() == [expected]


def test_identity_and_fixed_heads():
    head = RBFHead(2, 2, dimensions=None)
    head.centres.data = torch.tensor([[0.0, 0], [1, 5]])
    assert head(torch.tensor([[1.0, 2.0]])).tolist() == [[-3, -3]]
    fixed = FixedCodeHead(torch.tensor([[1, -1], [-1, -1]]))
    assert fixed(torch.tensor([[1.0, -1.0]]))[0].tolist() == pytest.approx([0, -4], abs=1e-3)
    assert not list(fixed.parameters())


def test_output_layers_match_the_plain_formulas():
    o = (-DISTANCES.double()).exp()
    terms = 1 + math.exp(5) * o
    plain = torch.cat([o * terms, torch.ones(2, 1)], dim=1) / terms.prod(dim=1, keepdim=True)
    assert torch.allclose(probabilities.soft_ml_log_outputs(DISTANCES.double(), 5).exp(), plain)
    plain = torch.cat([o, torch.full((2, 1), math.exp(-5))], dim=1) / (math.exp(-5) + o.sum(dim=1, keepdim=True))
    assert torch.allclose(probabilities.lenet5_log_outputs(DISTANCES.double(), 5).exp(), plain)


def test_equation_3_7():
    by_hand = -math.log((-1 + math.sqrt(1 + 4 * math.exp(2))) / (2 * math.exp(2)))
    assert probabilities.threshold_from_lambda(2) == pytest.approx(by_hand)


@given(st.floats(-10, 5000))
def test_the_reject_output_wins_exactly_past_the_threshold(lambda_eval):
    threshold = probabilities.threshold_from_lambda(lambda_eval)
    assert probabilities.lambda_from_threshold(threshold) == pytest.approx(lambda_eval, abs=1e-6)
    distances = torch.tensor([[0.99 * threshold, 1e4], [1.01 * threshold, 1e4]], dtype=torch.float64)
    assert probabilities.soft_ml_log_outputs(distances, lambda_eval).argmax(dim=1).tolist() == [0, 2]


SCORES = torch.tensor([[9.0, 0], [8, 0], [7, 0], [6, 0], [0, 4], [0, 3], [0, 2], [0, 1]]) / 32


def test_thresholds_for_accuracy_and_coverage():
    labels = torch.tensor([0, 1, 0, 0, 1, 1, 1, 1])
    assert calibrate(nn.Identity(), SCORES, labels, accuracy=0.5).threshold == 3.5 / 32
    assert calibrate(nn.Identity(), SCORES, coverage=0.5).threshold == 5 / 32
    assert calibrate(nn.Identity(), SCORES, coverage=0.5, per_class=True).predict(SCORES).tolist() == [
        0,
        0,
        -1,
        -1,
        1,
        1,
        -1,
        -1,
    ]
    with pytest.raises(BadInput, match=r"only 87\.50%"):
        calibrate(nn.Identity(), SCORES, labels, accuracy=0.9)


def test_cross_validation_puts_the_threshold_between_positives_and_negatives():
    positives, negatives = SCORES.repeat(3, 1) + 0.5, SCORES.repeat(3, 1)
    classifier, accuracy = calibrate_with_negatives(nn.Identity(), positives, positives.argmax(dim=1), negatives)
    assert (classifier.threshold, accuracy) == (13 / 32, 1)


def test_every_kind_of_reject_rule():
    x = torch.tensor([[0.9, 0.1, 0.0], [0.3, 0.4, 0.5]])
    for classifier in (
        Classifier(nn.Identity(), 0.6),
        Classifier(nn.Identity(), 0.45, lambda scores: scores.softmax(dim=1).amax(dim=1)),
        Classifier(nn.Identity(), -0.2, detector=lambda x: -x[:, 2]),
        Classifier(nn.Identity(), reject_column=-1),
    ):
        assert classifier.predict(x).tolist() == [0, REJECT]


def test_the_kernel_its_loss_and_its_centroids():
    head = duq.KernelHead(2, 2, centroid_size=2, sigma=0.5, momentum=0.5)
    head.projection.weight.data = torch.eye(2).repeat(2, 1)
    head.counts.fill_(1)
    head.sums.copy_(torch.tensor([[0.0, 0], [1, 2]]))
    features = torch.tensor([[1.0, 0]])
    assert head(features).tolist() == [[-1, -4]]
    assert duq.one_vs_rest(head(features), torch.tensor([0])).item() == pytest.approx(1 - math.log(1 - math.exp(-4)))
    head.update_centroids(features, torch.tensor([0]))
    assert head.centroids.tolist() == [[0.5, 0], [1, 2]]


def test_the_gradient_penalty_is_two_sided():
    x = torch.tensor([[0.25], [1.5]], requires_grad=True)
    assert duq.gradient_penalty(x.square().log(), x).tolist() == pytest.approx([0.25, 4])


def test_screening_gives_its_reason():
    kernels = torch.tensor([[0.9, 0.1], [0.9, 0.5], [0.6, 0.0], [1, 0.1]])
    reasons = duq.screened(Wrapped(nn.Identity(), lambda x: x.where(x < 1, torch.nan), torch.log)).reasons(kernels)
    assert reasons == ["accepted", "ambiguous", "out of distribution", "invalid scores"]
