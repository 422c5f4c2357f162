"""The distance-aware RBF network of Cramer and Allen, after van Amersfoort et al.'s DUQ."""

import dataclasses
import math
from functools import partial

import torch
from torch import Tensor, nn

from rejectbench.models.classifier import Classifier
from rejectbench.models.cnn import CNN
from rejectbench.models.heads import KernelHead
from rejectbench.models.losses import is_label
from rejectbench.models.negatives import distorted, with_negatives
from rejectbench.models.networks import Shape, convnet
from rejectbench.models.rules import AMBIGUOUS, OUT_OF_DISTRIBUTION, Condition
from rejectbench.models.spec import Loss, ModelSpec, Recipe, register_model

_PIXEL_STD = 0.3081  # MNIST's


def one_vs_rest(log_kernels: Tensor, labels: Tensor) -> Tensor:
    """Binary cross-entropy of each kernel, summed over the classes. It is taken from log K, as K underflows."""
    log_complements = torch.log(-torch.expm1(log_kernels.clamp(max=-1e-6)))
    return -torch.where(is_label(log_kernels, labels), log_kernels, log_complements).sum(dim=1).mean()


def gradient_penalty(log_kernels: Tensor, x: Tensor, pixel_std: float = 1.0) -> Tensor:
    """(|grad sum_c K_c| - 1)^2 (eq. 4) for each input, as if `x` had been divided by `pixel_std`."""
    (gradient,) = torch.autograd.grad(log_kernels.exp().sum(), x, create_graph=True)
    return (pixel_std * gradient.flatten(1).norm(dim=1) - 1).square()


def duq_loss(
    network: nn.Sequential, x: Tensor, labels: Tensor, progress: Tensor, penalty: float, pixel_std: float = 1.0
) -> Tensor:
    """For a network of a feature extractor and a `KernelHead`. It also moves the centroids.

    A label of -1 marks a negative example, which every kernel should miss. It gets no penalty.
    """
    extractor, head = network
    assert isinstance(head, KernelHead)
    x = x.detach().requires_grad_(penalty > 0)
    features = extractor(x)
    log_kernels = head(features)
    head.update_centroids(features, labels)
    loss = one_vs_rest(log_kernels, labels)
    if not penalty:
        return loss
    is_real = labels >= 0
    return loss + penalty * (gradient_penalty(log_kernels, x, pixel_std) * is_real).sum() / is_real.sum()


def duq_loss_with_negatives(
    network: nn.Sequential, x: Tensor, labels: Tensor, progress: Tensor, penalty: float, pixel_std: float
) -> Tensor:
    """The penalty alone rejects foreign images only at a weight that rejects one digit in seven too."""
    x, labels = with_negatives(x, labels, distorted(x[: (len(x) + 1) // 2]))
    return duq_loss(network, x, labels, progress, penalty, pixel_std)


def log_snr(log_kernels: Tensor) -> Tensor:
    """log(max K / sum K). For a softmax network's logits, this is its log-confidence too."""
    return log_kernels.log_softmax(dim=1).amax(dim=1)


def screened(network: nn.Module, confidence: float = 0.7, snr: float = 0.7) -> Classifier:
    """Accept when the best kernel and its share of all kernels are both high enough. The scores are log K."""
    conditions = [
        Condition(math.log(confidence), reason=OUT_OF_DISTRIBUTION),
        Condition(math.log(snr), log_snr, reason=AMBIGUOUS),
    ]
    return Classifier(network, conditions=conditions)


def screened_softmax(network: nn.Module, confidence: float = 0.7, snr: float = 0.7) -> Classifier:
    """The same screening on softmax outputs. They sum to one, so their confidence and SNR are one number."""
    conditions = [
        Condition(math.log(confidence), log_snr, reason=OUT_OF_DISTRIBUTION),
        Condition(math.log(snr), log_snr, reason=AMBIGUOUS),
    ]
    return Classifier(network, conditions=conditions)


def duq_network(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(convnet(shape, 128), KernelHead(128, classes, 64, sigma=0.1))


_LOSSES: dict[str, Loss] = {
    "duq": partial(duq_loss_with_negatives, penalty=1.0, pixel_std=_PIXEL_STD),
    "duq-paper": partial(duq_loss, penalty=20.0, pixel_std=_PIXEL_STD),
    "duq-nopenalty": partial(duq_loss, penalty=0.0),
}
for name, loss in _LOSSES.items():
    register_model(ModelSpec(name, duq_network, loss, Recipe(5, 0.003), screened))
register_model(
    dataclasses.replace(CNN, name="cnn-screened", classifier=screened_softmax, benchmarked=(), weights_name="cnn")
)
