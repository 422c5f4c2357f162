"""Szegedy et al.'s attack as Foolbox 1.1.0 posed it: minimise |x - x0|^2 + c * cross-entropy(target)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.balls import choose
from rejectbench.attacks.base import register_attack
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.attacks.quasi_newton import Memory, descent, empty_memory, remember
from rejectbench.attacks.sweeps import GRADIENT_ATTACK, PaperAttack, stops
from rejectbench.models.classifier import REJECT
from rejectbench.models.rules import Reading

_EXTRA_SOLVES = 12  # for the few rows that no value of c has cracked yet


class _Search(NamedTuple):
    origins: Tensor  # every image here is flat
    labels: Tensor
    targets: Tensor  # what counts as success
    aims: Tensor  # the column whose cross-entropy is minimised
    c: Tensor
    points: Tensor
    loss: Tensor  # the cross-entropy at `points`, and its gradient
    slope: Tensor
    best: Tensor
    best_distance: Tensor
    succeeded: Tensor  # this and the rest belong to one solve
    step_size: Tensor
    moves: Tensor  # the fields of `Memory`
    changes: Tensor
    products: Tensor
    scale: Tensor


@dataclass(frozen=True)
class LBFGS(PaperAttack):
    """c starts from the model's own scale, grows fourfold until a solve succeeds, and is then bisected.

    Each solve starts where the last one ended, and every point evaluated is a candidate.
    """

    solves: int = 6
    iterations: int = 25
    memory: int = 8
    goals = ("targeted", "untargeted", "rubbish")
    version = 1
    cost = 2000

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        flat, aims = x.flatten(1), _aims(model, x, goal)
        loss, slope, done = _evaluate(model, flat, goal, aims)
        # On a linear model a quarter of this c would just reach the target; a real one needs more.
        c = (4 * loss / slope.square().sum(dim=1)).nan_to_num(1, 1).clamp(1e-20, 1e20)
        too_small, enough = torch.zeros_like(c), torch.full_like(c, torch.inf)
        points, best, best_distance = flat.clone(), flat.clone(), torch.where(done, 0, torch.inf)
        lasting = (points, loss, slope, best, best_distance)
        loop: Loop[_Search] = Loop(lambda search, iteration: _iterate(model, search, iteration))
        for number in range(self.solves + _EXTRA_SOLVES):
            rows = (best_distance > 0 if number < self.solves else best_distance.isinf()).nonzero()[:, 0]
            if not len(rows):
                break
            given = (column[rows] for column in (flat, goal.labels, goal.targets, aims, c, *lasting))
            fresh = (torch.zeros_like(done[rows]), torch.ones_like(c[rows]), *empty_memory(flat[rows], self.memory))
            solved = loop.run(_Search._make([*given, *fresh]), self.iterations)
            for column, values in zip(lasting, solved[5:], strict=False):
                column[rows] = values
            enough[rows] = torch.where(solved.succeeded, solved.c, enough[rows])
            too_small[rows] = torch.where(solved.succeeded, too_small[rows], solved.c)
            c = torch.where(enough.isinf(), 4 * c, (too_small + enough) / 2)
        return _without_overshoot(model, x, best.view_as(x), goal)


def _without_overshoot(model: Executor, x: Tensor, points: Tensor, goal: Goal) -> Tensor:
    """Bisect back towards `x`. Foolbox gets to the boundary by bisecting c, at a whole solve for each step."""
    failed = x
    for _ in range(8):
        middle = (failed + points) / 2
        success = stops(goal, model.margin.sure_answers(model.read(middle))[:, None])[:, 0]
        points, failed = choose(success, middle, points), choose(success, failed, middle)
    return points


def _evaluate(model: Executor, points: Tensor, goal: Goal, aims: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The cross-entropy, its gradient, and whether each point is a success."""

    def cross_entropy(reading: Reading, aims: Tensor) -> Tensor:
        return -model.margin.columns(reading).log_softmax(dim=1).gather(1, aims[:, None])[:, 0]

    loss, slope, reading = model.gradient(cross_entropy, points.view(-1, *model.references.shape[1:]), aims)
    return loss, slope.flatten(1), stops(goal, model.margin.sure_answers(reading)[:, None])[:, 0]


def _iterate(model: Executor, search: _Search, iteration: Tensor) -> _Search:
    memory = Memory(search.moves, search.changes, search.products, search.scale)
    c, offset = search.c[:, None], search.points - search.origins
    gradient = torch.addcmul(offset, c, search.slope)
    direction = descent(memory, search.points, gradient, iteration)
    trial = torch.addcmul(search.points, search.step_size[:, None], direction).clamp_(0, 1)
    loss, slope, success = _evaluate(model, trial, Goal(search.labels, search.targets, search.aims), search.aims)

    move, distance = trial - search.points, (trial - search.origins).square().sum(dim=1)
    gain = (offset.square().sum(dim=1) - distance) / 2 + search.c * (search.loss - loss)
    accepted = gain >= (-1e-4 * (gradient * move).sum(dim=1)).clamp(min=0)  # Armijo's test
    better = success & (distance < search.best_distance)
    return search._replace(
        points=choose(accepted, trial, search.points),
        loss=torch.where(accepted, loss, search.loss),
        slope=choose(accepted, slope, search.slope),
        best=choose(better, trial, search.best),
        best_distance=torch.where(better, distance, search.best_distance),
        succeeded=search.succeeded | (success & accepted),
        step_size=torch.where(accepted, (search.step_size * 2).clamp(max=1), search.step_size / 2),
        **remember(memory, move, torch.addcmul(move, c, slope - search.slope), iteration)._asdict(),
    )


def _aims(model: Executor, x: Tensor, goal: Goal) -> Tensor:
    """An untargeted row aims where GA ends, which is usually "reject", or at a random class if GA fails."""
    aims = goal.targets.clone()
    rows = (goal.targets == ANY_WRONG).nonzero()[:, 0]
    if len(rows):
        labels = goal.labels[rows]
        reached = model.predict(GRADIENT_ATTACK(model, x[rows], goal[rows]))
        columns = model.classes + model.can_reject
        drawn = (labels + 1 + noise.derive(goal.seeds[rows], 0) % (columns - 1)) % columns
        aims[rows] = torch.where(reached == labels, drawn, reached)
    return aims.masked_fill(aims == REJECT, model.classes - 1 + model.can_reject)


register_attack("lbfgs", LBFGS())
