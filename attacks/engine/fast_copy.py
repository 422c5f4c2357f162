"""A faster copy of a classifier to search on. A speed-up that changes its scores or gradients is dropped."""

import copy
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rejectbench.attacks.engine.cpu.substitution import with_frozen_layers
from rejectbench.attacks.engine.gradients import compute_input_gradient
from rejectbench.attacks.engine.rewrites import rewritten
from rejectbench.models.classifier import Classifier
from rejectbench.models.rules import Reading
from rejectbench.models.seeding import fork_seeded_rng

SpeedUp = Callable[[nn.Module], nn.Module]


def fast_copy(classifier: Classifier, probe: Tensor, compiled: bool = False) -> Classifier:
    """The best of the speed-ups that suit the network, or else the classifier itself."""
    if classifier.volatile_buffers:
        return classifier
    speed_ups: list[SpeedUp] = []
    if not _has_hooks(classifier.network):  # a rewrite drops the hooks of the layers that it replaces
        if probe.is_cpu and classifier.dtype == torch.float32:
            speed_ups.append(lambda network: with_frozen_layers(rewritten(_frozen_copy(network)), probe))
        speed_ups.append(lambda network: rewritten(_frozen_copy(network)))
    speed_ups.append(lambda network: _frozen_copy(network).to(memory_format=torch.channels_last))  # type: ignore[call-overload]
    fast = next(filter(None, (_if_faithful(classifier, speed_up, probe) for speed_up in speed_ups)), classifier)
    if compiled and fast is not classifier:
        return _if_faithful(fast, lambda network: torch.compile(network, dynamic=True), probe) or fast  # type: ignore[arg-type, return-value]
    return fast


class InBfloat16(nn.Module):
    """Runs a network's convolutions and matrix products in bfloat16."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.training = network.training

    def forward(self, x: Tensor) -> object:
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.network(x)


def _frozen_copy(network: nn.Module) -> nn.Module:
    clone = copy.deepcopy(network)
    if clone.training:
        clone.eval()
    return clone.requires_grad_(False)


def _has_hooks(network: nn.Module) -> bool:
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, name) for module in network.modules() for name in names)


def _if_faithful(classifier: Classifier, speed_up: SpeedUp, probe: Tensor) -> Classifier | None:
    # Two batch sizes, since a trace can freeze one into a constant. The original runs first on both, so that a
    # detector which reads the original's activations finds them out of date.
    batches = (probe, probe.flip(0)[:3])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            candidate = classifier.replace(network=speed_up(classifier.network))
            expected = [_compute_behavior(classifier, x) for x in batches]
            actual = [_compute_behavior(candidate, x) for x in batches]
            is_equivalent = all(map(partial(_has_equal_behavior, classifier.dtype), expected, actual))
    except Exception:  # users' code can fail to copy, trace or compile in any way
        return None
    return candidate if is_equivalent else None


def _has_equal_behavior(dtype: torch.dtype, expected: tuple[Reading, Tensor], actual: tuple[Reading, Tensor]) -> bool:
    (reading, gradient), (new_reading, new_gradient) = expected, actual
    precision = max(1e-4, 8 * torch.finfo(dtype).eps)
    has_equal_outputs = all(
        torch.allclose(output, new_output, rtol=0, atol=precision * float(output.abs().max()))
        for output, new_output in zip(reading, new_reading, strict=True)
    )
    # Rounding can move a ReLU's kink or a pooling's winner, so gradients need only be close.
    return has_equal_outputs and bool((gradient - new_gradient).norm() <= 0.05 * gradient.norm())


def _compute_behavior(classifier: Classifier, x: Tensor) -> tuple[Reading, Tensor]:
    with fork_seeded_rng(0, x.device), torch.enable_grad():
        x = x.clone().requires_grad_()
        scores, side = classifier.read(x)
        gradient = compute_input_gradient((scores * torch.randn_like(scores)).sum() + side.sum(), x)
        return Reading(scores.detach(), side.detach()), gradient
