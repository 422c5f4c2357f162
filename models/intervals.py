"""Interval arithmetic through layers: bounds on every output, over a whole box of inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rejectbench.models.heads import RBFHead
from rejectbench.models.networks import Ramp

# No output of these falls when an input rises, so they map the box's two corners to its bounds.
MONOTONE_LAYERS = (
    *(Ramp, nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout2d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
)


class NotCertifiable(Exception):
    """The network has a step for which there are no bounds."""


class Box(NamedTuple):
    lower: Tensor
    upper: Tensor

    def map(self, monotone: Callable[[Tensor], Tensor]) -> "Box":
        return Box(monotone(self.lower), monotone(self.upper))


def box_around(x: Tensor, eps: float | Tensor) -> Box:
    """The pixels within `eps` in L-inf."""
    return Box((x - eps).clamp(min=0), (x + eps).clamp(max=1))


def through(layer: Any, box: Box) -> Box:
    """For a layer in eval mode. Types are matched exactly, since a subclass may compute anything."""
    kind = type(layer)
    if kind in MONOTONE_LAYERS:
        return box.map(layer)
    if kind in (nn.Linear, nn.Conv1d, nn.Conv2d):
        return through_weights(layer, layer.weight, layer.bias, box)
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and layer.running_mean is not None:
        ends = box.map(layer)  # a negative scale swaps them
        return Box(torch.minimum(*ends), torch.maximum(*ends))
    if kind is RBFHead:
        nearest, furthest = offset_sizes(layer, box)
        return Box(-furthest.pow(layer.p).sum(dim=2), -nearest.relu().pow(layer.p).sum(dim=2))
    raise NotCertifiable(kind.__name__)


def through_weights(layer: Any, weight: Tensor, bias: Tensor | None, box: Box) -> Box:
    """A linear layer or a convolution, with these weights in place of its own."""
    apply = linear if isinstance(layer, nn.Linear) else layer._conv_forward
    centre = apply(box.upper + box.lower, weight / 2, bias)
    radius = apply(box.upper - box.lower, weight.abs() / 2, None)
    return Box(centre - radius, centre + radius)


def offset_sizes(head: RBFHead, features: Box) -> Box:
    """Bounds on |A_k^T f + b_k|, [batch, classes, dimensions].

    Where an offset may be zero its lower bound is left negative, which gives training a gradient.
    """
    if head.projection is None:
        lower, upper = features.map(head.offsets)
    else:
        lower, upper = (end.unflatten(1, (head.classes, -1)) for end in through(head.projection, features))
    return Box(torch.maximum(lower, -upper), torch.maximum(upper, -lower))
