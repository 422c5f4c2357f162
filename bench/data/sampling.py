"""Seeded selections of inputs: the held-out split, and the order in which test inputs are sampled."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

_SEED = 0
_HOLD_OUT_STRIDE = 12
_SIGNIFICANCE = 1e-4  # of each test for an ordered file; a false alarm only changes which fair sample is taken


def create_permutation(count: int) -> Tensor:
    # NumPy guarantees that the stream of `RandomState` never changes. Pretrained weights and stored runs rely on that.
    return torch.from_numpy(np.random.RandomState(_SEED).permutation(count))


def select_held_out_indices(labels: Tensor) -> Tensor:
    """Return a random twelfth of each class, in random order."""
    order, stride = create_permutation(len(labels)), min(_HOLD_OUT_STRIDE, len(labels))
    return order[labels[order].argsort(stable=True)[stride - 1 :: stride].sort().values]


def is_ordered_by_class(labels: Tensor) -> bool:
    """Return whether the order of `labels` rules out that the first inputs are a fair sample."""
    _, classes, counts = np.unique(labels.numpy(), return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return False
    is_sorted = bool((np.diff(classes) >= 0).all() or (np.diff(classes) <= 0).all())
    return is_sorted or _has_long_runs(classes, counts) or _has_uneven_classes(classes, counts)


def _has_long_runs(classes: np.ndarray, counts: np.ndarray) -> bool:
    """Compare the number of label changes with a binomial count, whose spread is at least a shuffled file's."""
    pair_count = len(classes) - 1
    change_probability = 1 - (counts * (counts - 1.0)).sum() / len(classes) / pair_count
    return bool(special.bdtr((np.diff(classes) != 0).sum(), pair_count, change_probability) < _SIGNIFICANCE)


def _has_uneven_classes(classes: np.ndarray, counts: np.ndarray) -> bool:
    """A Kolmogorov-Smirnov test of each class's positions, corrected for the number of classes."""
    input_count, positions = len(classes), classes.argsort(kind="stable")
    sizes = np.repeat(counts, counts).astype(float)
    ranks = np.arange(input_count) - np.repeat(counts.cumsum() - counts, counts)
    deviations = np.abs((ranks + 0.5) / sizes - (positions + 0.5) / input_count)
    statistic = (deviations * np.sqrt(sizes * input_count / (input_count - sizes))).max()
    return bool(len(counts) * special.kolmogorov(statistic) < _SIGNIFICANCE)
