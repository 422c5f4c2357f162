"""Proofs that no point within eps of an input, in L-inf, is accepted and wrong."""

import copy
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from rejectbench.models.classifier import Classifier
from rejectbench.models.heads import RBFHead
from rejectbench.models.intervals import Box, NotCertifiable, box_around, through
from rejectbench.models.losses import is_label
from rejectbench.models.module_state import use_eval_mode
from rejectbench.models.networks import Ramp
from rejectbench.models.randomness import is_randomized
from rejectbench.models.rules import ColumnCondition, Condition, Reading
from rejectbench.models.tracing import record_trace, record_verified_trace

_MONOTONE_FUNCTIONS = (
    *(torch.relu, torch.flatten, torch.reshape, torch.max_pool2d, functional.relu, functional.max_pool2d),
    *(functional.avg_pool2d, functional.adaptive_avg_pool2d, "relu", "flatten", "view", "reshape", "contiguous"),
)
_WIDER = 1e-5  # than eps, to cover the judge's tolerance
_ROUNDING = 1e-4  # of the scores' size: the bounds are taken in float64, and the model runs in float32
_PIXELS_AT_ONCE = 50_000


class Prover:
    """Raises `NotCertifiable` for a network with any step that has no bounds here.

    examples: a few inputs, on which the traced network must give the real one's scores.
    """

    def __init__(self, classifier: Classifier, examples: Tensor) -> None:
        self.classifier = classifier
        if classifier.dtype.itemsize < 4:
            raise NotCertifiable(f"{classifier.dtype} rounds too much")
        _check_code_is_known(classifier)
        try:
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                network = nn.Sequential(copy.deepcopy(classifier.network))
                with use_eval_mode(network.children()):
                    self._traced = copy.deepcopy(fx.GraphModule(network, _Tracer().trace(network)))
                _check_trace_is_exact(classifier, self._traced, examples)
                self._traced.double()
                bounds, scores = self._bounds(examples, 0)[0], classifier.read(examples).scores.double()
        except NotCertifiable:
            raise
        except Exception as error:  # users' code can fail to copy or trace in any way
            raise NotCertifiable("it can't be traced") from error
        ours = classifier.as_reading(bounds.upper).scores
        if ours.shape != scores.shape or not (ours - scores).abs().max() <= _ROUNDING * scores.abs().max():
            raise NotCertifiable("its trace gives other scores")

    @torch.no_grad()
    def __call__(self, x: Tensor, labels: Tensor, eps: float) -> Tensor:
        """For each input, whether every wrong class is always rejected, or always behind the true one."""
        rows = max(1, _PIXELS_AT_ONCE // x[0].numel())
        return torch.cat([self._prove(*part, eps) for part in zip(x.split(rows), labels.split(rows), strict=True)])

    def _prove(self, x: Tensor, labels: Tensor, eps: float) -> Tensor:
        bounds, last = self._bounds(x, eps + _WIDER)
        rounding = _ROUNDING * torch.maximum(bounds.upper.abs(), bounds.lower.abs()).amax(dim=1, keepdim=True)
        worst, best = map(self.classifier.as_reading, bounds)
        if last is None or self.classifier.reject_column is not None:
            leads = best.scores - worst.scores.gather(1, labels[:, None])
        else:
            leads = _largest_leads(*last, labels)
        ruled_out = is_label(leads, labels) | (leads < -rounding)
        # Other conditions only reject more, so leaving them out is sound.
        for condition in self.classifier.active_conditions:
            if type(condition) in (Condition, ColumnCondition) and condition.on_score_scale:
                answers = torch.arange(leads.shape[1], device=x.device)[:, None].expand(-1, len(x))
                slack = [condition.slack(Reading(best.scores, worst.side), answer) for answer in answers]
                ruled_out |= torch.stack(slack, dim=1) < -rounding
        return ruled_out.all(dim=1)

    def _bounds(self, x: Tensor, eps: float) -> tuple[Box, tuple[nn.Linear, Box] | None]:
        """On the network's outputs; and its last layer with the bounds on that one's input, if it is linear."""
        ends = box_around(x.double(), eps).map(self.classifier.apply_layout).map(self.classifier.normalise)
        interpreter = _BoxInterpreter(self._traced)
        bounds = interpreter.run(_Held(Box(torch.minimum(*ends), torch.maximum(*ends))))
        if not isinstance(bounds, _Held) or bounds.box.lower.dim() != 2:
            raise NotCertifiable("it doesn't return one table of scores")
        return bounds.box, bounds.made_by


def _check_code_is_known(classifier: Classifier) -> None:
    """The bounds assume the code that torch and rejectbench define for each layer."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise NotCertifiable("a global hook can compute anything")
    if type(classifier) is not Classifier or any(name in vars(Classifier) for name in vars(classifier)):
        raise NotCertifiable("a method of Classifier may be overridden")
    for module in classifier.network.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise NotCertifiable("a hook can compute anything")
        if _Tracer().is_leaf_module(module, "") and _has_replaced_method(module):
            raise NotCertifiable(f"a method of {type(module).__name__} was replaced")


def _has_replaced_method(layer: nn.Module) -> bool:
    methods = [getattr(type(layer), name, None) for name in ("forward", "_conv_forward", "offsets", "_call_impl")]
    source_paths = {Path(inspect.getfile(cls)) for cls in type(layer).__mro__[:-1]}
    is_patched = any(Path(method.__code__.co_filename) not in source_paths for method in methods if method)
    return is_patched or any(callable(getattr(type(layer), name, None)) for name in vars(layer))


def _check_trace_is_exact(classifier: Classifier, traced: fx.GraphModule, examples: Tensor) -> None:
    """fx runs Python code once, on proxies. The real network must run the same operations on real tensors."""
    if is_randomized(classifier, examples):
        raise NotCertifiable("it is randomized")
    original = classifier.replace(detector=None)
    traced.training = False
    for x in (examples, examples[:1]):
        expected = record_verified_trace(original.read, x, original)
        if not expected.is_complete or not expected.matches_trace(
            record_trace(original.replace(network=traced).read, x)
        ):
            raise NotCertifiable("its operations depend on Python control flow")


def _largest_leads(layer: nn.Linear, features: Box, labels: Tensor) -> Tensor:
    """How far each class can get ahead of the label. Bounding the difference is tighter than bounding each score."""
    centre, radius = (features.upper + features.lower) / 2, (features.upper - features.lower) / 2
    scores = layer(centre)
    swings = [(layer.weight - layer.weight[label]).abs() @ row for label, row in zip(labels, radius, strict=True)]
    return scores - scores.gather(1, labels[:, None]) + torch.stack(swings)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) in (RBFHead, Ramp) or super().is_leaf_module(module, name)


class _Held:
    """A box as one value of the graph, which fx would take apart if it were a tuple."""

    def __init__(self, box: Box, made_by: tuple[nn.Linear, Box] | None = None) -> None:
        self.box, self.made_by = box, made_by


class _BoxInterpreter(fx.Interpreter):
    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        arguments, settings = self.fetch_args_kwargs_from_env(node)
        boxes = [source for source in node.all_input_nodes if isinstance(self.env[source], _Held)]
        if node.op == "output" or not boxes:
            return super().run_node(node)
        held, *others = arguments
        if len(boxes) > 1 or not isinstance(held, _Held):
            raise NotCertifiable(node.name)

        def call(end: Tensor) -> Any:
            return getattr(self, node.op)(node.target, (end, *others), settings)

        if node.target == "size" or (node.target is getattr and others == ["shape"]):
            return call(held.box.lower)
        if node.op == "call_module":
            layer = self.fetch_attr(str(node.target))
            if layer.training:
                raise NotCertifiable(f"{node.name} is in training mode")
            is_last_linear = type(layer) is nn.Linear and [user.op for user in node.users] == ["output"]
            return _Held(through(layer, held.box), (layer, held.box.map(torch.clone)) if is_last_linear else None)
        if node.target in _MONOTONE_FUNCTIONS and not any(isinstance(other, torch.dtype) for other in others):
            return _Held(held.box.map(call))
        raise NotCertifiable(node.name)
