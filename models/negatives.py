"""Negative examples, made from a batch of real ones and from nothing else."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, max_pool2d, pad

from rejectbench.models.classifier import REJECT


def with_negatives(x: Tensor, labels: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([x, negatives]), pad(labels, (0, len(negatives)), value=REJECT)


def negative_examples(x: Tensor) -> Tensor:
    """As many non-digits as `x` has images: half uniform noise, half digits with their pixels shuffled."""
    half = len(x) // 2
    shuffled = x[half:].flatten(1)[:, torch.rand(x[0].numel(), device=x.device).argsort()]
    return torch.cat([torch.rand_like(x[:half]), shuffled.view_as(x[half:])])


def distorted(x: Tensor) -> Tensor:
    """Images laid on their side and stretched, and by chance overlaid, thickened, dimmed or speckled."""

    def draws(*shape: int) -> Tensor:
        return torch.rand(len(x), *shape or (1, 1, 1), device=x.device)

    stretches = (0.6 + 1.2 * draws(2, 1)) * (draws(2, 1) - 0.5).sign()
    transforms = torch.eye(2, 3, device=x.device).flip(0) * stretches + 0.3 * (2 * draws(2, 3) - 1)
    images = grid_sample(x, affine_grid(transforms, list(x.shape), align_corners=False), align_corners=False)
    images = torch.where(draws() < 0.4, torch.maximum(images, images.roll(1, dims=0)), images)
    images = torch.where(draws() < 0.4, max_pool2d(images, 5, 1, 2), images)
    images = torch.where(draws() < 0.25, max_pool2d(x, 7, 1, 3), images)  # upright, but too thick to read
    return images * (1 - 0.6 * draws() ** 2) * (1 - draws() ** 2 * torch.rand_like(x))
