"""The audit's bookkeeping: the best points so far, and who deserves another round."""

import torch
from torch import Tensor

from rejectbench.attacks.balls import choose
from rejectbench.attacks.base import Candidates
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.attacks.targets import screen_targets

BY_GRADIENT, BY_SEARCH, STILL_IMPROVING = "found by gradients", "found by square", "still improving"
_RECENT_ROUNDS = 3


class Board:
    """The best point so far for each input, and for each of its targets."""

    def __init__(self, model: Executor, x: Tensor, goal: Goal) -> None:
        self.model, self.x, self.goal = model, x, goal
        free = bool((goal.targets == ANY_WRONG).all())
        self.targets, screened = screen_targets(model, x, goal) if free else (goal.targets[:, None], x[:, None])
        self.pair_points = x[:, None].repeat_interleave(self.targets.shape[1], dim=1)
        self.pair_margins = torch.full_like(self.targets, -torch.inf, dtype=x.dtype)
        self.points, self.margins = x.clone(), torch.full_like(goal.labels, -torch.inf, dtype=x.dtype)
        self.by_search = torch.zeros_like(goal.labels, dtype=torch.bool)
        self.last_gain = torch.zeros_like(self.margins)
        self.enter(torch.arange(len(x), device=x.device), x[:, None], by_search=False)
        self.clean_margins = self.margins.clone()
        if screened.shape[1] > 1:
            self.enter(torch.arange(len(x), device=x.device), screened, by_search=False)
        self.last_gain.zero_()
        self.history: list[Tensor] = []  # the margins before each round

    def contenders(self, within: float, patience: float = 1) -> Tensor:
        """The unbroken inputs that are near success and still moving towards it, judged each on its own record."""
        lacking, gained = -self.margins / patience, self.margins - self.clean_margins
        near = (lacking <= within * gained) | (within == torch.inf)
        if len(self.history) > _RECENT_ROUNDS:
            recent = self.margins - self.history[-_RECENT_ROUNDS]
            near &= (lacking <= 4 * recent) | (lacking <= 0.04 * gained)
        flat = gained <= self.model.tolerance  # no gain at all is a sign of a flat model, not of a distant success
        return ((self.margins <= self.model.tolerance) & (near | flat)).nonzero()[:, 0]

    def most_promising(self, rows: Tensor, count: int) -> Tensor:
        return self.pair_margins[rows].argsort(dim=1, descending=True, stable=True)[:, :count]

    def enter(self, rows: Tensor, points: Tensor, by_search: bool) -> None:
        """Score `points`, [rows, tries, ...], for the goal and for every target, and keep what is better."""
        before, everyone = self.margins[rows], torch.arange(len(rows), device=rows.device)
        aims = torch.cat([self.goal.targets[rows, None], self.targets[rows]], dim=1)
        margins = self.model.margins_for(points, self.goal.labels[rows], aims)
        best, winner = margins.max(dim=1)
        chosen = points[everyone[:, None], winner]

        better = best[:, 0] > before
        self.points[rows] = choose(better, chosen[:, 0], self.points[rows])
        self.margins[rows] = torch.maximum(best[:, 0], before)
        self.by_search[rows] = torch.where(better, by_search, self.by_search[rows])
        self.last_gain[rows] = self.margins[rows] - before
        row, slot = (best[:, 1:] > self.pair_margins[rows]).nonzero().T
        self.pair_points[rows[row], slot] = chosen[row, slot + 1]
        self.pair_margins[rows[row], slot] = best[row, slot + 1]

    def result(self) -> Candidates:
        close = self.margins > -self.model.tolerance  # the judge decides these
        notes = [
            "" if at_once else (BY_SEARCH if search else BY_GRADIENT) if hit else STILL_IMPROVING if moving else ""
            for at_once, hit, search, moving in zip(
                (self.clean_margins > 0).tolist(),
                close.tolist(),
                self.by_search.tolist(),
                (self.last_gain > -self.margins).tolist(),
                strict=True,
            )
        ]
        return Candidates(choose(close, self.points, self.x), notes)
