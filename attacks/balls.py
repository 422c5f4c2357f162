"""The sets that attacks move in: a norm ball, cut to [0, 1]."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from rejectbench.attacks import noise


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """[batch] shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def choose(condition: Tensor, these: Tensor, those: Tensor) -> Tensor:
    """`torch.where` with one condition for each row."""
    return torch.where(per_row(condition, these), these, those)


def unit_length(vectors: Tensor) -> Tensor:
    """Each row scaled to an L2 norm of 1, however tiny or huge it was. Zero rows stay zero."""
    vectors = vectors / per_row(vectors.flatten(1).abs().amax(dim=1).clamp(min=1e-38), vectors)
    return vectors / per_row(vectors.flatten(1).norm(dim=1).clamp(min=1e-12), vectors)


@dataclass(frozen=True)
class Ball:
    """radius: one number, or one for each row, shaped by `per_row`."""

    radius: float | Tensor
    order: ClassVar[float]

    def distance(self, points: Tensor, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm((points - x).flatten(1), self.order, dim=1)

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def ascent(self, gradient: Tensor, points: Tensor, focus: float = 0) -> Tensor:
        """The steepest step of length 1.

        focus: in L2, above 0 the step favours the steepest pixels. A network that ignores small changes needs that.
        """
        raise NotImplementedError

    def random_point(self, x: Tensor, seeds: Tensor) -> Tensor:
        direction = 2 * noise.uniform(seeds, x[0].numel()).view_as(x) - 1
        length = per_row(self.distance(direction, torch.zeros_like(x)), x)
        return self.project(x + self.radius * direction / length.clamp(min=1e-12), x)


class LinfBall(Ball):
    order = torch.inf

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        return points.clamp(x - self.radius, x + self.radius).clamp_(0, 1)

    def ascent(self, gradient: Tensor, points: Tensor, focus: float = 0) -> Tensor:
        return gradient.sign()


class L2Ball(Ball):
    order = 2

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        # Clipping first spends no length on what the box would cut off anyway.
        change = points.clamp(0, 1) - x
        length = per_row(change.flatten(1).norm(dim=1), x).clamp(min=1e-12)
        return (x + change * (self.radius / length).clamp(max=1)).clamp_(0, 1)

    def ascent(self, gradient: Tensor, points: Tensor, focus: float = 0) -> Tensor:
        step = unit_length(gradient.masked_fill(pressed_against_box(points, gradient), 0))
        return unit_length(step * step.abs() ** focus) if focus else step


def pressed_against_box(points: Tensor, direction: Tensor) -> Tensor:
    return torch.where(direction > 0, points >= 1, points <= 0)


BALLS: dict[str, type[Ball]] = {"linf": LinfBall, "l2": L2Ball}
