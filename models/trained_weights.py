"""Weights that were trained on this machine, cached under a key that covers everything that training depends on."""

import dataclasses
from typing import Protocol

import torch
from torch import Tensor, nn

from rejectbench.hashing import compute_hash
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.spec import MODELS, ModelSpec
from rejectbench.models.tracing import Trace, record_trace
from rejectbench.models.training import TRAINING_VERSION, untrained
from rejectbench.sources import compute_source_hash, is_package_file, record_calls
from rejectbench.storage import Cache

_PROBE_BATCH_SIZE = 8


class TrainingData(Protocol):
    @property
    def identity(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def classes(self) -> int: ...


def create_probe_inputs(count: int, shape: tuple[int, ...]) -> Tensor:
    """Return fixed inputs in [0, 1] that depend on no generator."""
    return (torch.arange(count * torch.Size(shape).numel()) * 97 % 251 / 250).view(count, *shape)


def compute_training_key(spec: ModelSpec, data: TrainingData) -> str:
    """Return a hash of the recipe, the data, the initial weights, and the operations and code that the loss runs.

    If the loss branches on a tensor or defines its own gradients, one trace doesn't determine it. The key then also
    covers a trace for each epoch, and all the source of the file that registered the model.
    """
    path = MODELS.get_source_path(spec.name)
    path = None if is_package_file(path) else path  # a built-in model declares a version instead
    traces, source_hash = [_trace_loss(spec, data, 0.0)], None
    with record_calls(path) as calls:
        traces.append(_trace_loss(spec, data, 1.0))
    if not traces[0].is_complete or traces[0].has_custom_gradients or not traces[0].matches_trace(traces[1]):
        traces += [_trace_loss(spec, data, epoch / spec.recipe.epochs) for epoch in range(1, spec.recipe.epochs)]
        source_hash = compute_source_hash(path) if path else None
    settings = TRAINING_VERSION, spec.version, dataclasses.asdict(spec.recipe), data.identity
    initial_state = _list_tensors(untrained(spec, data.shape, data.classes))
    return compute_hash(settings, initial_state, calls, source_hash, [trace.compute_hash() for trace in traces])


def load_cached_network(spec: ModelSpec, data: TrainingData, key: str) -> nn.Module | None:
    """Return None on a cache miss. Weights are cached by position, so renaming a layer invalidates nothing."""
    if (cached := Cache("weights").get(key)) is None:
        return None
    network = untrained(spec, data.shape, data.classes)
    network.load_state_dict(dict(zip(network.state_dict(), cached["values"], strict=True)))
    return network


def cache_weights(key: str, state: dict[str, Tensor]) -> OSError | None:
    return Cache("weights").put(key, {"values": list(state.values())})


def create_trained_network(spec: ModelSpec, data: TrainingData, state: dict[str, Tensor]) -> nn.Module:
    network = untrained(spec, data.shape, data.classes)
    network.load_state_dict(state)
    return network


def _trace_loss(spec: ModelSpec, data: TrainingData, progress: float) -> Trace:
    network = untrained(spec, data.shape, data.classes).train()
    x, labels = create_probe_inputs(_PROBE_BATCH_SIZE, data.shape), torch.arange(_PROBE_BATCH_SIZE) % data.classes

    def compute_loss(x: Tensor, labels: Tensor, progress: Tensor) -> tuple[Tensor, list[bool]]:
        return spec.loss(network, x, labels, progress), [parameter.requires_grad for parameter in network.parameters()]

    with fork_seeded_rng(0), torch.enable_grad():
        return record_trace(compute_loss, x, labels, torch.tensor(progress))


def _list_tensors(network: nn.Module) -> list[Tensor]:
    return [value for value in network.state_dict().values() if isinstance(value, Tensor)]
