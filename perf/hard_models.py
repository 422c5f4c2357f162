"""Models that are hard to attack: two published ones, and two of our own with masked gradients."""

from collections import OrderedDict
from pathlib import Path

import torch
from timing import load_or_train
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rejectbench.bench.data.named import named_dataset
from rejectbench.models.checkpoints import load_weights
from rejectbench.models.networks import Shape
from rejectbench.models.spec import ModelSpec, Recipe


def strided(shape: Shape = (1, 28, 28), classes: int = 10) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, classes)),
    )


def wong_kolter(folder: Path) -> nn.Module:
    """From vtjeng/MIPVerify_data, weights/mnist/WK17a/linf0.1, as a state dict."""
    return load_weights(strided(), folder / "wk17a_linf01.pth").eval()


def trades(folder: Path) -> nn.Module:
    """From yaodongyu/TRADES, checkpoints/model_mnist_smallcnn.pt."""
    features: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (inputs, outputs) in enumerate(((1, 32), (32, 32), (32, 64), (64, 64)), start=1):
        features |= {f"conv{number}": nn.Conv2d(inputs, outputs, 3), f"relu{number}": nn.ReLU()}
        features |= {} if number % 2 else {f"pool{number}": nn.MaxPool2d(2)}
    top = OrderedDict(
        fc1=nn.Linear(1024, 200), relu1=nn.ReLU(), fc2=nn.Linear(200, 200), relu2=nn.ReLU(), fc3=nn.Linear(200, 10)
    )
    parts = OrderedDict(feature_extractor=nn.Sequential(features), flatten=nn.Flatten(), classifier=nn.Sequential(top))
    return load_weights(nn.Sequential(parts), folder / "trades_smallcnn.pt").eval()


def single_step_loss(network: nn.Module, x: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
    """Training on one gradient step from a random start, which teaches a network to mislead gradients."""
    eps = 0.3 * (3 * progress).clamp(max=1)
    start = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(network(start), labels), start)
    attacked = (start.detach() + 1.25 * eps * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return cross_entropy(network(attacked), labels)


def single_step() -> nn.Module:
    spec, data = ModelSpec("single-step", strided, single_step_loss, Recipe(8, 0.004)), named_dataset("mnist")
    return load_or_train(spec, data)


class Steep(nn.Module):
    """Pushes pixels towards black or white, so that most have almost no gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(60 * (x - 0.5))


def saturated() -> nn.Module:
    return nn.Sequential(Steep(), single_step()).eval()
