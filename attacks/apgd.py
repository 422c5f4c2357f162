"""APGD (Croce and Hein, 2020) on the reject-aware margin: sign or gradient steps that halve when they stall."""

from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks.balls import choose, per_row
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop
from rejectbench.attacks.goal import Goal


class Found(NamedTuple):
    """The best point of each search, and its margin."""

    points: Tensor
    margins: Tensor


class _Search(NamedTuple):
    x: Tensor
    labels: Tensor
    targets: Tensor
    weight: Tensor
    points: Tensor
    previous: Tensor
    gradient: Tensor
    margins: Tensor
    best: Tensor
    best_gradient: Tensor
    best_margins: Tensor
    step_size: Tensor
    rises: Tensor


def apgd(
    model: Executor,
    x: Tensor,
    goal: Goal,
    start: Tensor,
    steps: int,
    first_step: float = 2.0,
    weight: float = 1.0,
    focus: float = 0.0,
) -> Found:
    """Climb from `start`, stopping each row at its first success.

    first_step: in units of eps. weight: of the reject rule against the class margin. focus: see `Ball.ascent`.
    """
    ball = goal.ball

    def step(search: _Search, momentum: Tensor) -> _Search:
        ascent = ball.ascent(search.gradient, search.points, focus)
        ahead = ball.project(torch.addcmul(search.points, per_row(search.step_size, x), ascent), search.x)
        coasting = search.points + (search.points - search.previous)
        points = ball.project(torch.lerp(ahead, coasting, momentum), search.x)
        margins, gradient, _ = model.gradient(model.margin, points, search.labels, search.targets, search.weight)
        better = (margins > search.best_margins) & (search.best_margins <= model.tolerance)
        return search._replace(
            points=points,
            previous=search.points,
            gradient=gradient,
            margins=margins,
            best=choose(better, points, search.best),
            best_gradient=choose(better, gradient, search.best_gradient),
            best_margins=torch.where(better, margins, search.best_margins),
            rises=search.rises + (margins > search.margins),
        )

    weights = x.new_full((len(x), 1), weight)
    margins, gradient, _ = model.gradient(model.margin, start, goal.labels, goal.targets, weights)
    sizes, zeros = x.new_full((len(x),), first_step * goal.eps), torch.zeros_like(goal.labels)
    search = _Search(
        x, goal.labels, goal.targets, weights, start, start, gradient, margins, start, gradient, margins, sizes, zeros
    )
    loop: Loop[_Search] = Loop(step, finished=lambda search: search.best_margins > model.tolerance)
    momenta = x.new_tensor([0.0] + [0.25] * (steps - 1))
    halved = torch.ones_like(zeros, dtype=torch.bool)
    for window in momenta.split(_windows(steps)):
        before = search.best_margins
        search = loop.run(search, window)
        halved = (search.rises <= 0.75 * len(window)) | (~halved & (search.best_margins <= before))
        search = search._replace(
            points=choose(halved, search.best, search.points),
            gradient=choose(halved, search.best_gradient, search.gradient),
            margins=torch.where(halved, search.best_margins, search.margins),
            step_size=torch.where(halved, search.step_size / 2, search.step_size),
            rises=zeros,
        )
    return Found(search.best, search.best_margins)


def _windows(steps: int) -> list[int]:
    """The steps between checkpoints: 22% of the run, then 3% fewer each time, down to 6%."""
    windows: list[int] = []
    share = 22
    while (left := steps - sum(windows)) > 0:
        windows.append(min(left, max(2, steps * share // 100)))
        share = max(6, share - 3)
    return windows
