"""Square (Andriushchenko et al., 2020) on the reject-aware margin: a random search that needs no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.apgd import Found
from rejectbench.attacks.balls import L2Ball, choose
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.engine.loops import Loop
from rejectbench.attacks.goal import Goal

PROPOSALS = 4  # tried side by side in each step. Few are accepted, so this wastes little and fills the device.


class _Search(NamedTuple):
    x: Tensor  # every image here is [batch, channels, height, width]
    labels: Tensor
    targets: Tensor
    seeds: Tensor
    radii: Tensor
    best: Tensor
    margins: Tensor


def square(
    model: Executor,
    x: Tensor,
    goal: Goal,
    start: Tensor,
    queries: int,
    areas: tuple[float, float],
    radii: Tensor | None = None,
) -> Found:
    """Change one window at a time and keep what raises the margin.

    areas: the window's share of the image at the start and at the end; it shrinks geometrically.
    radii: one for each row, in place of eps.
    """
    images = _as_images(x)
    channels, height, width = images.shape[1:]
    propose = _flip_window if goal.norm == "linf" else _add_bump
    down, across = (torch.arange(size, device=x.device) for size in (height, width))

    def step(search: _Search, setting: Tensor) -> _Search:
        number, tall, wide = setting
        draws = noise.uniform(noise.derive(search.seeds, number), PROPOSALS * (3 + channels))
        draws = draws.view(len(draws), PROPOSALS, -1)
        rows, columns = _window(down, tall, draws[..., :1]), _window(across, wide, draws[..., 1:2])
        window = rows[:, :, None, :, None] * columns[:, :, None, None, :]
        trials = propose(search.best[:, None], search.x[:, None], window, draws[..., 2:, None, None], search.radii)
        labels, targets = (
            column[:, None].expand(-1, PROPOSALS).flatten() for column in (search.labels, search.targets)
        )
        margins, winner = model.margin_at(trials.view(-1, *x.shape[1:]), labels, targets).view(-1, PROPOSALS).max(dim=1)
        # Equal counts as better, so that the search can cross a plateau.
        better = (margins >= search.margins) & (search.margins <= model.tolerance)
        chosen = trials[torch.arange(len(winner), device=x.device), winner]
        return search._replace(
            best=choose(better, chosen, search.best), margins=torch.where(better, margins, search.margins)
        )

    steps = max(1, queries // PROPOSALS)
    pixels = height * width * areas[0] * (areas[1] / areas[0]) ** torch.linspace(0, 1, steps, device=x.device)
    tall = pixels.sqrt().round().clamp(1, height)
    wide = torch.where(tall < height, tall, (pixels / tall).round()).clamp(1, width)
    settings = torch.stack([torch.arange(steps, device=x.device), tall.long(), wide.long()], dim=1)
    radii = (x.new_full((len(x),), goal.eps) if radii is None else radii).view(-1, 1, 1, 1, 1)
    search = _Search(images, goal.labels, goal.targets, goal.seeds, radii, _as_images(start), model.value(start, goal))
    search = Loop(step, finished=lambda search: search.margins > model.tolerance).run(search, settings)
    return Found(search.best.view_as(x), search.margins)


def stripes(x: Tensor, goal: Goal) -> Tensor:
    """Square's usual start: each column of each channel moved all the way up or down."""
    images = _as_images(x)
    signs = (noise.uniform(goal.seeds, images[0, :, 0].numel()) < 0.5).view_as(images[:, :, :1]) * 2.0 - 1
    return goal.project((images + goal.eps * signs).view_as(x), x)


def _as_images(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x.reshape(len(x), 1, -1, x.shape[-1])


def _window(positions: Tensor, size: Tensor, draws: Tensor) -> Tensor:
    """Along one axis: a tent of this size at a random place, and zero outside it."""
    offsets = positions - (draws * (len(positions) - size + 1)).floor()
    return torch.minimum(offsets + 1, size - offsets).clamp(min=0)


def _flip_window(best: Tensor, x: Tensor, window: Tensor, draws: Tensor, radii: Tensor) -> Tensor:
    """Send the window to the top or the bottom of its range. A draw that would change nothing is reversed."""
    low, high, inside = (x - radii).clamp(min=0), (x + radii).clamp(max=1), window.sign()
    up = draws[:, :, 1:] < 0.5
    room_above = (inside * (high - best)).sum(dim=(3, 4), keepdim=True)
    room_below = (inside * (best - low)).sum(dim=(3, 4), keepdim=True)
    up = up ^ (torch.where(up, room_above, room_below).sum(dim=2, keepdim=True) < 1e-6)
    return torch.lerp(best, torch.lerp(low, high, up.to(x.dtype)), inside)


def _add_bump(best: Tensor, x: Tensor, window: Tensor, draws: Tensor, radii: Tensor) -> Tensor:
    """Add a bump of random sign and size. Projecting back then takes its mass from the rest of the image."""
    bump = window * (draws[:, :, 1:] - 0.5).sign()
    length = radii * 0.1 * 10 ** draws[:, :, :1]
    trials = best + bump * length / bump.square().sum(dim=(2, 3, 4), keepdim=True).sqrt().clamp(min=1e-12)
    ball = L2Ball(radii.expand(-1, PROPOSALS, -1, -1, -1).flatten(0, 1))
    return ball.project(trials.flatten(0, 1), x.expand_as(trials).flatten(0, 1)).view_as(trials)
