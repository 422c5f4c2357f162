"""The nearest accepted error: DDN (Rony et al., 2019) for L2, and the same scheme with sign steps for L-inf."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.balls import BALLS, choose, per_row
from rejectbench.attacks.base import Attack, register_attack
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop, rows_of
from rejectbench.attacks.goal import Goal
from rejectbench.attacks.momentum import running_mean
from rejectbench.attacks.square import square
from rejectbench.attacks.targets import select_nearest_targets

_FOCUS = (3.0, 1.0, 0.0)  # of the last three short searches: see `Ball.ascent`


class _Search(NamedTuple):
    x: Tensor
    labels: Tensor
    targets: Tensor
    points: Tensor
    velocity: Tensor
    radius: Tensor
    best: Tensor
    distance: Tensor  # of `best`; infinite until there is one


@dataclass(frozen=True)
class DDN(Attack):
    """Climb the margin in a ball that shrinks after each success and grows after each failure.

    Every target gets two short searches: one from the input, and one from the line to an accepted image of that
    class. Either can be far off on a model where the other is right. The `finalists` nearest then get `steps` more.
    Gradients then stall in a local optimum, so the winner gets `escapes` turns of Square in a slightly smaller ball,
    each followed by a short search.
    """

    short_steps: int = 30
    steps: int = 100
    finalists: int = 2
    escapes: int = 3
    queries: int = 320
    norms = ("l2",)
    bounded = False
    version = 2
    cost = 1100

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        targets = select_nearest_targets(model, x, goal)
        owner = torch.arange(len(x), device=x.device).repeat_interleave(targets.shape[1])
        aimed = goal[owner].aimed_at(targets.flatten())
        starts = _from_example(model, x[owner], aimed), _from_input(x[owner], aimed)
        pairs = _Search(*(torch.stack(columns, dim=1).flatten(0, 1) for columns in zip(*starts, strict=True)))
        search = self._shrink(model, pairs, goal, self.short_steps, 0.2)
        ranked = search.distance.view(len(x), -1).argsort(dim=1, stable=True)[:, : self.finalists]
        first_rows = torch.arange(len(x), device=x.device)[:, None] * 2 * targets.shape[1]
        search = self._shrink(model, rows_of(search, (first_rows + ranked).flatten()), goal, self.steps, 0.05)
        winner = search.distance.view_as(ranked).argmin(dim=1)
        search = rows_of(search, torch.arange(len(x), device=x.device) * ranked.shape[1] + winner)
        for turn in range(self.escapes):
            radius = torch.where(search.distance.isinf(), search.radius, 0.98 * search.distance)
            start = BALLS[goal.norm](per_row(radius, x)).project(search.best, x)
            reseeded = replace(goal, seeds=noise.derive(goal.seeds, turn))
            points = square(model, x, reseeded, start, self.queries, (0.05, 0.002), radius).points
            focus = _FOCUS[(turn - self.escapes) % len(_FOCUS)]
            search = search._replace(points=points, radius=radius, velocity=torch.zeros_like(x), targets=goal.targets)
            search = self._shrink(model, search, goal, self.short_steps, 0.03, focus)
        return search.best

    def _shrink(
        self, model: Executor, search: _Search, goal: Goal, steps: int, rate: float, focus: float = 0
    ) -> _Search:
        """rate: by how much the radius changes at first. It and the step size fall along a cosine."""
        ball = BALLS[goal.norm]
        widest = float(ball(0).distance(torch.ones_like(search.x[:1]), torch.zeros_like(search.x[:1])))

        def step(search: _Search, fading: Tensor) -> _Search:
            margins, gradient, _ = model.gradient(model.margin, search.points, search.labels, search.targets)
            success, distance = margins > model.tolerance, ball(0).distance(search.points, search.x)
            better = success & (distance < search.distance)
            # Until a first success the radius must keep growing, but no faster than the steps can follow.
            growth = torch.where(search.distance.isinf(), 1.12, 1 + rate * fading)
            radius = torch.where(success, distance * (1 - rate * fading), search.radius * growth).clamp(max=widest)
            velocity = running_mean(search.velocity, gradient)
            within = ball(per_row(radius, gradient))
            ahead = torch.addcmul(
                search.points, within.radius * (fading * 0.4 + 0.005), within.ascent(velocity, search.points, focus)
            )
            return search._replace(
                points=within.project(ahead, search.x),
                velocity=velocity,
                radius=radius,
                best=choose(better, search.points, search.best),
                distance=torch.where(better, distance, search.distance),
            )

        fading = 0.01 + 0.99 * (1 + torch.linspace(0, math.pi, steps, device=search.x.device).cos()) / 2
        return Loop(step, finished=lambda search: search.distance == 0).run(search, fading)


@dataclass(frozen=True)
class LinfDDN(DDN):
    norms = ("linf",)


def _from_input(x: Tensor, goal: Goal) -> _Search:
    radius, unknown = goal.ball.distance(x + 0.02, x), x.new_full((len(x),), torch.inf)
    return _Search(x, goal.labels, goal.targets, x, torch.zeros_like(x), radius, x, unknown)


def _from_example(model: Executor, x: Tensor, goal: Goal) -> _Search:
    """Bisect for the smallest ball in which the target's nearest accepted image, projected, still succeeds."""
    ball, example = BALLS[goal.norm], model.accepted_example(x, goal)
    high = ball(0).distance(example, x)
    low, best, found = torch.zeros_like(high), example, model.value(example, goal) > model.tolerance
    for _ in range(6):
        middle = (low + high) / 2
        points = ball(per_row(middle, x)).project(example, x)
        success = model.value(points, goal) > model.tolerance
        low, high = torch.where(success, low, middle), torch.where(success, middle, high)
        best, found = choose(success, points, best), found | success
    distance = ball(0).distance(best, x)
    points = ball(per_row(distance / 2, x)).project(best, x)
    aided = _Search(x, goal.labels, goal.targets, points, torch.zeros_like(x), distance / 2, best, distance)
    return _Search(*(choose(found, *columns) for columns in zip(aided, _from_input(x, goal), strict=True)))


register_attack("ddn", DDN())
register_attack("ddn-linf", LinfDDN())
