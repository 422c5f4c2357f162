"""Output layers, as logarithms. RoC is the ratio of their values before and after an attack."""

import math
import statistics

import torch
from torch import Tensor

from rejectbench.models import probabilities
from rejectbench.models.classifier import Classifier, OutputFunction
from rejectbench.models.heads import FixedCodeHead, KernelHead, RBFHead
from rejectbench.models.rules import Reading, best_score

_NO_THRESHOLD = 1e6  # eq. 3.9 needs a threshold; no distance comes near this one


def compute_softmax_outputs(classifier: Classifier, reading: Reading) -> Tensor:
    return reading.scores.log_softmax(dim=1)


def compute_probability_outputs(classifier: Classifier, reading: Reading) -> Tensor:
    return reading.scores.double().clamp(min=torch.finfo(reading.scores.dtype).tiny).log()


def compute_kernel_outputs(classifier: Classifier, reading: Reading) -> Tensor:
    return reading.scores


def compute_soft_ml_outputs(classifier: Classifier, reading: Reading) -> Tensor:
    if (threshold := _find_distance_threshold(classifier)) is None:
        return reading.scores  # log O_k of footnote 5; eq. 3.5 has no limit as lambda grows
    return probabilities.soft_ml_log_outputs(-reading.scores.double(), probabilities.lambda_from_threshold(threshold))


def compute_lenet5_outputs(classifier: Classifier, reading: Reading) -> Tensor:
    threshold = _find_distance_threshold(classifier) or _NO_THRESHOLD
    return probabilities.lenet5_log_outputs(-reading.scores.double(), threshold)


@torch.no_grad()
def infer_output_function(classifier: Classifier, x: Tensor) -> OutputFunction:
    """Return the output layer that suits the network's last layer. x: a few converted inputs."""
    scores = classifier.read_batched(x).scores
    if (scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-3).all():
        return compute_probability_outputs
    for module in classifier.network.modules() if (scores <= 0).all() else ():
        if isinstance(module, RBFHead | FixedCodeHead | KernelHead):
            return compute_kernel_outputs if isinstance(module, KernelHead) else compute_soft_ml_outputs
    return compute_softmax_outputs


def _find_distance_threshold(classifier: Classifier) -> float | None:
    """Return T of section 3.1, the largest distance that is accepted; of per-class thresholds, their mean."""
    for condition in classifier.active_conditions:
        if condition.confidence is best_score and condition.on_score_scale:
            threshold = condition.threshold
            return max(-(statistics.fmean(threshold) if isinstance(threshold, tuple) else threshold), math.ulp(1))
    return None
