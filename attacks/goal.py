"""What an attack is trying to do, row by row."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rejectbench.attacks.balls import BALLS, Ball
from rejectbench.models.classifier import REJECT

ANY_WRONG = -3  # as a target: any class but the label
NO_LABEL = -1  # as a label: rubbish, for which every answer is wrong
MAX_TARGETS = 9  # that an attack follows at a time


@dataclass(frozen=True)
class Goal:
    """One row for each (input, target) pair.

    targets: a class, `ANY_WRONG`, or `REJECT` for a forced rejection.
    seeds: the same for the rows of one input and different between inputs, whatever the batch.
    eps: infinite for attacks that look for the nearest success.
    """

    labels: Tensor
    targets: Tensor
    seeds: Tensor
    norm: str = "linf"
    eps: float = torch.inf

    def __getitem__(self, rows: Tensor | slice | tuple[slice, None]) -> "Goal":
        return replace(self, labels=self.labels[rows], targets=self.targets[rows], seeds=self.seeds[rows])

    def inputs(self) -> tuple[Tensor, Tensor]:
        """One row for each distinct input, and for each row the position of its input among those."""
        distinct, owner = self.seeds.unique(return_inverse=True)
        rows = torch.arange(len(owner), device=owner.device)
        return torch.zeros_like(distinct).scatter_reduce(0, owner, rows, "amax"), owner

    def aimed_at(self, targets: Tensor) -> "Goal":
        return replace(self, targets=targets)

    @property
    def ball(self) -> Ball:
        return BALLS[self.norm](self.eps)

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        """`points` moved to within eps of `x`, and into [0, 1]."""
        return self.ball.project(points, x)

    def reached(self, predictions: Tensor) -> Tensor:
        """The one definition of success. A rejection is a success only where it was the aim."""
        wrong = (predictions >= 0) & (predictions != self.labels)
        return torch.where(self.targets == ANY_WRONG, wrong, predictions == self.targets)

    def reached_or_rejected(self, predictions: Tensor) -> Tensor:
        """Where reject-blind tools stop: to them, a rejection is an untargeted success."""
        return self.reached(predictions) | ((self.targets == ANY_WRONG) & (predictions == REJECT))


def likeliest_wrong_classes(scores: Tensor, labels: Tensor) -> Tensor:
    """[batch, targets], the likeliest first. A rubbish input has no label to leave out."""
    classes = torch.arange(scores.shape[1], device=scores.device)
    ranked = scores.nan_to_num(0).masked_fill(classes == labels[:, None], -torch.inf)
    return ranked.argsort(dim=1, descending=True, stable=True)[:, : min(MAX_TARGETS, len(classes) - 1)]
