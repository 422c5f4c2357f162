"""The one training loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from rejectbench.errors import BadInput
from rejectbench.models.graphs import Replayed
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.precision import bfloat16_is_faster
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.spec import ModelSpec
from rejectbench.storage import Cache

# Increase it when a change to this loop, or to the held-out split, should invalidate all trained weights.
TRAINING_VERSION = 2


def untrained(spec: ModelSpec, shape: tuple[int, ...], classes: int) -> nn.Module:
    with fork_seeded_rng(spec.recipe.seed), torch.no_grad():
        network = spec.network(shape, classes).eval()
        network(torch.zeros(2, *shape))  # gives lazy layers their sizes
    return network


def train(
    spec: ModelSpec,
    x: Tensor,
    labels: Tensor,
    classes: int,
    device: torch.device | None = None,
    checkpoint: str | None = None,
    on_epoch: Callable[[int], None] = lambda done: None,
) -> nn.Module:
    """Train `spec` and return its network, on the CPU and in eval mode.

    checkpoint: a cache key under which each epoch is saved. A run resumed from it ends as an unbroken one.
    """
    recipe, device = spec.recipe, device or torch.device("cpu")
    network = untrained(spec, tuple(x.shape[1:]), classes).to(device)
    x, labels = x.to(device), labels.to(device)
    _prefer_channels_last(network, to_float_inputs(x[:2]))
    optimiser = torch.optim.Adam(
        network.parameters(),
        lr=torch.tensor(recipe.learning_rate, device=device),
        betas=(0.9, 0.99),  # from N(0, 1) the first gradients are huge, and Adam must forget them soon
        weight_decay=recipe.weight_decay,
        fused=True,
        capturable=device.type == "cuda",
    )
    checkpoints, first_epoch = Cache("checkpoints"), 0
    if checkpoint and (saved := checkpoints.get(checkpoint)):
        network.load_state_dict(saved["network"])
        optimiser.load_state_dict(saved["optimiser"])
        first_epoch = saved["epochs"]
    rate = optimiser.param_groups[0]["lr"] = torch.tensor(recipe.learning_rate, device=device)
    in_bfloat16 = recipe.bfloat16 and bfloat16_is_faster(device)

    def step(rows: Tensor, progress: Tensor) -> tuple[Tensor]:
        rate.copy_(recipe.learning_rate * (2 - 2 * progress).clamp(max=1))
        batch = to_float_inputs(x[rows])
        if recipe.jitter:
            batch = _jittered(batch, recipe.jitter)
        if recipe.noise:
            batch = batch + recipe.noise * torch.randn_like(batch)
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16, cache_enabled=False):
            loss = spec.loss(network, batch, labels[rows], progress)
        loss.backward()
        if recipe.max_gradient_norm:
            nn.utils.clip_grad_norm_(network.parameters(), recipe.max_gradient_norm)
        optimiser.step()
        return (loss.detach(),)

    replayed = Replayed(step)
    size = min(recipe.batch_size, len(x))
    batches = len(x) // size
    network.train()
    for epoch in range(first_epoch, recipe.epochs):
        with fork_seeded_rng(recipe.seed * 100_003 + epoch + 1, device), torch.enable_grad():
            order = torch.randperm(len(x))[: batches * size].view(batches, size).to(device)
            shares = (epoch + torch.arange(batches, device=device) / batches) / recipe.epochs
            losses = [replayed(rows, share)[0] for rows, share in zip(order, shares, strict=True)]
        if not torch.stack(losses).isfinite().all():
            raise BadInput(f"Training '{spec.name}' diverged in epoch {epoch + 1}. Lower its learning rate.")
        if checkpoint:
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict(), "epochs": epoch + 1}
            checkpoints.put(checkpoint, state)
        on_epoch(epoch + 1)
    if checkpoint:
        checkpoints.discard(checkpoint)
    optimiser.zero_grad()
    return network.cpu().eval()


def _jittered(x: Tensor, amount: float) -> Tensor:
    """By the nearest pixel, since interpolation would make the images greyer than real ones."""
    transforms = torch.eye(2, 3, device=x.device) + amount * (2 * torch.rand(len(x), 2, 3, device=x.device) - 1)
    grid = affine_grid(transforms, list(x.shape), align_corners=False)
    return grid_sample(x, grid, mode="nearest", align_corners=False)


def _prefer_channels_last(network: nn.Module, x: Tensor) -> None:
    try:
        network.to(memory_format=torch.channels_last)(x)  # type: ignore[call-overload]
    except RuntimeError:  # `view` needs the plain layout
        for parameter in network.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
