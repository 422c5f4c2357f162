"""The key under which a model's results are cached."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.hashing import compute_hash, create_transient_key
from rejectbench.models.classifier import Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.tracing import record_trace, record_verified_trace
from rejectbench.sources import compute_source_hash, is_package_file


class ModelIdentity(NamedTuple):
    operations_hash: str  # of the operations and constants that the model runs on a fixed input
    key: str


def identify_model(classifier: Classifier, references: Tensor, source_path: Path | None) -> ModelIdentity:
    """The key is transient unless the model comes from a file, and its trace determines it.

    source_path: the file that built or registered the model; None for a live Python object.
    """

    def run_model(x: Tensor) -> list[object]:
        reading = classifier.read(x)
        predictions = reading.scores.argmax(dim=1)
        confidences = [condition.measure(reading, predictions) for condition in classifier.conditions]
        log_outputs = classifier.log_outputs and classifier.log_outputs(classifier, reading)
        return [reading, confidences, log_outputs, [(part.threshold, part.reason) for part in classifier.conditions]]

    x = to_float_inputs(references[:2]).to(classifier.input_device)
    with fork_seeded_rng(0, x.device), torch.no_grad():
        run_model(x.clone())  # what the first call computes once is a constant from then on
        trace = record_verified_trace(run_model, x, classifier)
    operations_hash = trace.compute_hash()
    if source_path is None or not trace.is_complete:
        return ModelIdentity(operations_hash, create_transient_key())
    try:
        with fork_seeded_rng(0, x.device), torch.enable_grad():
            gradient_trace = record_trace(run_model, x.clone().requires_grad_())
    except RuntimeError:
        return ModelIdentity(operations_hash, create_transient_key())
    if not gradient_trace.is_complete or gradient_trace.has_custom_gradients:
        return ModelIdentity(operations_hash, create_transient_key())
    gradient_hash = operations_hash if gradient_trace.matches_trace(trace) else gradient_trace.compute_hash()
    source_hash = None if is_package_file(source_path) else compute_source_hash(source_path)
    return ModelIdentity(operations_hash, compute_hash(operations_hash, gradient_hash, source_hash, references))


def compute_weights_hash(classifier: Classifier) -> str:
    """Stored results contain this hash, so what it covers must not change: it leaves out the rule's modules."""
    state = classifier.state_dict()
    return compute_hash(
        [value for key, value in state.items() if isinstance(value, Tensor) and not key.startswith("rule_module_")]
    )
