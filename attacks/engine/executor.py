"""The classifier as attacks see it."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.balls import choose, per_row, unit_length
from rejectbench.attacks.engine.chunks import chunker_for
from rejectbench.attacks.engine.cpu.substitution import stays_in_float32
from rejectbench.attacks.engine.fast_copy import InBfloat16, fast_copy
from rejectbench.attacks.engine.gradients import find_gradient_function
from rejectbench.attacks.engine.log_domain import gives_probabilities, in_log_domain
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.attacks.margin import measured_margin
from rejectbench.models.classifier import REJECT, Classifier
from rejectbench.models.precision import bfloat16_is_faster
from rejectbench.models.randomness import is_randomized
from rejectbench.models.rules import Reading

DRAWS = 16  # of a random model, for each margin and gradient
_PROBES = 64
_STEEPEST = 1e12  # stands in for an infinite slope


class Executor:
    """Runs a fast copy of a classifier, in chunks, averaging over draws if it is random.

    references: real inputs, on the device to use. They set the margin's units and serve as starting points.
    compiled: spend the time to run `torch.compile`.
    """

    def __init__(self, classifier: Classifier, references: Tensor, compiled: bool = False) -> None:
        self.references, self.device = references, references.device
        self.chunked = chunker_for(classifier, references)
        self._probes = _blends(references[:_PROBES])
        few = self._probes[:: max(1, len(self._probes) // min(8, self.chunked.rows))][:8]
        self.draws = DRAWS if is_randomized(classifier, few) else 1
        self._differentiate = find_gradient_function(classifier, few)
        self.classifier = fast_copy(classifier, few, compiled) if self.draws == 1 else classifier
        if gives_probabilities(classifier, few):
            self.classifier = in_log_domain(self.classifier)

        typical = self.read(references[:_PROBES])
        varied = self.read(self._probes) if self.can_reject else typical
        self.classes = typical.scores.shape[1]
        self.margin = measured_margin(self.classifier, typical, varied)
        size = float(typical.scores.amax(dim=1).nan_to_num(0, 0, 0).abs().median()) / self.margin.unit
        rounding = torch.finfo(classifier.dtype).eps * (1 + size) * (16 if classifier.dtype.itemsize >= 4 else 1)
        wobble = 2 * self._wobble() if self.draws > 1 else 0
        self.margin = dataclasses.replace(self.margin, tolerance=max(1e-6, rounding, wobble))

    @property
    def can_reject(self) -> bool:
        return bool(self.classifier.active_conditions)

    @property
    def rows_at_once(self) -> int:
        """How many points an attack should hold at a time, when it has the choice."""
        return max(8, (2**20 if self.device.type == "cpu" else 2**26) // self.references[0].numel())

    @property
    def tolerance(self) -> float:
        """A margin above this is a success that the judge will confirm."""
        return self.margin.tolerance

    def scores(self, x: Tensor) -> Tensor:
        """Differentiable class scores, for attacks that bring their own loss."""
        return self.chunked(self.classifier.read, x)[0]

    __call__ = scores

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        return self.classifier.decide(self.read(x)).clamp(min=REJECT)

    @torch.no_grad()
    def read(self, x: Tensor) -> Reading:
        return Reading(*self.chunked(self._averaged(self.classifier.read), x))

    def value(self, x: Tensor, goal: Goal) -> Tensor:
        """The goal's margin at `x`."""
        return self.margin_at(x, goal.labels, goal.targets)

    def climb(self, x: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        """The goal's margin at `x`, and its gradient."""
        return self.gradient(self.margin, x, goal.labels, goal.targets)[:2]

    @torch.no_grad()
    def margin_at(self, x: Tensor, *row_arguments: Tensor) -> Tensor:
        return _nan_wins(self.margin(self.read(x), *row_arguments))

    @torch.no_grad()
    def margins_for(self, points: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        """The margins of `points` [rows, tries, ...] for `targets` [rows, aims], as [rows, tries, aims]."""
        shape = (*points.shape[:2], targets.shape[1])
        reading = Reading(*(part.repeat_interleave(shape[2], dim=0) for part in self.read(points.flatten(0, 1))))
        labels, targets = labels[:, None, None].expand(shape), targets[:, None].expand(shape)
        return _nan_wins(self.margin(reading, labels.flatten(), targets.flatten())).view(shape)

    def gradient(
        self, objective: Callable[..., Tensor], x: Tensor, *row_arguments: Tensor, raw: bool = False
    ) -> tuple[Tensor, Tensor, Reading]:
        """`objective(reading, *row_arguments)`, its gradient, and the reading. NaN slopes become 0 unless `raw`."""

        def on_chunk(x: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(self._differentiate is not None):
                x = x.detach().requires_grad_(self._differentiate is not None)
                reading = self.classifier.read(x)
                value = objective(reading, *arguments)
                gradient = self._differentiate(value.sum(), x) if self._differentiate else torch.zeros_like(x)
            gradient = gradient if raw else gradient.nan_to_num(0, _STEEPEST, -_STEEPEST)
            return value.detach(), gradient.contiguous(), reading.scores.detach(), reading.side.detach()

        value, gradient, scores, side = self.chunked(self._averaged(on_chunk), x, *row_arguments)
        reading = Reading(scores, side)
        # The mean of a maximum is biased, so a random model's value comes from its mean scores.
        return _nan_wins(value if self.draws == 1 else objective(reading, *row_arguments).detach()), gradient, reading

    @cached_property
    def reference_answers(self) -> Tensor:
        return self.predict(self.references)

    def accepted_example(self, x: Tensor, goal: Goal, rank: int = 0) -> Tensor:
        """For each row the reference nearest to it (or next nearest, by `rank`) that reaches its goal, else `x`."""
        suits = goal[:, None].reached(self.reference_answers)
        distances = torch.cdist(x.flatten(1).double(), self.references.flatten(1).double())
        order = distances.masked_fill(~suits, torch.inf).argsort(dim=1, stable=True)
        count = suits.sum(dim=1)
        chosen = order.gather(1, (rank % count.clamp(min=1))[:, None])[:, 0]
        return choose(count > 0, self.references[chosen], x)

    @cached_property
    def rough(self) -> "Executor":
        """A bfloat16 twin, where the device is faster at that and it steers the same way. Otherwise itself."""
        if self.draws > 1 or self.classifier.dtype != torch.float32 or not bfloat16_is_faster(self.device):
            return self
        if stays_in_float32(self.classifier):
            return self
        twin = self._with(self.classifier.replace(network=InBfloat16(self.classifier.network)))
        rows = slice(0, None, max(1, len(self._probes) // max(16, self.chunked.rows // 2)))
        probes = self._probes[rows]
        goal = self._probe_goal(probes)
        try:
            (values, slopes), (rough_values, rough_slopes) = (model.climb(probes, goal) for model in (self, twin))
        except RuntimeError:
            return self
        error = _rms(values - rough_values)
        cosine = (unit_length(slopes) * unit_length(rough_slopes)).flatten(1).sum(dim=1).median()
        if not (error < 0.02 and cosine > 0.98):
            return self
        twin.margin = dataclasses.replace(twin.margin, tolerance=self.tolerance + 4 * error)
        return twin

    def blind(self) -> "Executor":
        """The same network, as a tool that knows nothing of rejection sees it."""
        never = dataclasses.replace(self.classifier.conditions[0], threshold=-torch.inf)
        return self._with(self.classifier.replace(conditions=(never,)))

    def _with(self, classifier: Classifier) -> "Executor":
        twin = copy.copy(self)
        for cached in ("rough", "reference_answers"):
            vars(twin).pop(cached, None)
        units = self.margin.condition_units[: len(classifier.active_conditions)]
        twin.classifier = classifier
        twin.margin = dataclasses.replace(self.margin, classifier=classifier, condition_units=units)
        return twin

    def _probe_goal(self, probes: Tensor) -> Goal:
        labels = self.read(probes).scores.argmax(dim=1)
        return Goal(labels, torch.full_like(labels, ANY_WRONG), labels)

    def _wobble(self) -> float:
        """By how much a random model's margin differs between two readings."""
        goal = self._probe_goal(self._probes)
        return _rms(self.value(self._probes, goal) - self.value(self._probes, goal))

    def _averaged(self, function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
        def mean_of_draws(*columns: Tensor) -> tuple[Tensor, ...]:
            draws = [function(*columns) for _ in range(self.draws)]
            return tuple(torch.stack(parts).mean(dim=0) for parts in zip(*draws, strict=True))

        return function if self.draws == 1 else mean_of_draws


def _blends(real: Tensor) -> Tensor:
    """Real inputs faded by degrees into each other and into noise: confident, ambiguous and foreign ones."""
    rows = torch.arange(_PROBES if real[0].numel() < 10_000 else 8, device=real.device)
    first, second = real[rows % len(real)], real[(rows + 1) % len(real)]
    other = choose(rows % 2 == 0, second, noise.uniform(rows, real[0].numel()).view_as(first))
    return torch.lerp(first, other, per_row(0.8 * rows / len(rows), first))


def _rms(differences: Tensor) -> float:
    return float(differences.nan_to_num(0, 0, 0).square().mean().sqrt())


def _nan_wins(values: Tensor) -> Tensor:
    """A search ends on a point with NaN scores, so that the judge sees it and reports an error."""
    return values.float().nan_to_num(torch.inf, torch.inf, -torch.inf)
