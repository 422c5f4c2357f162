"""Layers that are one matrix product, by oneDNN. On some processors that is twice as fast as torch's default."""

import math

import torch
from torch import Tensor, nn

from rejectbench.attacks.engine.cpu.frozen import FrozenLayer, Size, axes_of, is_plain, search_dtype
from rejectbench.attacks.engine.cpu.pixel_sums import windows


class _Dense(FrozenLayer):
    """weight: [*outputs, *inputs], each with its channels last."""

    def __init__(self, plain: nn.Module, size: Size, weight: Tensor, bias: Tensor | None, output_axes: int) -> None:
        super().__init__(plain, size)
        self._outputs, self._inputs = weight.shape[:output_axes], weight.shape[output_axes:]
        matrix = weight.reshape(self._outputs.numel(), -1)
        self._forward = _Product(matrix, None if bias is None else bias.expand(self._outputs).flatten().contiguous())
        self._backward = _Product(matrix.T, None)

    def run(self, x: Tensor, for_gradient: bool) -> tuple[Tensor, None]:
        return self._forward(x.flatten(1).to(search_dtype())).unflatten(1, self._outputs), None

    def pull_back(self, gradient: Tensor, memo: None) -> Tensor:
        return self._backward(gradient.flatten(1)).unflatten(1, self._inputs)


class FlatLinear(_Dense):
    """Flattening and a linear layer. Reordering the weights once saves reordering every input."""

    def __init__(self, linear: nn.Linear, shape: Size) -> None:
        weight = linear.weight.unflatten(1, shape).movedim(1, -1)
        super().__init__(nn.Sequential(nn.Flatten(), linear), shape, weight, linear.bias, 1)


class DenseConv(_Dense):
    """A convolution on an image no larger than its kernel, where most taps fall on padding."""

    def __init__(self, conv: nn.Conv2d, size: Size) -> None:
        weight = torch.einsum("oiyx,uyr,vxc->uvorci", conv.weight, *(windows(*axis) for axis in axes_of(conv, size)))
        super().__init__(conv, size, weight, conv.bias, 3)

    @staticmethod
    def suits(conv: nn.Conv2d, size: Size) -> bool:
        return is_plain(conv) and math.prod(size) <= min(9, math.prod(conv.kernel_size))


class _Product:
    """Its matrix is put in oneDNN's layout once for each precision."""

    def __init__(self, matrix: Tensor, bias: Tensor | None) -> None:
        self._matrix, self._bias = matrix, bias
        self._packed: dict[torch.dtype, Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype not in self._packed:
            self._packed[x.dtype] = torch.ops.mkldnn._reorder_linear_weight(self._matrix.to(x.dtype).contiguous(), 256)
        return torch.ops.mkldnn._linear_pointwise(x, self._packed[x.dtype], self._bias, "none", [], "")
