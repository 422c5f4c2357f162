"""Rewrites of a traced network that keep its function and make it faster."""

from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

_FOLDS = (
    (nn.Conv2d, nn.BatchNorm2d, fuse_conv_bn_eval),
    (nn.Conv1d, nn.BatchNorm1d, fuse_conv_bn_eval),
    (nn.Linear, nn.BatchNorm1d, fuse_linear_bn_eval),
)
_RELU_FUNCTIONS = (torch.relu, functional.relu, "relu")


def rewritten(network: nn.Module) -> fx.GraphModule:
    """Trace and rewrite `network`, which must be a private, frozen copy in eval mode."""
    traced = fx.symbolic_trace(nn.Sequential(network))
    for rewrite in (_as_layer, _fold_batch_norm, _pool_before_relu, _relu_in_place):
        for node in list(traced.graph.nodes):
            rewrite(traced, node)
    return tidied(traced.to(memory_format=torch.channels_last))  # type: ignore[call-overload]


def tidied(traced: fx.GraphModule) -> fx.GraphModule:
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval().requires_grad_(False)


def layer_of(traced: fx.GraphModule, node: fx.Node | None) -> Any:
    return traced.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def put(traced: fx.GraphModule, node: fx.Node, layer: nn.Module) -> None:
    """Make `node` call `layer`. Other nodes that shared its old layer keep that."""
    name = f"rewritten_{node.name}"
    traced.add_module(name, layer)
    node.op, node.target = "call_module", name
    node.args, node.kwargs = (node.all_input_nodes[0],), {}


def sole_input(node: fx.Node) -> fx.Node | None:
    """The node's one input, if nothing else reads that."""
    inputs = node.all_input_nodes
    return inputs[0] if len(inputs) == 1 and len(inputs[0].users) == 1 else None


def _as_layer(traced: fx.GraphModule, node: fx.Node) -> None:
    """One spelling for each operation, so that the later rewrites know it."""
    if node.op == "call_method" and node.target == "view":
        node.target = "reshape"  # `view` fails on channels-last
    elif node.op.startswith("call") and node.target in _RELU_FUNCTIONS and layer_of(traced, node) is None:
        put(traced, node, nn.ReLU(inplace=bool(node.kwargs.get("inplace"))))
    elif node.target in (functional.max_pool2d, torch.max_pool2d) and len(node.all_input_nodes) == 1:
        put(traced, node, nn.MaxPool2d(*node.args[1:], **node.kwargs))  # type: ignore[arg-type]


def _fold_batch_norm(traced: fx.GraphModule, node: fx.Node) -> None:
    source, norm = sole_input(node), layer_of(traced, node)
    for layer_type, norm_type, fold in _FOLDS:
        matches = type(layer_of(traced, source)) is layer_type and type(norm) is norm_type
        if source and matches and norm.track_running_stats and norm.affine:
            put(traced, source, fold(layer_of(traced, source), norm))  # type: ignore[operator]
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)
            return


def _pool_before_relu(traced: fx.GraphModule, node: fx.Node) -> None:
    """The two commute, and the ReLU then has a quarter of the work."""
    source, pool = sole_input(node), layer_of(traced, node)
    if source and type(pool) is nn.MaxPool2d and type(layer_of(traced, source)) is nn.ReLU and sole_input(source):
        put(traced, source, pool)
        put(traced, node, nn.ReLU())


def _relu_in_place(traced: fx.GraphModule, node: fx.Node) -> None:
    fresh = type(layer_of(traced, sole_input(node))) in (nn.Conv2d, nn.Linear, nn.MaxPool2d)
    if fresh and type(layer_of(traced, node)) is nn.ReLU:
        put(traced, node, nn.ReLU(inplace=True))
