"""Two-dimensional toys: the first paper's Figure 3 and the second's two moons."""

__lazy_modules__ = ["sklearn.datasets"]

from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_blobs, make_moons
from torch import Tensor, nn

from rejectbench.bench.harness.workers import Site
from rejectbench.models import losses
from rejectbench.models.classifier import Classifier
from rejectbench.models.duq import KernelHead, duq_loss
from rejectbench.models.heads import RBFHead
from rejectbench.models.networks import Shape, mlp
from rejectbench.models.rules import softmax_confidence
from rejectbench.models.spec import ModelSpec, Recipe, on_distances
from rejectbench.models.training import train

MOON_MODELS = ("rbf, no penalty", "rbf, with penalty", "softmax")


def decision_surfaces(site: Site) -> pd.DataFrame:
    """Three blobs, and what three classifiers on one hidden layer answer all around them."""
    x, labels = _tensors(*make_blobs(900, centers=[(0, 2), (-1.8, -1), (1.8, -1)], cluster_std=0.55, random_state=0))
    recipe, fit = Recipe(epochs=100, learning_rate=0.02, batch_size=200), slice(600)
    softmax = train(ModelSpec("toy", lambda shape, classes: mlp(2, 32, classes), recipe=recipe), x[fit], labels[fit], 3)
    rbf = train(
        ModelSpec("toy", _toy_rbf, on_distances(losses.metric_learning, margin=5), recipe), x[fit], labels[fit], 3
    )
    classifiers = {
        "softmax": Classifier(softmax),
        "softmax, rejecting below 0.9": Classifier(softmax, 0.9, softmax_confidence),
        "deep-RBF": Classifier(rbf, float(rbf(x[600:]).detach().amax(dim=1).quantile(0.02))),
    }
    grid = _grid((-7, 7), (-7, 7), 141)
    frames = [
        _points(grid, model=name, answer=model.decide(model.read_batched(grid))) for name, model in classifiers.items()
    ]
    return pd.concat([*frames, _points(x[fit], model="data", answer=labels[fit])])


def _toy_rbf(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(mlp(2, 32), nn.ReLU(), RBFHead(32, classes, dimensions=None))


def _moon_rbf(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(mlp(2, 80, 80, 80), KernelHead(80, classes, centroid_size=2, sigma=0.3))


def _moon_softmax(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(mlp(2, 80, 80, 80, 2), nn.Linear(2, classes))  # a 2-D layer, so that it can be drawn


def two_moons(name: str, site: Site) -> pd.DataFrame:
    """For test points, far points, the centroids and a grid: the confidence and the hidden representation.

    (u0, v0) and (u1, v1) are the two classes' spaces; the softmax network has one space, given twice.
    """
    recipe, is_rbf = Recipe(epochs=100, learning_rate=0.001, batch_size=64), name != "softmax"
    loss = partial(duq_loss, penalty=5.0 if name == "rbf, with penalty" else 0.0)
    spec = ModelSpec(name, _moon_rbf, loss, recipe) if is_rbf else ModelSpec(name, _moon_softmax, recipe=recipe)
    extractor, head = (
        train(spec, *_tensors(*make_moons(1000, noise=0.1, random_state=0)), 2).requires_grad_(False).children()
    )
    test, labels = _tensors(*make_moons(500, noise=0.1, random_state=1))
    far = torch.tensor([2.2, 1.6]) + 0.15 * torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
    frames = []
    for kind, x, label in (("test", test, labels), ("far", far, -1), ("grid", _grid((-2.5, 3.5), (-2.5, 3), 71), -1)):
        features = extractor(x)
        scores = head(features)
        spaces = head.embed(features).flatten(1) if isinstance(head, KernelHead) else features.repeat(1, 2)
        confidence = scores.amax(dim=1).exp() if is_rbf else softmax_confidence(scores)
        hidden = {} if kind == "grid" else dict(zip(("u0", "v0", "u1", "v1"), spaces.T, strict=True))
        frames.append(_points(x, kind=kind, label=label, answer=scores.argmax(dim=1), confidence=confidence, **hidden))
    if isinstance(head, KernelHead):
        frames.append(
            pd.DataFrame([head.centroids.flatten().tolist()], columns=["u0", "v0", "u1", "v1"]).assign(kind="centroid")
        )
    return pd.concat(frames).assign(model=name).round(4)


def _tensors(x: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(x).float(), torch.from_numpy(labels).long()


def _grid(across: tuple[float, float], up: tuple[float, float], steps: int) -> Tensor:
    return torch.cartesian_prod(torch.linspace(*across, steps), torch.linspace(*up, steps))


def _points(x: Tensor, **columns: object) -> pd.DataFrame:
    values = {name: value.numpy() if isinstance(value, Tensor) else value for name, value in columns.items()}
    return pd.DataFrame({"x": x[:, 0].numpy().round(3), "y": x[:, 1].numpy().round(3), **values})
