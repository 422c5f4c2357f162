"""Restating a reject rule in log-odds. Probabilities saturate at 1, and lose the order of confident inputs."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from scipy import special
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.overrides import TorchFunctionMode

from rejectbench.models.classifier import Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.module_state import use_eval_mode
from rejectbench.models.rules import Condition, DetectorCondition, best_score, softmax_log_odds
from rejectbench.models.tracing import disable_compilation

_PROBE_COUNT = 8  # inputs on which a confidence is recognized as a probability
_SATURATING_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
_MAX_FLOAT32_PROBABILITY = 1 - 2**-25  # anything above rounds to 1


class ActivationRecorder(TorchFunctionMode):
    """Records the name, input and output of the latest call to one of the functions in `names`.

    replace_input: applied to the input of each such call.
    """

    def __init__(self, names: Collection[str], replace_input: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        super().__init__()
        self._names, self._replace_input = names, replace_input
        self.last_call: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in self._names or not args:
            return func(*args, **(kwargs or {}))
        logits = self._replace_input(args[0])
        output = func(logits, *args[1:], **(kwargs or {}))
        self.last_call = func.__name__, logits, output
        return output


class LogOdds(nn.Module):
    """The log-odds of a probability that `function` computes, taken from the logits of its last activation.

    column: the index into `_list_log_odds` of the probability that `function` returns.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], column: int) -> None:
        super().__init__()
        self.function, self.column = function, column
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        with (
            use_eval_mode(self.children()),
            disable_compilation(),
            ActivationRecorder(_SATURATING_ACTIVATIONS) as recorder,
        ):
            self.function(x)
        return _list_log_odds(recorder, len(x))[:, self.column]


def compute_probability_log_odds(probabilities: Tensor) -> Tensor:
    """Return the log-odds of the largest probability, from the others, which don't saturate."""
    return softmax_log_odds(probabilities.double().clamp(min=1e-300).log())


class LogOddsRule(NamedTuple):
    """classifier: decides as the original does. conversions: for each condition, its threshold back from log-odds."""

    classifier: Classifier
    conversions: list[Callable[[Any], Any] | None]


@torch.no_grad()
def to_log_odds(classifier: Classifier, x: Tensor) -> LogOddsRule:
    """Restate each condition whose confidence is a probability, or the logarithm of one. x: converted inputs."""
    x = to_float_inputs(x[:_PROBE_COUNT]).to(classifier.input_device)
    scores = classifier.read(x).scores
    conditions, conversions, detector = [], [], classifier.detector
    for condition in classifier.conditions:
        restated: tuple[Callable[[Tensor], Tensor], bool] | None = None
        if type(condition) is DetectorCondition and detector is not None:
            restated = _find_log_odds(detector, lambda function: classifier.run_detector(function, x), len(x))
        elif type(condition) is Condition and condition.confidence is best_score:
            restated = _find_score_log_odds(scores)
        elif type(condition) is Condition:
            restated = _find_log_odds(condition.confidence, lambda function: function(scores), len(x))
        if restated is not None:
            function, is_logarithm = restated
            threshold = _convert_threshold(condition.threshold, is_logarithm)
            is_detector = isinstance(condition, DetectorCondition)
            detector = function if is_detector else detector
            confidence = condition.confidence if is_detector else function
            condition = dataclasses.replace(condition, threshold=threshold, confidence=confidence)
        conditions.append(condition)
        conversions.append(restated and (special.log_expit if restated[1] else special.expit))
    return LogOddsRule(classifier.replace(detector=detector, conditions=conditions), conversions)


def _find_score_log_odds(scores: Tensor) -> tuple[Callable[[Tensor], Tensor], bool] | None:
    if (scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-4).all():
        return compute_probability_log_odds, False
    return (softmax_log_odds, True) if (scores.logsumexp(dim=1).abs() < 1e-5).all() else None


def _find_log_odds(
    function: Callable[[Tensor], Tensor], run: Callable[[Callable], Tensor], batch_size: int
) -> tuple[LogOdds, bool] | None:
    """Return `function` in log-odds, and whether it returns a logarithm; or None if its output is anything else.

    Saturated outputs would match anything, so the logits are also replaced by values that don't saturate.
    """

    def create_logits(like: Tensor) -> Tensor:
        pattern = 6 * (2.4 * torch.arange(like.numel(), device=like.device) + 1).sin()
        return pattern.to(like.dtype).view(like.shape) + 0 * like.nan_to_num(0, 0, 0)  # a gradient still exists

    matches = None
    for replace_input in (create_logits, lambda logits: create_logits(logits) / 8, lambda logits: logits):
        try:
            with disable_compilation(), ActivationRecorder(_SATURATING_ACTIVATIONS, replace_input) as recorder:
                output = run(function)
        except RuntimeError:  # it depends on the real logits, for example to take their gradient
            return None
        if recorder.last_call is None or recorder.last_call[1].shape[:1] != (batch_size,):
            return None
        log_odds = _list_log_odds(recorder, batch_size).double()
        expected = torch.stack([log_odds.sigmoid(), logsigmoid(log_odds)])
        is_close = torch.isclose(output.double().view(1, -1, 1), expected, rtol=1e-4, atol=1e-5).all(dim=1)
        matches = is_close if matches is None else matches & is_close
    if matches is None or not matches.any():
        return None
    is_logarithm, column = matches.nonzero()[0].tolist()
    return LogOdds(function, column), bool(is_logarithm)


def _list_log_odds(recorder: ActivationRecorder, batch_size: int) -> Tensor:
    """Return the log-odds of the largest probability, and of a binary output's two probabilities, as [batch, 3]."""
    assert recorder.last_call is not None
    name, logits, _ = recorder.last_call
    logits = logits.reshape(batch_size, -1)
    if name == "sigmoid" or logits.shape[1] == 1:
        largest, positive = logits.amax(dim=1), logits[:, -1]
    else:
        largest, positive = softmax_log_odds(logits), logits[:, -1] - logits[:, 0]
    return torch.stack([largest, positive, -positive], dim=1)


def _convert_threshold(threshold: float | tuple[float, ...], is_logarithm: bool) -> Any:
    if isinstance(threshold, tuple):
        return tuple(_convert_threshold(value, is_logarithm) for value in threshold)
    probability = math.exp(min(threshold, 1)) if is_logarithm else threshold
    if not 0 < probability <= 1:
        return math.inf if probability > 1 else -math.inf
    return float(special.logit(min(probability, _MAX_FLOAT32_PROBABILITY)))
