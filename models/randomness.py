"""Detecting randomized models."""

import torch
from torch import Tensor

from rejectbench.models.classifier import Classifier
from rejectbench.models.seeding import compute_rng_hash
from rejectbench.models.tracing import record_trace

_GPU_TOLERANCE = 1e-4  # of the outputs' spread: a GPU's unordered sums differ between calls


@torch.no_grad()
def is_randomized(classifier: Classifier, x: Tensor) -> bool:
    """Return whether the model draws random numbers, even if its outputs on `x` don't change.

    A global generator shows in its state, and a private one in the constants of the trace.
    """

    def compute_output(x: Tensor) -> Tensor:
        reading = classifier.read(x)
        return torch.column_stack([*reading, classifier.slack(reading, reading.scores.argmax(dim=1))])

    first = compute_output(x).nan_to_num(0, 0, 0)  # it may fill caches, or seed a generator
    rng_hash = compute_rng_hash(x.device)
    first_trace, second_trace = record_trace(compute_output, x), record_trace(compute_output, x)
    if compute_rng_hash(x.device) != rng_hash or not first_trace.matches_trace(second_trace):
        return True
    # Untraced again, since tracing turns off fused kernels such as attention's.
    spread = (first - first.mean(dim=0)).abs().max() if len(first) > 1 else first.abs().max()
    tolerance = _GPU_TOLERANCE * spread if x.is_cuda else 0
    return bool(((compute_output(x).nan_to_num(0, 0, 0) - first).abs() > tolerance).any())
