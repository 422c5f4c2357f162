"""Choosing the wrong classes to aim at, where there are more than an attack can follow."""

from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.apgd import apgd
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import MAX_TARGETS, Goal, likeliest_wrong_classes
from rejectbench.models.losses import is_label
from rejectbench.models.rules import Reading

_DIRECTION_COUNT = 8  # random directions along which each class's sensitivity is measured; the error falls as 1/sqrt
_PROBE_SIZE = 0.01  # per pixel: small enough to stay local, and large enough to survive 8-bit quantization
_SCREENING_STEPS = 3  # more would rank targets better, and cost that many passes for every screened class
# A class is dropped if it would need this many times the largest gain seen so far, relative to its sensitivity.
# The factor covers the error of the sensitivities; a larger one screens more classes.
_SAFETY_FACTOR = 2.5
_BLOCK_ELEMENTS = 2**20


class TargetRanking(NamedTuple):
    """Each field is [batch_size, class_count]. The label's `distances` are infinite."""

    margins: Tensor
    sensitivities: Tensor
    distances: Tensor  # the margin that is missing for acceptance, over the sensitivity


def select_nearest_targets(model: Executor, x: Tensor, goal: Goal) -> Tensor:
    """Return the wrong classes that are estimated to be nearest to acceptance, as [batch_size, target_count]."""
    if model.classes <= MAX_TARGETS + 1:
        return likeliest_wrong_classes(model.read(x).scores, goal.labels)
    return _rank_targets(model, x, goal).distances.argsort(dim=1, stable=True)[:, :MAX_TARGETS]


def screen_targets(model: Executor, x: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
    """Return the best targets within eps as [batch_size, target_count], and candidates as [batch_size, n, ...].

    Classes get a short search in order of estimated distance, until an input is broken or the gains so far show
    that the remaining classes are out of reach.
    """
    if model.classes <= MAX_TARGETS + 1:
        return select_nearest_targets(model, x, goal), x[:, None]
    ranking = _rank_targets(model, x, goal)
    distances, order = ranking.distances.sort(dim=1, stable=True)
    best_targets, best_inputs = order[:, :MAX_TARGETS].clone(), x[:, None].repeat_interleave(MAX_TARGETS, dim=1)
    best_margins, max_gains = x.new_full(best_targets.shape, -torch.inf), x.new_zeros(len(x))
    for start in range(0, model.classes, MAX_TARGETS):
        # No gain at all is no evidence: the model may be flat here.
        is_reachable = (distances[:, start] <= _SAFETY_FACTOR * max_gains) | (max_gains <= 0)
        rows = (is_reachable & (best_margins[:, 0] <= model.tolerance)).nonzero()[:, 0]
        if not len(rows):
            break
        targets = order[rows, start : start + MAX_TARGETS]
        input_indices = rows.repeat_interleave(targets.shape[1])
        aimed = goal[input_indices].aimed_at(targets.flatten())
        found = apgd(model, x[input_indices], aimed, x[input_indices], _SCREENING_STEPS, first_step=1)
        margins = (
            found.margins.view_as(targets).clamp(min=-1e30).masked_fill(targets == goal.labels[rows, None], -torch.inf)
        )
        gains = (margins - ranking.margins[rows].gather(1, targets)) / ranking.sensitivities[rows].gather(1, targets)
        max_gains[rows] = torch.maximum(max_gains[rows], gains.nan_to_num(0).amax(dim=1).to(x.dtype))
        kept_margins, kept = torch.cat([margins, best_margins[rows]], dim=1).topk(MAX_TARGETS, dim=1)
        positions = torch.arange(len(rows), device=x.device)[:, None], kept
        best_targets[rows] = torch.cat([targets, best_targets[rows]], dim=1)[positions]
        best_inputs[rows] = torch.cat([found.points.unflatten(0, targets.shape), best_inputs[rows]], dim=1)[positions]
        best_margins[rows] = kept_margins
    return best_targets, torch.cat([x[:, None], best_inputs], dim=1)


def _rank_targets(model: Executor, x: Tensor, goal: Goal) -> TargetRanking:
    """A class's sensitivity is the RMS change of its score, and of its lead, along random directions."""
    clean_output = model.read(x)
    margins, scores = _compute_all_margins(model, clean_output, goal.labels), clean_output.scores.clamp(min=-1e30)
    squares = torch.zeros_like(scores)
    for index in range(_DIRECTION_COUNT):
        signs = (noise.uniform(noise.derive(goal.seeds, -1 - index), x[0].numel()) - 0.5).sign().view_as(x)
        changes = model.read((x + _PROBE_SIZE * signs).clamp(0, 1)).scores.clamp(min=-1e30) - scores
        squares += changes.square() + (changes - changes.gather(1, scores.argmax(dim=1, keepdim=True))).square()
    sensitivities = (squares.nan_to_num(0) / _DIRECTION_COUNT).sqrt().float() / model.margin.unit
    sensitivities = sensitivities.clamp(min=1e-3 * sensitivities.amax(dim=1, keepdim=True)).clamp(min=1e-12)
    distances = (-margins / sensitivities).clamp(max=1e30).masked_fill(is_label(scores, goal.labels), torch.inf)
    return TargetRanking(margins, sensitivities, distances)


@torch.no_grad()
def _compute_all_margins(model: Executor, output: Reading, labels: Tensor) -> Tensor:
    """Return the margin of every class as a target. Each takes a copy of the scores, so they go in blocks."""
    pairs, margins = torch.arange(output.scores.numel(), device=labels.device), []
    for block in pairs.split(max(1, _BLOCK_ELEMENTS // model.classes)):
        rows, targets = block // model.classes, block % model.classes
        margins.append(model.margin(Reading(output.scores[rows], output.side[rows]), labels[rows], targets))
    return torch.cat(margins).view_as(output.scores).float().nan_to_num(torch.inf)
