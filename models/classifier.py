"""A network that scores classes, plus a rule for saying "I don't know"."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rejectbench.errors import BadInput
from rejectbench.models.inputs import convert_inputs, to_float_inputs, validate_layout
from rejectbench.models.module_state import adopt_called_modules, preserve_state, use_eval_mode
from rejectbench.models.outputs import class_scores
from rejectbench.models.precision import use_default_dtype
from rejectbench.models.rules import ColumnCondition, Condition, DetectorCondition, Reading, best_score, one_per_input

REJECT = -1
INVALID = -2  # the scores or the confidence were NaN
_BATCH_ELEMENTS = 200_000  # the input values in one forward pass of `read_batched`

Numbers = float | Sequence[float] | Tensor
OutputFunction = Callable[["Classifier", Reading], Tensor]


class Classifier(nn.Module):
    """Answers with the best class, or `REJECT` when the confidence is below `threshold`.

    Inputs are pixels in [0, 1]. A module in training mode runs in eval mode, and none is changed.

    threshold: one number, or one for each class. None never rejects.
    confidence: scores -> one number per input. The default is the best score.
    detector: pixels -> one number per input, high to accept. It takes the place of `confidence`.
    reject_column: the network's output column that stands for "reject".
    conditions: further conditions, all of which an answer must meet.
    mean, std: the normalization that the network expects: one number, one per channel, or one per pixel.
    substitute: a differentiable surrogate for the network, whose gradient attacks follow.
    layout: the layout of images that the network, the detector and the substitute expect.
    log_outputs: the log of the output layer, [batch, classes or more], for RoC. None infers it from the network.
    """

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        threshold: Numbers | None = None,
        confidence: Callable[[Tensor], Tensor] | None = None,
        *,
        detector: Callable[[Tensor], Tensor] | None = None,
        reject_column: int | None = None,
        conditions: Sequence[Condition] = (),
        mean: Numbers | None = None,
        std: Numbers | None = None,
        substitute: nn.Module | None = None,
        layout: str | None = None,
        log_outputs: OutputFunction | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise BadInput(f"A model must be an nn.Module or a Classifier, not a {type(network).__name__}.")
        if sum(rule is not None for rule in (confidence, detector, reject_column)) > 1:
            raise BadInput("Give one of confidence, detector and reject_column; add more rules as conditions.")
        self.network, self.detector, self.substitute = network, detector, substitute
        self.reject_column, self.layout, self.log_outputs = reject_column, validate_layout(layout), log_outputs
        self.register_buffer("mean", _convert_statistic("mean", mean))
        self.register_buffer("std", _convert_statistic("std", std))
        self.default_dtype = torch.get_default_dtype()  # of the tensors that the user's code creates
        self.volatile_buffers: list[tuple[nn.Module, str]] = []  # a forward pass changes these, so it gets copies

        level: Any = -torch.inf if threshold is None else threshold
        if reject_column is not None:
            first: Condition = ColumnCondition(0.0 if threshold is None else level)
        elif detector is not None:
            first = DetectorCondition(level)
        else:
            first = Condition(level, best_score if confidence is None else confidence)
        only_conditions = bool(conditions) and first == Condition(-torch.inf)
        self.conditions = tuple(conditions) if only_conditions else (first, *conditions)
        self.training = False

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return self._conditions

    @conditions.setter
    def conditions(self, conditions: Sequence[Condition]) -> None:
        self._conditions = tuple(conditions)
        functions = [self.detector, *(condition.confidence for condition in conditions)]
        owners = [getattr(function, "__self__", function) for function in functions]
        self.add_rule_modules(owner for owner in owners if isinstance(owner, nn.Module))

    def add_rule_modules(self, modules: Iterable[nn.Module]) -> None:
        """Make `modules` submodules, so that they follow `eval` and `to`."""
        for module in modules:
            if module not in set(self.modules()):
                self.add_module(f"rule_module_{len(self._modules)}", module)

    @property
    def threshold(self) -> float | tuple[float, ...] | None:
        level = self.conditions[0].threshold
        return None if level == -torch.inf else level

    @threshold.setter
    def threshold(self, threshold: Numbers | None) -> None:
        level: Any = -torch.inf if threshold is None else threshold
        self.conditions = (dataclasses.replace(self.conditions[0], threshold=level), *self.conditions[1:])

    @property
    def active_conditions(self) -> list[Condition]:
        return [condition for condition in self.conditions if condition.threshold != -torch.inf]

    @property
    def dtype(self) -> torch.dtype:
        return self._get_dtype(self.network)

    @property
    def input_device(self) -> torch.device:
        tensors = chain(self.network.parameters(), self.network.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def replace(self, **attributes: Any) -> "Classifier":
        """A copy with other attributes, such as `threshold`, that shares the network."""
        clone = copy.copy(self)
        clone._modules, clone._buffers = dict(self._modules), dict(self._buffers)
        for name, value in attributes.items():
            setattr(clone, name, value)
        return clone

    def normalise(self, x: Tensor) -> Tensor:
        """x: pixels in the network's layout."""
        if self.mean is not None:
            x = x - self._broadcast_statistic("mean", self.mean, x)
        if self.std is not None:
            x = x / self._broadcast_statistic("std", self.std, x)
        return x

    def _broadcast_statistic(self, name: str, values: Tensor, x: Tensor) -> Tensor:
        shape = x.shape[1:]
        channel_axis = 2 if self.layout == "NHWC" and x.dim() == 4 else 0
        if values.dim() == 1 and len(values) in (1, shape[channel_axis]):
            return values.to(x.device).view(-1, *[1] * (len(shape) - channel_axis - 1))
        if values.numel() == shape.numel() and (values.dim() == 1 or len(shape) == 1):
            return values.to(x.device).view(shape)
        sizes = zip(reversed(values.shape), (*reversed(shape), 1), strict=False)
        if not 1 < values.dim() <= x.dim() or any(size not in (1, expected) for size, expected in sizes):
            raise BadInput(f"{name} has shape {list(values.shape)}, which doesn't fit inputs of shape {list(shape)}.")
        return values.to(x.device)

    def network_output(self, x: Tensor) -> object:
        """Whatever the network returns for these pixels."""
        with self._enter_evaluation():
            return self._call_function(self.network, self.normalise(self.apply_layout(x)))

    def read(self, x: Tensor) -> Reading:
        """x: float pixels, with the channels of images first."""
        with self._enter_evaluation():
            inputs = self.normalise(self.apply_layout(x))
            scores = class_scores(self._call_function(self.network, inputs), len(x))
            if self.substitute is not None and torch.is_grad_enabled():
                surrogate = class_scores(self._call_function(self.substitute, inputs), len(x))
                scores = scores.detach() + (surrogate - surrogate.detach())
            if self.detector is None:
                reading = self.as_reading(scores)
            else:
                detection = self.run_detector(self.detector, x)
                reading = Reading(scores, detection.to(torch.promote_types(scores.dtype, detection.dtype)))
        return reading if torch.is_grad_enabled() else Reading(reading.scores.detach(), reading.side.detach())

    def run_detector(self, detector: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return one_per_input(self._call_function(detector, self.apply_layout(x)), x)

    @torch.no_grad()
    def read_batched(self, x: Tensor) -> Reading:
        """x: converted inputs on any device."""
        batches = x.split(max(1, _BATCH_ELEMENTS // x[0].numel()))
        readings = [self.read(to_float_inputs(batch.to(self.input_device))) for batch in batches]
        return Reading(*map(torch.cat, zip(*readings, strict=True)))

    def as_reading(self, outputs: Tensor) -> Reading:
        """The network's outputs, with the reject column set apart."""
        if self.reject_column is None:
            return Reading(outputs, outputs.new_zeros(len(outputs)))
        column = range(outputs.shape[1])[self.reject_column]
        return Reading(torch.cat([outputs[:, :column], outputs[:, column + 1 :]], dim=1), outputs[:, column])

    def scores(self, x: Any) -> Tensor:
        """The differentiable class scores, [batch, classes]. A float tensor is used as it is."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return self.read(to_float_inputs(self.convert_inputs(x)).to(self.input_device)).scores
        return self.read(x.permute(0, 3, 1, 2) if self.layout == "NHWC" and x.dim() == 4 else x).scores

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(x)

    def slack(self, reading: Reading, answers: Tensor) -> Tensor:
        """By how much `answers` pass each active condition, as [batch, conditions]."""
        with use_eval_mode(self.children()), use_default_dtype(self.default_dtype):
            columns = [condition.slack(reading, answers)[:, None] for condition in self.active_conditions]
        return torch.cat([reading.scores[:, :0], *columns], dim=1)

    def decide(self, reading: Reading) -> Tensor:
        """A label, `REJECT` or `INVALID` for each row."""
        best, answers = reading.scores.max(dim=1)
        slack = self.slack(reading, answers)
        invalid = ~best.isfinite() | slack.isnan().any(dim=1)
        return answers.masked_fill((slack < 0).any(dim=1), REJECT).masked_fill(invalid, INVALID)

    def convert_inputs(self, x: Any, source: str = "x") -> Tensor:
        """Convert a user's inputs. A tensor is in the network's layout; an array's layout is inferred."""
        is_channels_first = isinstance(x, Tensor) and not (self.layout == "NHWC" and x.dim() == 4)
        return convert_inputs(x, source, "NCHW" if is_channels_first else None, self.layout)

    def predict(self, x: Any) -> Tensor:
        """Labels, with `REJECT` where the classifier gives no answer."""
        if isinstance(x, Tensor) and x.shape[:1] == (0,):
            return x.new_empty(0, dtype=torch.long)
        inputs = self.convert_inputs(x)
        with self._isolate_modules():
            return self.decide(self.read_batched(inputs)).clamp(min=REJECT).to(inputs.device)

    def reasons(self, x: Any) -> list[str]:
        """For each input, "accepted" or the reason of the first condition that it fails."""
        with self._isolate_modules():
            reading = self.read_batched(self.convert_inputs(x))
            slack = self.slack(reading, reading.scores.argmax(dim=1))
            failed = torch.cat([(self.decide(reading) == INVALID)[:, None], slack < 0], dim=1)
        names = ["invalid scores", *(condition.reason for condition in self.active_conditions)]
        return [names[row.index(True)] if any(row) else "accepted" for row in failed.tolist()]

    @contextmanager
    def _isolate_modules(self) -> Iterator[None]:
        is_training = any(module.training for module in self.children())
        with preserve_state(self, with_parameters=is_training), use_eval_mode(self.children()), ExitStack() as cleanup:
            cleanup.enter_context(adopt_called_modules(self, cleanup))
            yield

    @contextmanager
    def _enter_evaluation(self) -> Iterator[None]:
        initial_buffers = [(module, name, module._buffers[name]) for module, name in self.volatile_buffers]
        for module, name, buffer in initial_buffers:
            module._buffers[name] = copy.deepcopy(buffer)
        try:
            with use_eval_mode(self.children()), use_default_dtype(self.default_dtype):
                yield
        finally:
            for module, name, buffer in initial_buffers:
                module._buffers[name] = buffer

    def apply_layout(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).contiguous() if self.layout == "NHWC" and x.dim() == 4 else x

    def _call_function(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        """Pass a copy of `x`, so that `function` may work on it in place."""
        try:
            return function(x.to(self._get_dtype(function), copy=True))
        except RuntimeError as error:
            if torch.is_grad_enabled() or "does not require grad" not in str(error):
                raise
        with torch.enable_grad():  # it computes a gradient of its own, as ODIN does
            return function(x.to(self._get_dtype(function), copy=True))

    def _get_dtype(self, function: object) -> torch.dtype:
        tensors = chain(function.parameters(), function.buffers()) if isinstance(function, nn.Module) else ()
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), self.default_dtype)


def as_classifier(model: nn.Module) -> Classifier:
    return model if isinstance(model, Classifier) else Classifier(model)


def _convert_statistic(name: str, numbers: Numbers | None) -> Tensor | None:
    if numbers is None:
        return None
    values = torch.as_tensor(numbers, dtype=torch.float64).detach().float()
    if not values.isfinite().all() or (name == "std" and not values.all()):
        raise BadInput(f"{name} must be finite{' and nonzero' * (name == 'std')}, got {values.flatten()[:9].tolist()}.")
    return values.flatten() if values.squeeze().dim() <= 1 else values
