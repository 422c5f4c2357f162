"""The audit: the worst case over APGD, momentum steps and Square, with the budget spent where success is near."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.apgd import apgd
from rejectbench.attacks.base import Attack, Candidates, register_attack
from rejectbench.attacks.board import Board
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.attacks.momentum import momentum
from rejectbench.attacks.square import square, stripes
from rejectbench.models.classifier import REJECT


@dataclass(frozen=True)
class Round:
    """One pass over the inputs that are unbroken and near enough.

    method: "apgd", "momentum" or "square".
    steps: gradients, or for Square queries.
    start: "clean", "random", "stripes", "example" (an accepted image of the target class) or "best" (so far).
    targets: how many of each input's most promising targets are tried; 0 is one untargeted search.
    within: the margin that an input may still lack, as a multiple of what it has gained so far.
    size: the first step in eps, or the share of the image that Square's first window covers.
    weight: of the reject rule against the class margin.
    wider: for "momentum", by what share the ball is too large at first.
    """

    method: str
    steps: int
    start: str
    targets: int
    within: float = torch.inf
    size: float = 2.0
    weight: float = 1.0
    wider: float = 0.0


# Gradient steps and random search take turns: each frees the other from where it stalls.
ROUNDS = (
    Round("apgd", 10, "clean", 0),
    Round("momentum", 10, "example", 9, size=1),
    Round("square", 160, "best", 0, size=0.1),
    Round("apgd", 20, "random", 3, within=1.0),
    Round("square", 400, "best", 0, within=1.0, size=0.05),
    Round("momentum", 40, "best", 2, within=0.5, size=0.7),
    Round("apgd", 30, "example", 3, within=0.3, size=1, weight=4),
    Round("square", 1000, "best", 0, within=0.3, size=0.1),
    Round("momentum", 100, "example", 2, within=0.15, size=0.5, wider=0.5),
    Round("apgd", 50, "best", 2, within=0.15, size=0.5, weight=0.25),
    Round("square", 1000, "stripes", 0, within=0.08, size=0.3),
    Round("momentum", 60, "random", 5, within=0.08, size=1),
    Round("square", 1600, "best", 0, within=0.06, size=0.03),
    Round("momentum", 150, "clean", 2, within=0.06, size=0.7, wider=0.3),
    Round("momentum", 150, "best", 2, within=0.06, size=0.3),
)
_REJECTION_ROUNDS = 6  # a forced rejection has no target to get right, so it gets the first rounds only
# In L2, what resists gets all rounds again, these with steps that favour the steepest pixels by so much.
_FOCUS = {1: 1.0, 3: 3.0, 5: 1.0, 8: 2.0, 11: 3.0, 13: 1.0}


@dataclass(frozen=True)
class Audit(Attack):
    """effort: multiplies every round's steps, and widens who gets them.
    examples: whether accepted images serve as starts; without them those rounds start at random.
    """

    effort: float = 1.0
    examples: bool = True
    rounds: tuple[Round, ...] = ROUNDS
    goals = ("untargeted", "reject", "rubbish")
    version = 2
    cost = 600

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Candidates:
        points, notes = x.clone(), [""] * len(x)
        for kind in (goal.targets == ANY_WRONG, goal.targets != ANY_WRONG):
            rows = kind.nonzero()[:, 0]
            for focus in ({}, _FOCUS) if goal.norm == "l2" else ({},):
                if not len(rows):
                    break
                board = self._search(model, x[rows], goal[rows], focus)
                found = board.result()
                moved = (found.points != x[rows]).flatten(1).any(dim=1)
                points[rows[moved]] = found.points[moved]
                for row, note in zip(rows.tolist(), found.notes, strict=True):
                    notes[row] = note or notes[row]
                rows = rows[board.margins <= model.tolerance]
        return Candidates(points, notes)

    def shorten_search(self) -> "Audit":
        """Return the first round alone: enough to contradict a wrong certificate, at a small part of the cost."""
        return replace(self, rounds=self.rounds[:1])

    def _search(self, model: Executor, x: Tensor, goal: Goal, focus: dict[int, float]) -> Board:
        board = Board(model, x, goal)
        for number, round_ in enumerate(self.rounds[:_REJECTION_ROUNDS] if goal.targets[0] == REJECT else self.rounds):
            rows = board.contenders(round_.within, patience=self.effort**0.5)
            board.history.append(board.margins.clone())
            if len(rows):
                points = self._play(round_, number, board, rows, focus.get(number, 0))
                board.enter(rows, points, by_search=round_.method == "square")
        return board

    def _play(self, round_: Round, number: int, board: Board, rows: Tensor, focus: float) -> Tensor:
        """The round's points, as [rows, tries, ...]."""
        model, slots = board.model, board.most_promising(rows, max(1, round_.targets))
        owner = rows.repeat_interleave(slots.shape[1])
        x, goal = board.x[owner], board.goal[owner]
        aimed = goal.aimed_at(board.targets[owner, slots.flatten()])
        goal = replace(
            aimed if round_.targets else goal, seeds=noise.derive(goal.seeds, 1024 * number + slots.flatten())
        )

        if round_.start == "example" and self.examples:
            earlier = sum(other.start == "example" for other in self.rounds[:number])
            start = goal.project(model.accepted_example(x, aimed, rank=earlier), x)
        elif round_.start == "best":
            start = board.pair_points[owner, slots.flatten()]
        elif round_.start == "stripes":
            start = stripes(x, goal)
        else:
            start = x if round_.start == "clean" else goal.ball.random_point(x, goal.seeds)

        steps = max(1, round(round_.steps * self.effort))
        searcher = model if round_.start == "best" else model.rough  # polishing needs full precision
        if round_.method == "square":
            found = square(searcher, x, goal, start, steps, (round_.size, 0.002))
        elif round_.method == "apgd":
            found = apgd(searcher, x, goal, start, steps, round_.size, round_.weight, focus)
        else:
            found = momentum(searcher, x, goal, start, steps, round_.size, round_.weight, focus, round_.wider)
        return found.points.unflatten(0, slots.shape)


register_attack("audit", Audit())
