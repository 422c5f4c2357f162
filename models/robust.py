"""Adversarial training: a deep-RBF that may reject attacked inputs, and a softmax network on the same budget."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from rejectbench.models.certified import THRESHOLD, accepted_and_right, growing, wide_rbf
from rejectbench.models.classifier import Classifier
from rejectbench.models.cnn import with_softmax_confidence
from rejectbench.models.intervals import Box, box_around
from rejectbench.models.networks import WIDE_FEATURES, Shape, wide_convnet
from rejectbench.models.output_functions import compute_lenet5_outputs
from rejectbench.models.spec import ModelSpec, Recipe, register_model

ScoreLoss = Callable[[Tensor, Tensor], Tensor]

RECIPE = Recipe(epochs=16, learning_rate=0.004, max_gradient_norm=10, bfloat16=True)
EQUAL_COVERAGE = "@cov96.96"  # what rbf-robust accepts of the held-out images
_STEP_SIZES = (0.5, 0.5, 0.5, 0.25, 0.25)  # as shares of each pixel's range


def wide_cnn(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(*wide_convnet(shape), nn.Linear(WIDE_FEATURES, classes))


def right_or_rejected(scores: Tensor, labels: Tensor) -> Tensor:
    """Eq. 3.2 for an attacked input: it is a negative example for every class but its own."""
    columns = pad(scores.float(), (0, 1), value=-THRESHOLD).log_softmax(dim=1)
    return -torch.logaddexp(columns.gather(1, labels[:, None])[:, 0], columns[:, -1]).mean()


def adversarial_loss(
    network: Any, x: Tensor, labels: Tensor, progress: Tensor, clean: ScoreLoss, attacked: ScoreLoss, eps: float
) -> Tensor:
    """The attack searches behind the network's `Ramp`, whose flat parts would hide its gradient."""
    ramp, rest = network[0], network[1:]
    points = _worst_in(box_around(x, growing(eps, progress)).map(ramp), rest, lambda s: attacked(s, labels))
    on_clean, on_attacked = rest(torch.cat([ramp(x), points])).chunk(2)
    return clean(on_clean, labels) + attacked(on_attacked, labels)


def _worst_in(box: Box, network: nn.Module, loss: Callable[[Tensor], Tensor]) -> Tensor:
    points = torch.lerp(box.lower, box.upper, torch.rand_like(box.lower))
    network.eval()
    for size in _STEP_SIZES:
        (gradient,) = torch.autograd.grad(loss(network(points.requires_grad_())), points)
        points = points.detach().addcmul(box.upper - box.lower, gradient.sign(), value=size).clamp(*box)
    network.train()
    return points


def softmax_loss(scores: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(scores.float(), labels)


register_model(
    ModelSpec(
        "rbf-robust",
        wide_rbf,
        partial(adversarial_loss, clean=accepted_and_right, attacked=right_or_rejected, eps=0.3),
        RECIPE,
        partial(Classifier, threshold=-5.0),  # stricter than in training, which lowers the robust risk
        compute_lenet5_outputs,
    )
)
register_model(
    ModelSpec(
        "cnn-robust",
        wide_cnn,
        partial(adversarial_loss, clean=softmax_loss, attacked=softmax_loss, eps=0.3),
        RECIPE,
        with_softmax_confidence,
        benchmarked=("", EQUAL_COVERAGE),
    )
)
