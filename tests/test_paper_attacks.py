"""The first paper's attacks, against Foolbox 1.1.0's stored results and against a linear model."""

import pandas as pd
import pytest
import torch
from helpers import ROOT, executor, linear_problem, untargeted
from torch import nn

from rejectbench import Classifier, load_weights
from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.goal import Goal

FIXTURES = ROOT / "tests" / "fixtures" / "foolbox1"


class FixtureNetwork(nn.Module):
    def __init__(self, is_rbf):
        super().__init__()
        blocks = [
            (nn.Conv2d(i, o, 5, padding=2), nn.BatchNorm2d(o), nn.ReLU(), nn.MaxPool2d(2))
            for i, o in ((1, 16), (16, 32))
        ]
        self.body = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(1568, 10))
        self.head = nn.Linear(10, 20) if is_rbf else None

    def forward(self, x):
        features = self.body(x)
        return features if self.head is None else -self.head(features).view(-1, 10, 2).abs().sum(dim=2)


def beside_foolbox(model, attack, mnist):
    """Foolbox's rows, with our verdict and our distortion as a multiple of theirs."""
    network = load_weights(FixtureNetwork(model == "rbf"), FIXTURES / f"{model}.safetensors")
    classifier = Classifier(network, -272 if model == "rbf" else None)
    rows = pd.read_csv(FIXTURES / f"{model}.csv").query("attack == @attack")
    index, labels, targets = (torch.tensor(rows[column].tolist()) for column in ("index", "label", "target"))
    x, goal = mnist.test.x[index] / 255, Goal(labels, targets, index, "l2")
    points = ATTACKS[attack](executor(classifier, mnist.test.x[:64] / 255), x, goal)
    rmsd = (points - x).flatten(1).square().mean(dim=1).sqrt().numpy()
    return rows.assign(ours=goal.reached(classifier.predict(points)).numpy(), ratio=(rmsd + 1e-9) / (rows.rmsd + 1e-9))


@pytest.mark.parametrize("model", ["cnn", "rbf"])
@pytest.mark.parametrize("attack", ["fgsm", "ga", "igsa"])
def test_sweeps_give_foolboxs_verdicts_and_distortions(model, attack, mnist):
    rows = beside_foolbox(model, attack, mnist)
    assert len(rows) == 450 and (rows.ours == rows.success).mean() >= 0.998
    error = (rows.ratio[rows.ours].dropna() - 1).abs()
    assert error.quantile(0.9) < 1e-3 and error.max() < 0.05


@pytest.mark.parametrize("model", ["cnn", "rbf"])
def test_lbfgs_finds_every_pair_at_foolboxs_distortion(model, mnist):
    rows = beside_foolbox(model, "lbfgs", mnist)
    assert len(rows) == 90 and rows.ours.all()
    assert rows.ratio.median() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("attack", "norm", "slack"),
    [("fgsm", torch.inf, 1.1e-3), ("igsa", torch.inf, 5e-3), ("ga", 2, 9e-3), ("lbfgs", 2, 6e-3)],
)
def test_a_two_class_linear_model_falls_at_its_known_distance(attack, norm, slack):
    network, x, y = linear_problem(classes=2, inputs=16)
    with torch.no_grad():
        slope = (network[1].weight[0] - network[1].weight[1]).norm(p=2 if norm == 2 else 1)
        exact = network(x).diff().abs()[:, 0] / slope
    points = ATTACKS[attack](executor(network, x), x, untargeted(y, "l2"))
    excess = (points - x).flatten(1).norm(p=norm, dim=1) - exact
    assert (network(points).argmax(dim=1) != y).all()
    assert excess.min() > -1e-6 and excess.max() < slack
