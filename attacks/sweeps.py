"""FGSM, GA and IGSA as Foolbox 1.1.0 ran them.

They climb away from the true label and never aim at a target: a "targeted" success is a class that the path
happens to cross. So one sweep for each input serves all of its rows.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks.balls import choose, per_row, unit_length
from rejectbench.attacks.base import Attack, register_attack
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop
from rejectbench.attacks.goal import Goal
from rejectbench.models.classifier import INVALID
from rejectbench.models.losses import is_label
from rejectbench.models.rules import Reading

_FINE = 20  # a success within this many grid points is searched again, at this many finer ones


def away_from_label(model: Executor, x: Tensor, labels: Tensor) -> tuple[Tensor, Reading]:
    """The direction of cross-entropy's gradient, from a loss that doesn't underflow when the model is sure."""

    def loss(reading: Reading, labels: Tensor) -> Tensor:
        columns = model.margin.columns(reading)
        others = columns.masked_fill(is_label(columns, labels), -torch.inf).logsumexp(dim=1)
        return others - columns.gather(1, labels[:, None])[:, 0]

    return model.gradient(loss, x, labels)[1:]


def stops(goal: Goal, answers: Tensor) -> Tensor:
    """Foolbox's criterion, for answers of shape [rows, points]. NaN scores stop a search too."""
    return goal[:, None].reached_or_rejected(answers) | (answers == INVALID)


@dataclass(frozen=True)
class PaperAttack(Attack):
    goals: ClassVar[tuple[str, ...]] = ("targeted", "untargeted")
    norms = ("l2",)
    bounded = False


@dataclass(frozen=True)
class SingleStep(PaperAttack):
    """The first success along one line: the gradient's sign (FGSM) or the gradient at an RMS of 1 (GA)."""

    sign: bool
    epsilons: int = 1000
    version = 1
    cost = 400

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        inputs, owner = goal.inputs()
        origins, labels = x[inputs], goal.labels[inputs]
        gradient, _ = away_from_label(model, origins, labels)
        line = gradient.sign() if self.sign else unit_length(gradient) * x[0].numel() ** 0.5

        def answers_at(sizes: Tensor, which: Tensor) -> Tensor:
            points = torch.addcmul(
                origins[which, None], sizes.view(*sizes.shape, *[1] * (x.dim() - 1)), line[which, None]
            )
            reading = model.read(points.clamp_(0, 1).flatten(0, 1))
            return model.margin.sure_answers(reading).view(len(which), -1)

        grid = torch.arange(self.epsilons + 1, device=x.device) / self.epsilons
        position = torch.full_like(owner, -1)  # of each row's first success on the grid
        start = 0
        while start < len(grid) and len(unfinished := owner[position < 0].unique()):
            block = grid[start : start + max(1, min(100, model.rows_at_once // len(unfinished)))]
            answers = labels[:, None].repeat(1, len(block))
            answers[unfinished] = answers_at(block[None], unfinished)
            hit, first = stops(goal, answers[owner]).max(dim=1)
            position = torch.where(hit & (position < 0), start + first, position)
            start += len(block)

        sizes = grid[position.clamp(min=0)]
        early = ((position > 0) & (position <= _FINE)).nonzero()[:, 0]
        if len(early):
            finer = sizes[early, None] * torch.arange(1, _FINE + 1, device=x.device) / _FINE
            hit, first = stops(goal[early], answers_at(finer, owner[early])).max(dim=1, keepdim=True)
            sizes[early] = torch.where(hit, finer.gather(1, first), sizes[early, None])[:, 0]
        return torch.addcmul(x, per_row(sizes, x), line[owner]).clamp_(0, 1)


class _Paths(NamedTuple):
    points: Tensor
    gradient: Tensor
    labels: Tensor
    sizes: Tensor
    answers: Tensor


@dataclass(frozen=True)
class IterativeSign(PaperAttack):
    """IGSA: the nearest success on `epsilons` paths of sign steps. Eps is the step's size, not a budget."""

    epsilons: int = 100
    steps: int = 10
    version = 1
    cost = 1000

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        inputs, owner = goal.inputs()
        origins, labels = x[inputs], goal.labels[inputs]
        gradient, reading = away_from_label(model, origins, labels)
        done = stops(goal, model.margin.sure_answers(reading)[owner, None])[:, 0]
        best, nearest = x, torch.where(done, 0, torch.inf)

        def step(paths: _Paths, last: bool = False) -> _Paths:
            points = torch.addcmul(paths.points, paths.sizes, paths.gradient.sign()).clamp_(0, 1)
            slope, seen = (paths.gradient, model.read(points)) if last else away_from_label(model, points, paths.labels)
            return paths._replace(points=points, gradient=slope, answers=model.margin.sure_answers(seen))

        loop: Loop[_Paths] = Loop(lambda paths, _: step(paths))
        grid = torch.arange(1, self.epsilons + 1, device=x.device) / (self.epsilons * self.steps)
        for block in grid.split(max(1, model.rows_at_once // len(inputs))):
            which = torch.arange(len(inputs), device=x.device).repeat_interleave(len(block))
            starts = origins[which]
            paths = _Paths(starts, gradient[which], labels[which], per_row(block.repeat(len(inputs)), x), which)
            for number in range(1, self.steps + 1):
                paths = loop.run(paths, 1) if number < self.steps else step(paths, last=True)
                distances = (paths.points - starts).flatten(1).norm(dim=1).view(len(inputs), -1)[owner]
                hits = stops(goal, paths.answers.view(len(inputs), -1)[owner])
                distance, path = distances.masked_fill(~hits, torch.inf).min(dim=1)
                best = choose(distance < nearest, paths.points[owner * len(block) + path], best)
                nearest = torch.minimum(distance, nearest)
        return best


GRADIENT_ATTACK = SingleStep(sign=False)
register_attack("fgsm", SingleStep(sign=True))
register_attack("ga", GRADIENT_ATTACK)
register_attack("igsa", IterativeSign())
