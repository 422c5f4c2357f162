"""Replaying a step as one CUDA graph. Tiny networks otherwise leave a GPU waiting on kernel launches."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 3


class Replayed:
    """Calls `step`, and on CUDA replays it once the same shapes have come a few times.

    `step` maps tensors to a tuple of tensors. One that can't be captured keeps being called as it is.
    """

    def __init__(self, step: Callable[..., tuple[Tensor, ...]]) -> None:
        self._step = step
        self._capturable = True
        self._calls: dict[tuple, int] = {}
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not (inputs[0].is_cuda and self._capturable):
            return self._step(*inputs)
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        with torch.cuda.device(inputs[0].device):
            if shapes not in self._graphs:
                self._calls[shapes] = self._calls.get(shapes, 0) + 1
                if self._calls[shapes] <= _WARM_UP_CALLS:
                    return self._warm_up(inputs)
                if not self._capture(shapes, inputs):
                    return self._step(*inputs)
            graph, slots, outputs = self._graphs[shapes]
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
            return tuple(output.clone() for output in outputs)

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Run the step on a side stream, as capture needs, and learn whether it waits on the host."""
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._step(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        stream.synchronize()
        # The first call may wait while it sets itself up. A later one that waits would spoil a capture.
        if sum(self._calls.values()) > 1 and any("called a synchronizing" in str(w.message) for w in caught):
            self._capturable = False
        return tuple(output.clone() for output in outputs)

    def _capture(self, shapes: tuple, inputs: tuple[Tensor, ...]) -> bool:
        graph, slots = torch.cuda.CUDAGraph(), [tensor.detach().clone() for tensor in inputs]
        stream = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph):
                outputs = self._step(*slots)
        except RuntimeError:
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
            self._capturable = False
        else:
            self._graphs[shapes] = graph, slots, outputs
        return self._capturable
