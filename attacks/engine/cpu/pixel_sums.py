"""Sparse linear maps of an image's pixels, applied to every channel alike."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_TERMS_AT_ONCE = 2**19


class PixelSums:
    """The Kronecker product of a map for each axis. `embedding_bag` gathers, scales and adds in one pass.

    maps: down and across, each [output tiles, places in one, input tiles, places in one]. Pixels go in and
    come out ordered by tile down, tile across, place down, place across.
    """

    def __init__(self, maps: list[Tensor], dtype: torch.dtype = torch.float32) -> None:
        down, across = maps
        first, second = down.nonzero().T[:, :, None], across.nonzero().T[:, None]

        def pixel(tile: int, place: int) -> Tensor:
            tiles = first[tile] * across.shape[tile] + second[tile]
            return ((tiles * down.shape[place] + first[place]) * across.shape[place] + second[place]).flatten()

        outputs, order = pixel(0, 1).sort(stable=True)
        weights = torch.outer(down[down != 0], across[across != 0]).flatten()[order].to(dtype)
        self._inputs, self._outputs = (
            down.shape[axes].numel() * across.shape[axes].numel() for axes in (slice(2, 4), slice(0, 2))
        )
        self._terms, self._images = len(order), max(1, _TERMS_AT_ONCE // len(order))
        image = torch.arange(self._images, dtype=torch.int32, device=down.device)[:, None]
        starts = torch.searchsorted(outputs, torch.arange(self._outputs, device=down.device), out_int32=True)
        self._sources = (pixel(2, 3)[order].int() + self._inputs * image).flatten()
        self._starts = (starts + self._terms * image).flatten()
        self._weights = None if (weights == 1).all() else weights.repeat(self._images)

    def __call__(self, x: Tensor, channels: int) -> Tensor:
        """The pixels of whole images, as [images * outputs, channels]."""
        parts = [self._sum(part) for part in x.reshape(-1, channels).split(self._images * self._inputs)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _sum(self, pixels: Tensor) -> Tensor:
        images = len(pixels) // self._inputs
        terms, starts = slice(images * self._terms), self._starts[: images * self._outputs]
        weights = None if self._weights is None else self._weights[terms]
        return embedding_bag(self._sources[terms], pixels, starts, mode="sum", per_sample_weights=weights)


def windows(count: int, length: int, stride: int, padding: int, side: int) -> Tensor:
    """[count, length, side]: 1 where a place in a sliding window lies on a pixel. Padding is all zeros."""
    places = torch.arange(count, device="cpu")[:, None] * stride + torch.arange(length, device="cpu") - padding
    return (places[..., None] == torch.arange(side, device="cpu")).float()
