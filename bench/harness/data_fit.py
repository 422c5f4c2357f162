"""Checks that a user's model and the data agree on the layout, the number of classes and the labels."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc
from torch import Tensor

from rejectbench.bench.data.dataset import Dataset
from rejectbench.bench.harness.judge import Judge
from rejectbench.errors import BadInput
from rejectbench.models.classifier import Classifier
from rejectbench.models.rules import Condition, best_score
from rejectbench.models.seeding import fork_seeded_rng

_MAX_INPUT_COUNT = 500
_SIGNIFICANCE = 0.02  # six inputs that all point the same way
_MIN_RELABELED_ACCURACY = 0.6  # below it, a better matching is more likely the confusion of a weak model
_MIN_EXTRA_COLUMN_ERRORS = 5
_MIN_LAYOUT_GAIN = 0.15  # in accuracy; an untrained model can gain less by chance
_LAYOUT_MESSAGE = "It expects images with their channels last. Give --layout NHWC, or layout='NHWC' in Python."


def check_data_fit(judge: Judge, data: Dataset) -> None:
    """Raise `BadInput` if the clean predictions contradict what was inferred about the data."""
    pixel_count = data.test.x[0].numel()
    min_count = min(_MAX_INPUT_COUNT, 64 + 4 * data.test_classes) if data.labels_inferred_from else 8
    x, labels = data.sample_test(max(min_count, min(_MAX_INPUT_COUNT, 1_000_000 // pixel_count)))
    with fork_seeded_rng(0, judge.device):
        classifier, scores = judge.classifier, judge.read(x).scores
    predictions, class_count = scores.argmax(dim=1).cpu(), scores.shape[1]
    if class_count < data.test_classes:
        hint = " Give the model's classes with --class-names." * bool(data.labels_inferred_from)
        raise BadInput(f"It gives {class_count} scores, but the labels go up to {data.test_classes - 1}.{hint}")
    if (
        classifier.layout is None
        and x.dim() == 4
        and x.shape[1] > 1
        and _is_better_permuted(classifier, x, labels, predictions, data)
    ):
        raise BadInput(_LAYOUT_MESSAGE)
    if data.labels_inferred_from and _contradicts_labels(predictions.numpy(), labels.numpy(), class_count, data):
        raise BadInput(
            f"Its clean predictions contradict the labels that were inferred from the directory names "
            f"(as {data.labels_inferred_from}). Give its {class_count} classes in label order with --class-names."
        )
    if data.class_names and class_count not in (len(data.class_names), len(data.class_names) + 1):
        raise BadInput(f"It gives {class_count} scores, but --class-names has {len(data.class_names)} names.")
    if _has_extra_column(classifier, scores, labels, data):
        raise BadInput(
            f"Its last output column, of {class_count}, is no class of the data. Declare a reject class with "
            "Classifier(reject_column=-1), or return a selection score from a detector. If it is a class, "
            f"list all {class_count} with --class-names."
        )


def check_layout(classifier: Classifier, x: Tensor, cause: Exception) -> None:
    """Raise `BadInput` if the model fails on `x` as it is, but runs with the channels last."""
    if (
        classifier.layout is None
        and _try_predict(classifier, x, "NCHW") is None
        and _try_predict(classifier, x, "NHWC") is not None
    ):
        raise BadInput(_LAYOUT_MESSAGE) from cause


def _is_better_permuted(classifier: Classifier, x: Tensor, labels: Tensor, predictions: Tensor, data: Dataset) -> bool:
    is_correct = predictions == labels
    if is_correct.float().mean() > 1 - _MIN_LAYOUT_GAIN or (permuted := _try_predict(classifier, x, "NHWC")) is None:
        return False
    is_permuted_correct = permuted == labels
    if data.labels_inferred_from:  # they may be in the wrong order too
        is_correct, is_permuted_correct = (_match_labels(values, labels) for values in (predictions, permuted))
    gained_count, lost_count = int(is_permuted_correct[~is_correct].sum()), int(is_correct[~is_permuted_correct].sum())
    has_large_gain = gained_count - lost_count >= _MIN_LAYOUT_GAIN * len(x) and gained_count > 3 * lost_count
    return has_large_gain and _is_significant(gained_count, lost_count)


def _match_labels(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return which predictions are correct under the best one-to-one matching of labels to predicted classes."""
    (_, rows), (_, columns) = labels.unique(return_inverse=True), predictions.unique(return_inverse=True)
    confusion = np.zeros((len(labels), len(labels)))
    np.add.at(confusion, (rows.numpy(), columns.numpy()), 1)
    return torch.from_numpy(linear_sum_assignment(confusion, maximize=True)[1])[rows] == columns


def _try_predict(classifier: Classifier, x: Tensor, layout: str) -> Tensor | None:
    try:
        with fork_seeded_rng(0, classifier.input_device):  # the same draws for either layout
            return classifier.replace(layout=layout).read_batched(x).scores.argmax(dim=1).cpu()
    except Exception:  # users' code can reject a shape in any way
        return None


def _is_significant(gained_count: int, lost_count: int) -> bool:
    return gained_count > 0 and bool(bdtrc(gained_count - 1, gained_count + lost_count, 0.5) < _SIGNIFICANCE)


def _contradicts_labels(predictions: np.ndarray, labels: np.ndarray, class_count: int, data: Dataset) -> bool:
    present_labels, rows = np.unique(labels, return_inverse=True)
    confusion = np.zeros((len(present_labels), class_count))
    np.add.at(confusion, (rows, predictions), 1)
    is_diagonal = present_labels[:, None] == np.arange(class_count)
    correct_counts = confusion[is_diagonal]
    if data.labels_inferred_from == "sorted names" and class_count != data.classes:
        # A missing directory shifts every later label, so each label must be confirmed.
        return bool((correct_counts < confusion.max(axis=1)).any())
    if correct_counts.sum() > len(labels) * (1 / class_count + 0.05):
        # Above chance, a single wrong prediction is an ordinary error and no evidence.
        evidence = np.where(is_diagonal | (confusion > 1), confusion, 0)
    else:
        evidence = confusion
    _, matched_classes = linear_sum_assignment(evidence + 0.1 * is_diagonal, maximize=True)
    is_affected = (matched_classes != present_labels) | (correct_counts == 0)
    relabeled_count = evidence[np.arange(len(evidence)), matched_classes][is_affected].sum()
    is_accurate = relabeled_count >= _MIN_RELABELED_ACCURACY * confusion[is_affected].sum()
    return is_accurate and _is_significant(int(relabeled_count), int(correct_counts[is_affected].sum()))


@torch.no_grad()
def _has_extra_column(classifier: Classifier, scores: Tensor, labels: Tensor, data: Dataset) -> bool:
    class_count = scores.shape[1]
    if data.class_names or (data.builtin_name and data.classes == class_count - 1):
        return class_count == data.classes + 1
    if class_count == data.test_classes:
        return False
    others_sum_to_one = ((scores[:, :-1].sum(dim=1) - 1).abs() < 1e-4).all() and (scores[:, -1].abs() > 1e-2).any()
    hidden_errors = (scores.argmax(dim=1) == class_count - 1).cpu() & (scores[:, :-1].argmax(dim=1).cpu() == labels)
    wins_often = class_count == data.test_classes + 1 and hidden_errors.sum() >= max(
        _MIN_EXTRA_COLUMN_ERRORS, len(labels) / 5
    )
    return bool(others_sum_to_one or wins_often) or any(
        _reads_last_column(part, scores) for part in classifier.conditions
    )


def _reads_last_column(condition: Condition, scores: Tensor) -> bool:
    """Return whether the confidence is a function of the last column alone."""
    if type(condition) is not Condition or condition.confidence is best_score:
        return False
    is_last = torch.arange(scores.shape[1], device=scores.device) == scores.shape[1] - 1
    changed = scores / 2 + 0.1
    original, others_changed, last_changed = (
        condition.confidence(values)
        for values in (scores, scores.where(is_last, changed), changed.where(is_last, scores))
    )
    return torch.equal(original, others_changed) and not torch.equal(original, last_changed)
