"""Choosing thresholds. Give these functions data that will not be attacked or reported on."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rejectbench.errors import BadInput
from rejectbench.models.acceptance import AcceptanceScale
from rejectbench.models.classifier import REJECT, Classifier, as_classifier
from rejectbench.models.inputs import convert_labels, to_float_inputs
from rejectbench.models.isolation import isolate_classifier
from rejectbench.models.log_odds import to_log_odds
from rejectbench.models.precision import use_standard_settings
from rejectbench.models.rules import Reading
from rejectbench.models.seeding import fork_seeded_rng


class CrossValidated(NamedTuple):
    classifier: Classifier
    accuracy: float  # on folds that had no say in the threshold, with "negative" as one more class


class Calibration(NamedTuple):
    classifier: Classifier
    uses_log_odds: bool  # the thresholds are log-odds, because no probability could express them
    tie_message: str | None  # says how far tied confidences moved the result from the target


def calibrate(
    model: nn.Module,
    x: Any,
    labels: Any = None,
    *,
    accuracy: float | None = None,
    coverage: float | None = None,
    per_class: bool = False,
) -> Classifier:
    """A classifier that shares `model`'s network, with the strictest thresholds that meet the target on `x`.

    accuracy: the fraction that must be accepted and right. coverage: the fraction that must be accepted.
    per_class: one threshold for each predicted class; each accepts the same fraction of its class's predictions.
    """
    classifier = as_classifier(model)
    x = classifier.convert_inputs(x)
    labels = None if labels is None or accuracy is None else convert_labels(labels, len(x), "labels")
    with _prepare_classifier(classifier, x) as isolated:
        calibration = Calibrator(isolated, x).calibrate(labels, accuracy, coverage, per_class)
    if calibration.tie_message:
        warnings.warn(calibration.tie_message, stacklevel=2)
    return _copy_rule(calibration.classifier, classifier)


def calibrate_with_negatives(model: nn.Module, x: Any, labels: Any, negatives: Any, folds: int = 5) -> CrossValidated:
    """The threshold with the best accuracy when "negative" counts as a class (Habib Zadeh et al., section 4).

    Each fold in turn is left out while the others choose; the result is the median of their choices.
    """
    classifier = as_classifier(model)
    x, negatives = classifier.convert_inputs(x), classifier.convert_inputs(negatives, "negatives")
    if not 2 <= folds <= (max_folds := min(len(x), len(negatives))):
        raise BadInput(f"folds must be between 2 and min(len(x), len(negatives)) = {max_folds}, got {folds}.")
    expected = torch.cat([convert_labels(labels, len(x), "labels"), torch.full((len(negatives),), REJECT)])
    inputs = torch.cat([to_float_inputs(x).cpu(), to_float_inputs(negatives).cpu()])
    with _prepare_classifier(classifier, inputs) as isolated:
        calibrator = Calibrator(isolated, inputs)
        predictions, scores = calibrator.predictions, calibrator.scores
        gain_if_accepted = (predictions == expected).int() - (expected == REJECT).int()
        thresholds, correct_count = [], 0
        for fold in range(folds):
            is_used = torch.arange(len(expected)) % folds != fold
            order = scores[is_used].argsort(descending=True)
            accepted_count = int(gain_if_accepted[is_used][order].cumsum(dim=0).argmax()) + 1
            thresholds.append(_select_threshold(scores[is_used], accepted_count))
            correct_count += int(
                (torch.where(scores >= thresholds[-1], predictions, REJECT) == expected)[~is_used].sum()
            )
        calibrated, _ = calibrator.apply_threshold(sorted(thresholds)[folds // 2])
    return CrossValidated(_copy_rule(calibrated, classifier), correct_count / len(expected))


class Calibrator:
    """Moves a rule's thresholds together, along its acceptance score on `x`.

    A condition without a threshold is the one that the user left to calibration, so then the others stay as they are.
    read: returns a classifier's reading of `x`. It is called again only for a different detector.
    """

    def __init__(self, classifier: Classifier, x: Tensor, read: Callable[[Classifier], Reading] | None = None) -> None:
        read = read or (lambda candidate: candidate.read_batched(x))
        unset_indices = [index for index, part in enumerate(classifier.conditions) if part.threshold == -torch.inf]
        self._original = classifier
        restated, self._conversions = to_log_odds(classifier, x)
        self._original_reading = read(classifier)
        self._reading = self._original_reading if restated.detector is classifier.detector else read(restated)
        self._scale = AcceptanceScale(restated, self._reading, unset_indices)
        self.scores = self._scale.compute_scores(self._reading).nan_to_num(-torch.inf, torch.inf, -torch.inf)
        self.predictions = self._scale.apply_threshold(-torch.inf).decide(self._reading).cpu()

    def calibrate(
        self, labels: Tensor | None, accuracy: float | None, coverage: float | None, per_class: bool = False
    ) -> Calibration:
        name, target = ("accuracy", accuracy) if coverage is None else ("coverage", coverage)
        if target is None or (accuracy is not None and coverage is not None) or not 0 < target <= 1:
            raise BadInput(
                f"Give either accuracy or coverage, in (0, 1]; got accuracy={accuracy}, coverage={coverage}."
            )
        if accuracy is not None and labels is None:
            raise BadInput(f"accuracy={accuracy} requires labels, but labels is None.")
        is_counted = self.predictions >= 0 if accuracy is None or labels is None else self.predictions == labels
        input_count, available_count = len(self.scores), int(is_counted.sum())
        required_count = max(1, math.ceil(target * input_count - 1e-6))
        if required_count > available_count:
            raise BadInput(
                f"The model reaches only {available_count / input_count:.2%} {name} without a threshold, "
                f"not {target:.2%}."
            )
        threshold: Any = _select_threshold(self.scores[is_counted], required_count)
        if per_class:
            classes = range(self._reading.scores.shape[1])
            groups = [self.scores[is_counted & (self.predictions == label)] for label in classes]
            counts = [math.ceil(len(group) * required_count / available_count) for group in groups]
            threshold = [
                _select_threshold(*pair) if pair[1] else threshold for pair in zip(groups, counts, strict=True)
            ]
            required_count = sum(counts)
        thresholds = torch.tensor(threshold, dtype=torch.float64)
        is_accepted = self.scores >= (thresholds[self.predictions.clamp(min=0)] if per_class else thresholds)
        reached_count, tie_message = int((is_accepted & is_counted).sum()), None
        if reached_count > required_count:
            if is_accepted.all():
                raise BadInput(
                    f"No threshold gives {target:.2%} {name}: the lowest confidence is tied, so the nearest threshold "
                    "above the target rejects nothing. Use a confidence with more distinct values."
                )
            tie_message = f"Confidences are tied, so the {name} is {reached_count / input_count:.2%}, not {target:.2%}."
        return Calibration(*self.apply_threshold(threshold), tie_message)

    def apply_threshold(self, threshold: float | list[float]) -> tuple[Classifier, bool]:
        """Return the classifier with this threshold on the acceptance score, and whether it uses log-odds."""
        exact, conditions = self._scale.apply_threshold(threshold), list(self._original.conditions)
        for index in self._scale.indices:
            values = np.asarray(exact.conditions[index].threshold)
            convert = self._conversions[index] or np.asarray
            conditions[index] = dataclasses.replace(conditions[index], threshold=convert(values).tolist())
        converted = self._original.replace(conditions=conditions)
        if torch.equal(converted.decide(self._original_reading), exact.decide(self._reading)):
            return converted, False
        return exact, True


@contextmanager
def _prepare_classifier(classifier: Classifier, x: Tensor) -> Iterator[Classifier]:
    with (
        use_standard_settings(),
        fork_seeded_rng(0, classifier.input_device),
        isolate_classifier(classifier, x) as isolated,
    ):
        yield isolated


def _copy_rule(source: Classifier, classifier: Classifier) -> Classifier:
    return classifier.replace(detector=source.detector, conditions=source.conditions)


def _select_threshold(scores: Tensor, count: int) -> float:
    """Return a threshold that accepts the `count` highest scores: between two values, so that rounding flips none."""
    ordered = scores.sort(descending=True).values
    last = ordered[count - 1]
    lower = ordered[ordered < last]
    if not len(lower) or not lower[0].isfinite():
        return float(last - 1e-6 * last.abs()) if last.isfinite() else float(last)
    return float((last + lower[0]) / 2 if last.isfinite() else lower[0] + lower[0].abs() + 1)
