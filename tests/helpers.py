"""Small models whose answers are known."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from rejectbench import evaluate
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.models.classifier import as_classifier
from rejectbench.models.precision import bfloat16_is_faster

ROOT = Path(__file__).resolve().parents[1]
needs_bfloat16 = pytest.mark.skipif(not bfloat16_is_faster(torch.device("cpu")), reason="needs a CPU with bfloat16")


class Wrapped(nn.Module):
    """after(network(before(x)))"""

    def __init__(self, network, before=lambda x: x, after=lambda scores: scores):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def linear_problem(shape=(1, 8, 8), classes=10, inputs=64):
    """A linear model, and images away from the box's walls, labelled by its own predictions."""
    generator = torch.Generator().manual_seed(0)
    x = 0.25 + 0.5 * torch.rand(inputs, *shape, generator=generator)
    layer = nn.Linear(x[0].numel(), classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
        layer.bias.copy_(-0.5 * layer.weight.sum(dim=1))
    network = nn.Sequential(nn.Flatten(), layer)
    return network, x, network(x).argmax(dim=1)


@torch.no_grad()
def exact_distances(network, x, y, norm):
    """To the nearest decision boundary of a linear model: the gap over the dual norm of the weights' difference."""
    weight, scores = network[1].weight, network(x)
    gaps = scores.gather(1, y[:, None]) - scores
    slopes = (weight[y][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    return (gaps / slopes).nan_to_num(torch.inf).amin(dim=1)


def tables(model, x, y, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return evaluate(model, x, y, **{"eps": 0.01, "cache": False} | options)


def fooled(model, x, y, **options):
    records = tables(model, x, y, **options)["records"]
    return (records[records.goal == "untargeted"].outcome == "fooled").tolist()


def executor(model, x):
    return Executor(as_classifier(model), x)


def untargeted(y, norm="linf", eps=torch.inf):
    return Goal(y, torch.full_like(y, ANY_WRONG), torch.arange(len(y), device=y.device), norm, eps)


def csv_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*.csv*")}


def assert_same_function(ours, theirs, x):
    results = []
    for layer in (ours, theirs):
        inputs = x.clone().requires_grad_()
        outputs = layer(inputs)
        with torch.no_grad():
            without_gradient = layer(x.clone())
        results.append((outputs, without_gradient, *torch.autograd.grad(outputs.sin().sum(), inputs)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def edit_file(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def list_uncached_jobs(cli, command):
    result = cli(f"{command} --dry-run")
    assert result.status == 0, result.err
    return [line for line in result.out.splitlines() if line.startswith("to run")]


def evaluate_row(model, x=None, y=None, **options):
    """Return the first row of the leaderboard."""
    return tables(model, x, y, **options)["leaderboard"].iloc[0]
