"""Cutting batches to a size that suits the device, and smaller when memory runs out."""

from collections.abc import Callable

import torch
from torch import Tensor

from rejectbench.models.classifier import Classifier

_CPU_CACHE_BYTES = 32 * 2**20
_CPU_MEMORY_BYTES = 2**30


class Chunker:
    """Applies a function of rows, chunk by chunk."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __call__(self, function: Callable[..., tuple[Tensor, ...]], *columns: Tensor) -> tuple[Tensor, ...]:
        pieces: list[tuple[Tensor, ...]] = []
        done, total = 0, len(columns[0])
        while done < total or not pieces:
            size = min(self.rows, total - done)
            try:
                pieces.append(function(*(column[done : done + size] for column in columns)))
                done += size
            except (RuntimeError, MemoryError) as error:
                if size <= 1 or not is_out_of_memory(error):
                    raise
                self.rows = 2 ** ((size - 1).bit_length() - 1)
        return pieces[0] if len(pieces) == 1 else tuple(map(torch.cat, zip(*pieces, strict=True)))


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or "out of memory" in message or "can't allocate memory" in message


def chunker_for(classifier: Classifier, x: Tensor) -> Chunker:
    """On a CPU, as many rows as keep the activations in cache. On a GPU, as many as fit well in memory."""
    per_row = _activation_bytes(classifier, x[:1])
    if x.is_cuda:
        rows = min(2**16, torch.cuda.get_device_properties(x.device).total_memory // 16 // per_row)
    else:
        # Freeing one large block makes glibc keep such blocks, where it would fault in each anew.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        # Large weights cost more to stream in for each chunk than the activations cost to spill.
        weights = sum(weight.numel() * weight.element_size() for weight in classifier.parameters())
        wanted = max(32, _CPU_CACHE_BYTES // per_row, 2 * weights // per_row)
        rows = min(2048, wanted, _CPU_MEMORY_BYTES // per_row)
    return Chunker(2 ** (max(1, rows).bit_length() - 1))


def _activation_bytes(classifier: Classifier, row: Tensor) -> int:
    """What autograd keeps for one more row."""

    def kept(x: Tensor) -> int:
        sizes = [0]

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            classifier.read(x.clone().requires_grad_())
        return sum(sizes)

    try:
        extra = kept(torch.cat([row, row])) - kept(row)
    except RuntimeError:  # some models forbid these hooks, or have no room for two rows
        extra = 0
    return extra if extra > 0 else 32 * 4 * row.numel()
