"""The acceptance score: one number per input that orders inputs by how readily the whole reject rule accepts them."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from rejectbench.models.classifier import Classifier
from rejectbench.models.rules import Reading


class AcceptanceScale:
    """The smallest of the conditions' threshold margins, each in units of its spread on `reference`.

    For a single condition with a single threshold, the score is its confidence.
    indices: the conditions that count. The default is those with a threshold, or all if none has one.
    """

    def __init__(self, classifier: Classifier, reference: Reading, indices: Sequence[int] = ()) -> None:
        conditions = classifier.conditions
        active_indices = [index for index, condition in enumerate(conditions) if condition.threshold != -torch.inf]
        self.classifier, self.indices = classifier, list(indices or active_indices or range(len(conditions)))
        self._units = [1.0] * len(self.indices)
        self._origins = [torch.tensor(conditions[index].threshold, dtype=torch.float64) for index in self.indices]
        is_single = len(self.indices) == 1
        self._origins = [
            torch.zeros_like(origin) if not origin.dim() and (is_single or origin.isinf()) else origin
            for origin in self._origins
        ]
        if not is_single:
            self._units = [_measure_spread(margins) for margins in self._compute_margins(reference)]

    def compute_scores(self, reading: Reading) -> Tensor:
        """Return float64 scores on the CPU."""
        return torch.stack(self._compute_margins(reading)).amin(dim=0)

    def apply_threshold(self, threshold: float | Sequence[float]) -> Classifier:
        """Return the classifier that accepts a score of at least `threshold`: one number, or one for each class."""
        conditions = list(self.classifier.conditions)
        for index, origin, unit in zip(self.indices, self._origins, self._units, strict=True):
            shifted = origin + unit * torch.tensor(threshold, dtype=torch.float64)
            conditions[index] = dataclasses.replace(conditions[index], threshold=shifted)  # type: ignore[arg-type]
        return self.classifier.replace(conditions=conditions)

    @torch.no_grad()
    def _compute_margins(self, reading: Reading) -> list[Tensor]:
        predictions, margins = reading.scores.argmax(dim=1), []
        for index, origin, unit in zip(self.indices, self._origins, self._units, strict=True):
            confidence = self.classifier.conditions[index].measure(reading, predictions).cpu().double()
            margins.append((confidence - (origin[predictions.cpu()] if origin.dim() else origin)) / unit)
        return margins


def _measure_spread(values: Tensor) -> float:
    finite_values = values[values.isfinite()]
    spread = float((finite_values - finite_values.median()).abs().mean()) if len(finite_values) else 0
    return spread or 1.0
