"""Reject rules: conditions that an answer must meet to be accepted."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.errors import BadInput

OUT_OF_DISTRIBUTION, AMBIGUOUS = "out of distribution", "ambiguous"  # the reasons of Cramer and Allen's screening


class Reading(NamedTuple):
    """All that a classifier computes from a batch. Rules are cheap functions of it."""

    scores: Tensor  # [batch, classes]
    side: Tensor  # [batch]: a detector's output or the reject column; zeros if there is neither


def best_score(scores: Tensor) -> Tensor:
    return scores.amax(dim=1)


def softmax_confidence(scores: Tensor) -> Tensor:
    """The largest softmax probability."""
    return scores.softmax(dim=1).amax(dim=1)


def softmax_log_odds(scores: Tensor) -> Tensor:
    """log(p / (1 - p)) of the largest softmax probability p: the same order as p, without saturating at 1."""
    best, winner = scores.max(dim=1, keepdim=True)
    return best[:, 0] - scores.scatter(1, winner, -torch.inf).logsumexp(dim=1)


@dataclass(frozen=True)
class Condition:
    """Accept when `confidence(scores)` is at least `threshold`: one number, or one for each class."""

    threshold: float | tuple[float, ...]
    confidence: Callable[[Tensor], Tensor] = best_score
    reason: str = "low confidence"

    def __post_init__(self) -> None:
        values = torch.as_tensor(self.threshold, dtype=torch.float64, device="cpu")
        if values.isnan().any():
            raise BadInput(f"threshold must not be NaN, got {self.threshold}.")
        object.__setattr__(
            self, "threshold", values.item() if values.numel() == 1 else tuple(values.flatten().tolist())
        )

    @property
    def on_score_scale(self) -> bool:
        return self.confidence is best_score

    def measure(self, reading: Reading, answers: Tensor) -> Tensor:
        """The confidence in `answers`.

        Where an answer isn't the winner, better classes are cut down to its score. So an attack that raises
        this raises its target's confidence, and not that of the class it is trying to leave.
        """
        own = reading.scores.gather(1, answers[:, None])
        if self.confidence is best_score:
            return own[:, 0]
        return one_per_input(self.confidence(torch.where(reading.scores > own, own, reading.scores)), own)

    def slack(self, reading: Reading, answers: Tensor) -> Tensor:
        """By how much `answers` pass; negative where they fail."""
        confidence = self.measure(reading, answers)
        if isinstance(self.threshold, tuple):
            return confidence - _on_device(self.threshold, answers.device)[answers].to(confidence.dtype)
        return confidence - self.threshold


@dataclass(frozen=True)
class DetectorCondition(Condition):
    """Accept when a separate detector's output is at least `threshold`."""

    reason: str = "detected"

    @property
    def on_score_scale(self) -> bool:
        return False

    def measure(self, reading: Reading, answers: Tensor) -> Tensor:
        return reading.side


@dataclass(frozen=True)
class ColumnCondition(Condition):
    """Accept when the answer's score beats the reject column by at least `threshold`."""

    reason: str = "reject column"

    def measure(self, reading: Reading, answers: Tensor) -> Tensor:
        return super().measure(reading, answers) - reading.side


@functools.cache
def _on_device(thresholds: tuple[float, ...], device: torch.device) -> Tensor:
    """Copied once: a CUDA graph can't hold a copy from the host."""
    return torch.tensor(thresholds, dtype=torch.float64, device=device)


def one_per_input(confidence: Tensor, batch: Tensor) -> Tensor:
    if not isinstance(confidence, Tensor) or confidence.numel() != len(batch):
        got = list(confidence.shape) if isinstance(confidence, Tensor) else type(confidence).__name__
        raise BadInput(f"A confidence or detector must return a tensor of one number per input, not {got}.")
    return confidence.reshape(len(batch))
