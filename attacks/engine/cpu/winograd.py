"""3 x 3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

oneDNN's direct convolution already runs at the processor's peak, so only doing less arithmetic is faster.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rejectbench.attacks.engine.cpu.frozen import (
    FrozenLayer,
    Size,
    channels_first,
    channels_last,
    is_plain,
    search_dtype,
)
from rejectbench.attacks.engine.cpu.pixel_sums import PixelSums, windows

_TILE = 4  # outputs along each side, from six inputs
_POINTS = (0, 1, -1, 2, -2)  # where polynomials are evaluated, besides infinity
_PLACES = (_TILE + 2) ** 2


class WinogradConv(FrozenLayer):
    """The interpolation magnifies bfloat16's rounding to about 3%. A gradient can bear that, and scores can't."""

    def __init__(self, conv: nn.Conv2d, size: Size) -> None:
        super().__init__(conv, size)
        self.conv = conv
        self._forward = _Tiled(conv.weight, size, torch.float32)
        self._backward: dict[torch.dtype, _Tiled] = {}

    @staticmethod
    def suits(conv: nn.Conv2d, size: Size) -> bool:
        shape = (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
        wide = min(conv.in_channels, conv.out_channels) >= 64  # below that, moving the tiles costs what is saved
        return shape and wide and is_plain(conv) and _tiles(size) * _TILE**2 <= 2 * math.prod(size)

    def run(self, x: Tensor, for_gradient: bool) -> tuple[Tensor, None]:
        return self._forward(x.float(), self.conv.bias, search_dtype()), None

    def pull_back(self, gradient: Tensor, memo: None) -> Tensor:
        if gradient.dtype not in self._backward:  # the same convolution, with the kernel turned round
            turned = self.conv.weight.transpose(0, 1).flip(2, 3)
            self._backward[gradient.dtype] = _Tiled(turned, self.size, gradient.dtype)
        return self._backward[gradient.dtype](gradient, None, gradient.dtype)


class _Tiled:
    """Evaluates each tile at 6 x 6 points, mixes the channels at each point, and interpolates.

    The mixing is a grouped convolution. oneDNN's layout for its weights depends on the input's shape, so it
    always gets the same number of images: enough to repay reading the weights, and few enough to stay in cache.
    """

    _GEOMETRY = ((0, 0), (1, 1), (1, 1), _PLACES)  # padding, stride, dilation, groups

    def __init__(self, weight: Tensor, size: Size, dtype: torch.dtype) -> None:
        self._channels, inputs = weight.shape[:2]
        self._images = 2 ** (max(1, max(32, 2**14 // inputs) // _tiles(size)).bit_length() - 1)
        self._shape = (1, self._images * _tiles(size), 1, _PLACES * inputs)
        self._evaluate, self._interpolate = _transforms(size, dtype)
        # The fractions go with the kernel, so that the other two maps have small whole numbers, exact in any dtype.
        evaluation = _evaluation(3) / _denominators()
        at_points = torch.kron(evaluation, evaluation).float() @ weight.reshape(-1, 9).T
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            at_points.view(-1, inputs, 1, 1).to(dtype), *self._GEOMETRY, (1, self._shape[3], self._shape[1], 1)
        )

    def __call__(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        result = x.new_empty(*x.shape[:3], self._channels, dtype=dtype)
        for part, place in zip(x.split(self._images), result.split(self._images), strict=True):
            filled = part if len(part) == self._images else pad(part, (0,) * 7 + (self._images - len(part),))
            tiles = channels_first(self._evaluate(filled, x.shape[3]).view(self._shape))
            mixed = torch.ops.mkldnn._convolution_pointwise(tiles, self._weight, None, *self._GEOMETRY, "none", [], "")
            pixels = self._interpolate(channels_last(mixed), self._channels).view(-1, *place.shape[1:])
            place.copy_(pixels[: len(part)] if bias is None else pixels[: len(part)].add_(bias))
        return result


def _tiles(size: Size) -> int:
    return math.prod(-(-side // _TILE) for side in size)


@lru_cache(maxsize=32)
def _transforms(size: Size, dtype: torch.dtype) -> tuple[PixelSums, PixelSums]:
    to_points = (_evaluation(_TILE + 2).inverse().T * _denominators()).round()
    evaluations, interpolations = [], []
    for side in size:
        tiles = -(-side // _TILE)
        evaluations.append((to_points @ windows(tiles, _TILE + 2, _TILE, 1, side).double())[..., None])
        placed = _evaluation(_TILE) @ windows(tiles, _TILE, _TILE, 0, side).double()
        interpolations.append(placed.permute(2, 0, 1)[:, None])
    return PixelSums(evaluations, dtype), PixelSums(interpolations, dtype)


def _denominators() -> Tensor:
    """Of Lagrange's polynomial for each point."""
    finite = [math.prod(point - other for other in _POINTS if other != point) for point in _POINTS]
    return torch.tensor([*finite, 1], device="cpu")[:, None]


def _evaluation(terms: int) -> Tensor:
    powers = [[float(point) ** power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*powers, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")
