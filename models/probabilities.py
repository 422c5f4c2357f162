"""The deep-RBF output layers of Habib Zadeh et al., as logarithms: exp(-d) is below what float32 holds.

Each takes distances [batch, classes] and gives [batch, classes + 1], the last column being "reject".
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus


def soft_ml_log_outputs(distances: Tensor, lambda_eval: float) -> Tensor:
    """Eqs. 3.5 and 3.6. These outputs don't sum to one."""
    nearness = softplus(lambda_eval - distances)
    return pad(nearness - distances, (0, 1)) - nearness.sum(dim=1, keepdim=True)


def lenet5_log_outputs(distances: Tensor, threshold: float) -> Tensor:
    """Eq. 3.9: a softmax over the classes and the threshold."""
    return torch.log_softmax(pad(-distances, (0, 1), value=-threshold), dim=1)


def threshold_from_lambda(lambda_eval: float) -> float:
    """Eq. 3.7, rearranged to T = log((1 + sqrt(1 + 4 e^lambda)) / 2): about half of lambda."""
    log_root = np.logaddexp(0, lambda_eval + math.log(4)) / 2
    return float(np.logaddexp(0, log_root) - math.log(2))


def lambda_from_threshold(threshold: float) -> float:
    """The inverse of eq. 3.7, for a distance threshold above zero."""
    return 2 * threshold + math.log(-math.expm1(-threshold))
