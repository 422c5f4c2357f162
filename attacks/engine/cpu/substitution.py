"""Putting the frozen layers into a traced network."""

import torch
from torch import Tensor, fx, nn

from rejectbench.attacks.engine.cpu.dense import DenseConv, FlatLinear
from rejectbench.attacks.engine.cpu.narrow_conv import NarrowConv
from rejectbench.attacks.engine.cpu.pooling import HalvingPool, PooledConv
from rejectbench.attacks.engine.cpu.winograd import WinogradConv
from rejectbench.attacks.engine.rewrites import layer_of, put, sole_input, tidied

_DENSE_WEIGHTS = range(2**12, 2**24)  # fewer gain nothing, and more take too much memory


def with_frozen_layers(traced: fx.GraphModule, example: Tensor) -> fx.GraphModule:
    """`traced` is changed in place, to be fast on inputs of the example's size."""
    shapes = _Shapes(traced)
    with torch.no_grad():
        shapes.run(example[:2].clone())
    work = {node: _multiplications(layer_of(traced, node), shape) for node, shape in shapes.of.items()}
    for rewrite in (_fuse_pooling, _fuse_flattening, _replace_conv):
        for node in list(traced.graph.nodes):
            rewrite(traced, node, shapes.of)
    in_float32 = (node for node in work if not getattr(layer_of(traced, node), "follows_autocast", True))
    depthwise = any(getattr(layer, "groups", 1) >= 8 for layer in traced.modules())  # slower in bfloat16
    traced.meta["stays_in_float32"] = depthwise or 2 * sum(work[node] for node in in_float32) > sum(work.values())
    return tidied(traced)


def stays_in_float32(network: nn.Module) -> bool:
    """Whether the network's time goes to layers that bfloat16 doesn't speed up."""
    return any(part.meta.get("stays_in_float32") for part in network.modules() if isinstance(part, fx.GraphModule))


def _multiplications(layer: nn.Module | None, shape: torch.Size) -> int:
    return layer.weight[0].numel() * shape.numel() if isinstance(layer, nn.Conv2d | nn.Linear) else 0


class _Shapes(fx.Interpreter):
    """Notes the shape of one row of each node's output."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.of: dict[fx.Node, torch.Size] = {}

    def run_node(self, node: fx.Node) -> object:
        output = super().run_node(node)
        if isinstance(output, Tensor) and output.dtype == torch.float32:
            self.of[node] = output.shape[1:]
        return output


def _fuse_pooling(traced: fx.GraphModule, node: fx.Node, shapes: dict[fx.Node, torch.Size]) -> None:
    pool, source = layer_of(traced, node), sole_input(node)
    if type(pool) is not nn.MaxPool2d or not HalvingPool.suits(pool):
        return
    conv = layer_of(traced, source)
    size = shapes[source.all_input_nodes[0]][1:] if source in shapes and type(conv) is nn.Conv2d else None
    if source and size and PooledConv.suits(conv):
        put(traced, source, PooledConv(conv, size))
        node.replace_all_uses_with(source)
        shapes[source] = shapes[node]
        traced.graph.erase_node(node)
    else:
        put(traced, node, HalvingPool())


def _fuse_flattening(traced: fx.GraphModule, node: fx.Node, shapes: dict[fx.Node, torch.Size]) -> None:
    linear = layer_of(traced, node)
    if type(linear) is not nn.Linear or len(shapes.get(node, ())) != 1 or linear.weight.numel() not in _DENSE_WEIGHTS:
        return
    source = node.all_input_nodes[0]
    reshapes = type(layer_of(traced, source)) is nn.Flatten or source.target in ("reshape", "flatten", torch.flatten)
    if reshapes and len(source.users) == 1 and shapes[source.all_input_nodes[0]].numel() == linear.in_features:
        node.replace_input_with(source, source.all_input_nodes[0])
        traced.graph.erase_node(source)
    put(traced, node, FlatLinear(linear, shapes[node.all_input_nodes[0]]))


def _replace_conv(traced: fx.GraphModule, node: fx.Node, shapes: dict[fx.Node, torch.Size]) -> None:
    conv = layer_of(traced, node)
    if type(conv) is nn.Conv2d and node in shapes:
        size = shapes[node.all_input_nodes[0]][1:]
        if kind := next((kind for kind in (DenseConv, NarrowConv, WinogradConv) if kind.suits(conv, size)), None):
            put(traced, node, kind(conv, size))
