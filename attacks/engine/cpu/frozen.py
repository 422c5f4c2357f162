"""What the frozen layers share. Inside them, images are [batch, height, width, channels]."""

from typing import Any

import torch
from torch import Tensor, nn

Size = tuple[int, ...]


class FrozenLayer(nn.Module):
    """A layer with a hand-written input gradient, and none for its weights.

    plain: what it stands for. That serves for second derivatives, and for inputs that don't end in `size`.
    """

    follows_autocast = True

    def __init__(self, plain: nn.Module, size: Size) -> None:
        super().__init__()
        self.plain, self.size = plain, tuple(size)

    def run(self, x: Tensor, for_gradient: bool) -> tuple[Tensor, Any]:
        """The output, and whatever `pull_back` needs to know of the input."""
        raise NotImplementedError

    def pull_back(self, gradient: Tensor, memo: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-len(self.size) :] != self.size:
            return self.plain(x)
        if x.requires_grad and torch.is_grad_enabled():
            return _WithGradient.apply(x, self)
        return channels_first(self.run(channels_last(x), False)[0])


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLayer) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x)
        output, ctx.memo = layer.run(channels_last(x), True)
        return channels_first(output).detach()  # autograd forbids changing a view in place, as a ReLU may

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        if torch.is_grad_enabled():
            (x,) = ctx.saved_tensors
            return torch.autograd.grad(ctx.layer.plain(x), x, gradient, create_graph=True)[0], None
        return channels_first(ctx.layer.pull_back(channels_last(gradient), ctx.memo)), None


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def channels_first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


def search_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def is_plain(conv: nn.Conv2d) -> bool:
    zero_padded = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return zero_padded and conv.groups == 1 and conv.dilation == (1, 1)


def output_size(conv: nn.Conv2d, size: Size) -> Size:
    return tuple(outputs for outputs, *_ in axes_of(conv, size))


def axes_of(conv: nn.Conv2d, size: Size) -> list[tuple[int, int, int, int, int]]:
    """For each axis: the outputs, the kernel's length, the stride, the padding and the inputs."""
    axes = zip(conv.kernel_size, conv.stride, map(int, conv.padding), size, strict=True)
    return [((side + 2 * pad - taps) // stride + 1, taps, stride, pad, side) for taps, stride, pad, side in axes]
