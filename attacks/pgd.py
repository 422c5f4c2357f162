"""Plain projected gradient descent (Madry et al., 2018), on the reject-aware margin."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks.balls import choose
from rejectbench.attacks.base import Attack, register_attack
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop
from rejectbench.attacks.goal import Goal

_BLEND = 0.07  # follow every likely wrong class, as cross-entropy does, and not just the one in the lead


class _Search(NamedTuple):
    x: Tensor
    labels: Tensor
    targets: Tensor
    points: Tensor
    margins: Tensor


@dataclass(frozen=True)
class PGD(Attack):
    """One random start and steps of `step_size` times eps. A row stops at its first success."""

    steps: int = 100
    step_size: float = 0.1
    version = 1

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        points = goal.ball.random_point(x, goal.seeds)
        search = _Search(x, goal.labels, goal.targets, points, x.new_zeros(len(x)))
        rough_steps = 0 if model.rough is model else self.steps * 4 // 5
        search = self._run(model.rough, goal, search, rough_steps)
        search = self._run(model, goal, search, self.steps - rough_steps)
        return choose(model.value(search.points, goal) > -model.tolerance, search.points, x)

    def _run(self, model: Executor, goal: Goal, search: _Search, steps: int) -> _Search:
        ball, margin = goal.ball, replace(model.margin, blend=_BLEND)

        def step(search: _Search, _: Tensor) -> _Search:
            margins, gradient, _reading = model.gradient(margin, search.points, search.labels, search.targets)
            ahead = search.points.add(ball.ascent(gradient, search.points), alpha=self.step_size * goal.eps)
            points = choose(margins > model.tolerance, search.points, ball.project(ahead, search.x))
            return search._replace(points=points, margins=margins)

        loop: Loop[_Search] = Loop(step, finished=lambda search: search.margins > model.tolerance)
        return loop.run(search._replace(margins=torch.zeros_like(search.margins)), steps)


register_attack("pgd", PGD())
