"""A convolution on few input channels.

oneDNN fills a vector register with channels, so its input gradient wastes most of its work here. This one
treats a block of pixels as channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from rejectbench.attacks.engine.cpu.frozen import FrozenLayer, Size, axes_of, channels_first, channels_last, is_plain
from rejectbench.attacks.engine.cpu.pixel_sums import windows


class _Blocks(NamedTuple):
    """Along one axis: the convolution that takes the output's gradient to blocks of the input's."""

    taps: Tensor  # [its taps, the layer's taps, places in a block]
    stride: int
    padding: int
    extra_padding: int  # at the far end
    image: slice  # where the input lies within the blocks


class NarrowConv(FrozenLayer):
    def __init__(self, conv: nn.Conv2d, size: Size) -> None:
        super().__init__(conv, size)
        self._block = 4 if conv.in_channels == 1 else 2
        self._axes = down, across = [_blocks(self._block, *axis) for axis in axes_of(conv, size)]
        weight = torch.einsum("oiyx,uyr,vxc->rciouv", conv.weight, down.taps, across.taps)
        self._weight = weight.flatten(0, 2).contiguous(memory_format=torch.channels_last)

    @staticmethod
    def suits(conv: nn.Conv2d, size: Size) -> bool:
        splits_evenly = conv.stride == (2, 2) and not any(side % 2 for side in conv.kernel_size)
        return is_plain(conv) and conv.in_channels <= (16 if splits_evenly else 4) and max(conv.stride) <= 2

    def run(self, x: Tensor, for_gradient: bool) -> tuple[Tensor, None]:
        return channels_last(self.plain(channels_first(x))), None

    def pull_back(self, gradient: Tensor, memo: None) -> Tensor:
        down, across = self._axes
        if down.extra_padding or across.extra_padding:
            gradient = pad(gradient, (0, 0, 0, across.extra_padding, 0, down.extra_padding))
        geometry = (down.stride, across.stride), (down.padding, across.padding)
        blocks = channels_last(conv2d(channels_first(gradient), self._weight.to(gradient.dtype), None, *geometry))
        pixels = blocks.unflatten(3, (self._block, self._block, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return pixels[:, down.image, across.image]


def _blocks(block: int, outputs: int, kernel: int, stride: int, padding: int, side: int) -> _Blocks:
    shift = padding % stride  # blocks start where windows do, so that the fewest windows touch each
    padding -= shift
    before, after = max(0, (kernel - 1 - padding) // stride), (block - 1 + padding) // stride
    taps = windows(before + 1 + after, kernel, stride, padding + before * stride, block)
    last_output = (side + shift - 1) // block * (block // stride) + after
    return _Blocks(
        taps, block // stride, before, max(0, last_output + 1 - outputs - before), slice(shift, shift + side)
    )
