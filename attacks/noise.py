"""Random numbers that belong to a row: a hash of its seed, the same in any batch and on any device."""

import torch
from torch import Tensor

_MASK = 2**32 - 1


def derive(seeds: Tensor, salt: Tensor | int) -> Tensor:
    """New 32-bit seeds, different for each salt. For one salt, different seeds stay different."""
    mixed = (seeds + salt * 0x3C6EF35F + 0x1B873593) & _MASK
    for _ in range(2):
        mixed = ((mixed ^ (mixed >> 16)) * 0x45D9F3B) & _MASK  # small enough not to overflow int64
    return mixed ^ (mixed >> 16)


def uniform(seeds: Tensor, count: int) -> Tensor:
    """[*seeds.shape, count] numbers in [0, 1)."""
    return (derive(seeds[..., None], torch.arange(count, device=seeds.device)) >> 8) / 2**24
