"""2 x 2 max pooling, alone and together with the convolution before it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, max_pool2d, pad

from rejectbench.attacks.engine.cpu.frozen import (
    FrozenLayer,
    Size,
    channels_first,
    channels_last,
    is_plain,
    output_size,
)
from rejectbench.attacks.engine.cpu.pixel_sums import PixelSums, windows

_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
_CACHED_WEIGHTS = 2**15  # more would not stay in cache, four times over
_IN_NEAREST_CACHE = 2**13


class HalvingPool(nn.Module):
    """torch's own finds the winners' indices even when no gradient needs them."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or x.shape[-1] % 2 or x.shape[-2] % 2:
            return max_pool2d(x, 2)
        rows = torch.maximum(x[..., ::2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])

    @staticmethod
    def suits(pool: nn.MaxPool2d) -> bool:
        halves = all(size in (2, (2, 2)) for size in (pool.kernel_size, pool.stride))
        return halves and pool.padding in (0, (0, 0)) and pool.dilation in (1, (1, 1)) and not pool.ceil_mode


class PooledConv(FrozenLayer):
    """A convolution and its pooling. Only winners pass a gradient, so it adds up their kernels and skips the rest."""

    follows_autocast = False

    def __init__(self, conv: nn.Conv2d, size: Size) -> None:
        super().__init__(nn.Sequential(conv, nn.MaxPool2d(2)), size)
        self.conv = conv
        self._pooled = down, across = tuple(side // 2 for side in output_size(conv, size))
        # For each corner and channel, the kernel in its place within the patch that a pooled pixel sees.
        placed = torch.cat([pad(conv.weight, (left, 1 - left, top, 1 - top)) for top, left in _CORNERS])
        self._kernels = placed.permute(0, 2, 3, 1).reshape(len(placed), -1)
        self._channels = torch.arange(conv.out_channels, device="cpu").float().repeat(down, across, 1)
        pad_down, pad_across = map(int, conv.padding)
        tall, wide = (side + 1 for side in conv.kernel_size)
        # Patches are added up two pixels at a time where they line up so.
        self._run = run = 2 if wide % 2 == size[1] % 2 == pad_across % 2 == 0 else 1
        rows = windows(down, tall, 2, pad_down, size[0])
        columns = windows(across, wide // run, 2 // run, pad_across // run, size[1] // run)
        self._overlay = PixelSums([axis.permute(2, 0, 1)[:, None] for axis in (rows, columns)])

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        onednn_is_slow = conv.in_channels < 16 or min(conv.kernel_size) >= 5
        return onednn_is_slow and is_plain(conv) and conv.stride == (1, 1) and conv.weight.numel() <= _CACHED_WEIGHTS

    def run(self, x: Tensor, for_gradient: bool) -> tuple[Tensor, Tensor | None]:
        down, across = self._pooled
        with torch.autocast("cpu", enabled=False):
            full = channels_last(self.conv(channels_first(x.float())))
        left, right = full[:, : 2 * down, : 2 * across : 2], full[:, : 2 * down, 1 : 2 * across : 2]
        pairs = torch.maximum(left, right)
        top, bottom = pairs[:, ::2], pairs[:, 1::2]
        best = torch.maximum(top, bottom)
        if not for_gradient:
            return best, None
        # Comparisons are only vectorised if they write numbers. The first of equals wins, as in torch.
        is_bottom = torch.gt(bottom, top, out=torch.empty_like(best))
        is_right = torch.gt(right, left, out=pairs)
        corner = torch.lerp(is_right[:, ::2], is_right[:, 1::2], is_bottom).add_(is_bottom, alpha=2)
        return best, torch.add(self._channels, corner, alpha=best.shape[3], out=corner).int()

    def pull_back(self, gradient: Tensor, memo: Tensor) -> Tensor:
        winners, slopes = memo.flatten(0, 2), gradient.flatten(0, 2)
        if self._kernels.numel() > _IN_NEAREST_CACHE:  # where a ReLU left no slope, reread the first kernel
            winners = winners * slopes.bool()
        patches = embedding_bag(winners, self._kernels, mode="sum", per_sample_weights=slopes)
        return self._overlay(patches, self._run * self.conv.in_channels).view(len(gradient), *self.size, -1)
