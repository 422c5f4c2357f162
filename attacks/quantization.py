"""Adversarial examples on the 8-bit grid. Plain rounding undoes most, since attacks stop at the decision boundary."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from rejectbench.attacks.audit import Audit
from rejectbench.attacks.balls import choose, per_row
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import Goal
from rejectbench.attacks.momentum import running_mean

_LEVELS = 255
_STEPS = 100  # most rows succeed within a few; the rest need a search along the surface of the ball
_BISECTION_STEPS = 12
_L2_BUDGET_FRACTION = 0.95  # the rest is left for the rounding error


def find_quantized_examples(model: Executor, x: Tensor, adv_inputs: Tensor, goal: Goal) -> Tensor:
    """Return uint8 inputs within `goal.eps` that reach the goal wherever the search finds such, from `adv_inputs`."""
    quantized = _search_grid(model, x, adv_inputs, goal)
    rows = (model.value(quantized.float() / _LEVELS, goal) <= model.tolerance).nonzero()[:, 0]
    if len(rows) and goal.eps < math.inf:
        # The grid offers a little less than eps, where another class may be the one within reach.
        eps = math.floor(goal.eps * _LEVELS + 1e-4) / _LEVELS if goal.norm == "linf" else _L2_BUDGET_FRACTION * goal.eps
        starts = Audit()(model, x[rows], replace(goal[rows], eps=eps)).points
        retried = _search_grid(model, x[rows], starts, goal[rows])
        is_successful = model.value(retried.float() / _LEVELS, goal[rows]) > model.tolerance
        quantized[rows[is_successful]] = retried[is_successful]
    return quantized


def _search_grid(model: Executor, x: Tensor, adv_inputs: Tensor, goal: Goal) -> Tensor:
    """Ascend in continuous space, along the gradient at the quantized iterate."""
    best = _quantize_inputs(adv_inputs, x, goal)
    rows, iterates, velocity = torch.arange(len(x), device=x.device), adv_inputs, torch.zeros_like(x)
    for step in range(_STEPS):
        quantized = _quantize_inputs(iterates, x[rows], goal[rows])
        margins, gradient = model.climb(quantized.float() / _LEVELS, goal[rows])
        is_successful = margins > model.tolerance
        best[rows[is_successful]] = quantized[is_successful]
        rows, iterates, velocity, gradient = (part[~is_successful] for part in (rows, iterates, velocity, gradient))
        if not len(rows):
            break
        velocity = running_mean(velocity, gradient)
        iterates = iterates + _compute_step_size(step, x, goal) * goal.ball.ascent(velocity, iterates)
        iterates = iterates.clamp(0, 1) if math.isinf(goal.eps) else goal.project(iterates, x[rows])
    return best


def _compute_step_size(step: int, x: Tensor, goal: Goal) -> float:
    """A quarter of a level per pixel keeps an example near; within a budget, later steps also range further."""
    size = 0.25 / _LEVELS * (1 if goal.norm == "linf" else x[0].numel() ** 0.5)
    return size if math.isinf(goal.eps) else size + 0.25 * goal.eps * math.sin(math.pi * step / _STEPS) ** 2


def _quantize_inputs(inputs: Tensor, x: Tensor, goal: Goal) -> Tensor:
    """Round to the grid, shrinking the perturbation as far as is needed to stay within `goal.eps`."""
    levels, clean_levels = inputs.double() * _LEVELS, x.double() * _LEVELS
    radius = goal.eps * _LEVELS + 1e-4  # float32 holds k/255 only to 1e-5 levels
    if goal.norm == "linf":
        return (
            levels.round()
            .clamp((clean_levels - radius).ceil(), (clean_levels + radius).floor())
            .clamp(0, _LEVELS)
            .byte()
        )
    best, low, high = clean_levels.round(), levels.new_zeros(len(x)), levels.new_full((len(x),), 2)
    for _ in range(_BISECTION_STEPS):
        scale = (low + high) / 2
        rounded = torch.lerp(clean_levels, levels, per_row(scale.clamp(max=1), x)).round()
        fits = goal.ball.distance(rounded, clean_levels) <= radius
        best, low, high = choose(fits, rounded, best), torch.where(fits, scale, low), torch.where(fits, high, scale)
    return best.clamp(0, _LEVELS).byte()
