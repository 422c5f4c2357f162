"""Steps along a running mean of gradients (Dong et al., 2018), on the reject-aware margin.

An l1 distance has a crease wherever an offset is zero. Plain steps zigzag across it; the mean runs along it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks.apgd import Found
from rejectbench.attacks.balls import BALLS, choose, unit_length
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop
from rejectbench.attacks.goal import Goal


class _Search(NamedTuple):
    x: Tensor
    labels: Tensor
    targets: Tensor
    weight: Tensor
    points: Tensor
    velocity: Tensor
    best: Tensor
    margins: Tensor  # of `best`


def running_mean(velocity: Tensor, gradient: Tensor) -> Tensor:
    return torch.lerp(unit_length(gradient), velocity, 0.6)


def momentum(
    model: Executor,
    x: Tensor,
    goal: Goal,
    start: Tensor,
    steps: int,
    first_step: float = 1.0,
    weight: float = 1.0,
    focus: float = 0.0,
    wider: float = 0.0,
) -> Found:
    """Takes what `apgd` takes. The step size falls along a cosine.

    wider: the ball starts larger by this share and shrinks to eps, which leads to other optima.
    """

    def step(search: _Search, setting: Tensor) -> _Search:
        size, next_radius, is_within_eps = setting
        margins, gradient, _ = model.gradient(model.margin, search.points, search.labels, search.targets, search.weight)
        better = (margins > search.margins) & (search.margins <= model.tolerance) & (is_within_eps > 0)
        velocity, ball = running_mean(search.velocity, gradient), BALLS[goal.norm](next_radius)
        ahead = torch.addcmul(search.points, size, ball.ascent(velocity, search.points, focus))
        return search._replace(
            points=ball.project(ahead, search.x),
            velocity=velocity,
            best=choose(better, search.points, search.best),
            margins=torch.where(better, margins, search.margins),
        )

    done = torch.linspace(0, 1, steps + 1, device=x.device)
    sizes, excess = first_step * (0.505 + 0.5 * (math.pi * done).cos()), wider * (1 - done / 0.65).relu()
    settings = torch.stack([goal.eps * sizes, goal.eps * (1 + excess), (excess.roll(1) == 0).float()], dim=1)
    weights, unscored = x.new_full((len(x), 1), weight), x.new_full((len(x),), -torch.inf)
    search = _Search(x, goal.labels, goal.targets, weights, start, torch.zeros_like(x), start, unscored)
    search = Loop(step, finished=lambda search: search.margins > model.tolerance).run(search, settings)
    return Found(search.best, search.margins)
