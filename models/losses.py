"""The losses of Habib Zadeh et al., averaged over the batch. `distances` is [batch, classes] throughout."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus


def metric_learning(distances: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Pull the true class in and push the others past `margin` (eq. 3.1).

    A label of -1 marks a negative example, for which every class is pushed (eq. 3.2).
    """
    return torch.where(is_label(distances, labels), distances, (margin - distances).relu()).sum(dim=1).mean()


def soft_metric_learning(distances: Tensor, labels: Tensor, margin: float) -> Tensor:
    """`metric_learning` with a smooth hinge (eq. 3.3): the negative log-likelihood of eqs. 3.5 and 3.6."""
    return torch.where(is_label(distances, labels), distances, softplus(margin - distances)).sum(dim=1).mean()


def lenet5(distances: Tensor, labels: Tensor, margin: float) -> Tensor:
    """LeNet5's second strategy (eq. 2.6): the negative log-likelihood of eq. 3.9."""
    competition = pad(-distances, (0, 1), value=-margin).logsumexp(dim=1)
    return true_distance(distances, labels) + competition.mean()


def true_distance(distances: Tensor, labels: Tensor) -> Tensor:
    """LeNet5's first strategy (eq. 2.5). It collapses unless the head's vectors are fixed."""
    return distances.gather(1, labels[:, None]).mean()


def is_label(scores: Tensor, labels: Tensor) -> Tensor:
    """A [batch, classes] mask of each row's label. A negative label marks nothing."""
    return labels[:, None] == torch.arange(scores.shape[1], device=scores.device)
