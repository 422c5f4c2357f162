"""Searching on the logarithm of scores that are probabilities, which saturate and hide their gradient."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from rejectbench.models.classifier import Classifier
from rejectbench.models.log_odds import ActivationRecorder
from rejectbench.models.outputs import class_scores, find_scores
from rejectbench.models.rules import ColumnCondition, Condition, Reading, best_score
from rejectbench.models.tracing import disable_compilation

_LOGARITHMS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.log_softmax(dim=1),
    "sigmoid": logsigmoid,
    "exp": lambda exponents: exponents,
}


class LogScores(nn.Module):
    """The log of a network's scores. It is taken from before the last squash, where nothing has underflowed."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.training = network.training

    def forward(self, x: Tensor) -> Tensor:
        with ActivationRecorder(_LOGARITHMS) as recorder:
            output = self.network(x)
        scores = class_scores(output, len(x))
        if recorder.last_call is not None and recorder.last_call[2] is find_scores(output):
            return _LOGARITHMS[recorder.last_call[0]](class_scores(recorder.last_call[1], len(x)))
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()


@torch.no_grad()
def gives_probabilities(classifier: Classifier, x: Tensor) -> bool:
    """Whether the network ends in a softmax, sigmoid or exp, or its outputs are shares of one."""
    with disable_compilation(), ActivationRecorder(_LOGARITHMS) as recorder:
        reading = classifier.replace(reject_column=None, detector=None).read(x)
    scores = reading.scores
    squashed = recorder.last_call is not None and torch.equal(recorder.last_call[2].to(scores.dtype), scores)
    return squashed or bool((scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-3).all())


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnExponentials(Condition):
    """A condition written for probabilities, given their logarithms."""

    original: Condition
    side_is_score: bool

    @property
    def on_score_scale(self) -> bool:
        return False

    def measure(self, reading: Reading, answers: Tensor) -> Tensor:
        side = reading.side.exp() if self.side_is_score else reading.side
        return self.original.measure(Reading(reading.scores.exp(), side), answers)


def in_log_domain(classifier: Classifier) -> Classifier:
    """A classifier with the same decisions, whose scores are the logarithms of this one's."""

    def translated(condition: Condition) -> Condition:
        if type(condition) is Condition and condition.confidence is best_score:
            levels = condition.threshold
            logs = tuple(map(_log, levels)) if isinstance(levels, tuple) else _log(levels)
            return dataclasses.replace(condition, threshold=logs)
        if isinstance(condition, ColumnCondition) and condition.threshold == 0:
            return condition
        has_column = classifier.reject_column is not None
        return _OnExponentials(condition.threshold, original=condition, side_is_score=has_column)

    substitute = None if classifier.substitute is None else LogScores(classifier.substitute)
    conditions = tuple(map(translated, classifier.conditions))
    return classifier.replace(network=LogScores(classifier.network), substitute=substitute, conditions=conditions)


def _log(level: float) -> float:
    return math.log(level) if level > 0 else -math.inf
