"""A deep-RBF trained on its interval bounds, so that its robustness can be proved."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, softplus

from rejectbench.models.classifier import Classifier
from rejectbench.models.heads import RBFHead
from rejectbench.models.intervals import Box, box_around, offset_sizes, through_weights
from rejectbench.models.losses import is_label
from rejectbench.models.networks import WIDE_FEATURES, Shape, wide_convnet
from rejectbench.models.output_functions import compute_lenet5_outputs
from rejectbench.models.spec import ModelSpec, Recipe, register_model

THRESHOLD = 6.0  # on the smallest distance. It is fixed in training, and the distances adapt to it.


def wide_rbf(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(*wide_convnet(shape), RBFHead(WIDE_FEATURES, classes, dimensions=8))


def accepted_and_right(scores: Tensor, labels: Tensor) -> Tensor:
    """Eq. 2.6: cross-entropy with the threshold as one more class."""
    return cross_entropy(pad(scores.float(), (0, 1), value=-THRESHOLD), labels)


def growing(eps: float, progress: Tensor) -> Tensor:
    """A network that meets the whole budget at once learns to reject everything."""
    return eps * (progress / 0.2).clamp(max=1)


def certified_loss(network: Any, x: Tensor, labels: Tensor, progress: Tensor, eps: float) -> Tensor:
    """The clean input is accepted and right, and every wrong class is beyond the threshold in the whole box.

    Asking instead that wrong classes be further than the true one leaves rejection unused, and proves less.
    """
    *layers, head = network
    features, box = _with_batch_statistics(layers, x, box_around(x, growing(eps, progress)))
    nearest = offset_sizes(head, box).lower.float().sum(dim=2)
    intruders = (THRESHOLD - nearest).masked_fill(is_label(nearest, labels), -torch.inf)
    return accepted_and_right(head(features), labels) + softplus(intruders.logsumexp(dim=1)).mean()


def _with_batch_statistics(layers: list[Any], x: Tensor, box: Box) -> tuple[Tensor, Box]:
    """The clean features and their bounds. The clean batch's BatchNorm is folded into the layer before it."""
    for before, layer in zip([None, *layers], layers, strict=False):
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            assert before is not None
            rows = x.movedim(1, -1).flatten(0, -2).float()
            mean = rows.mean(dim=0)
            scale = layer.weight * ((rows.square().mean(dim=0) - mean.square()).relu() + layer.eps).rsqrt()
            weight = before.weight * scale.view(-1, *[1] * (before.weight.dim() - 1))
            box = through_weights(before, weight, layer.bias - mean * scale, box)
        elif not isinstance(layer, nn.Conv2d | nn.Linear):
            box = box.map(layer)
        x = layer(x)
    return x, box


register_model(
    ModelSpec(
        "rbf-certified",
        wide_rbf,
        partial(certified_loss, eps=0.3),
        Recipe(epochs=50, learning_rate=0.004, batch_size=256, jitter=0.09, max_gradient_norm=10, bfloat16=True),
        partial(Classifier, threshold=-THRESHOLD),
        compute_lenet5_outputs,
    )
)
