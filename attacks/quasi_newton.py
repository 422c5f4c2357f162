"""A batched L-BFGS for the box [0, 1]: one evaluation an iteration, and a step size for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks.balls import pressed_against_box


class Memory(NamedTuple):
    """The latest moves and changes of gradient, in a ring. An empty slot is all zeros."""

    moves: Tensor  # [batch, slots, pixels]
    changes: Tensor
    products: Tensor  # [batch, slots, slots]: moves[i] . changes[j], where i is no newer than j
    scale: Tensor  # [batch, 1]: the inverse curvature that is assumed off the remembered directions


def empty_memory(points: Tensor, slots: int) -> Memory:
    moves = points.new_zeros(len(points), slots, points.shape[1])
    scale = points.new_full((len(points), 1), 0.25)
    return Memory(moves, torch.zeros_like(moves), points.new_zeros(len(points), slots, slots), scale)


def descent(memory: Memory, points: Tensor, gradient: Tensor, iteration: Tensor) -> Tensor:
    """Minus the inverse Hessian times the gradient. Variables that press against a bound are held there.

    This is the two-loop recursion, with each loop written as a triangular solve.
    """
    slots = memory.moves.shape[1]
    oldest_first = (iteration + torch.arange(slots, device=points.device)) % slots
    in_ring_order = oldest_first.argsort()
    upper = memory.products[:, oldest_first][:, :, oldest_first]
    curvatures = upper.diagonal(dim1=1, dim2=2)[:, None]
    upper = upper + torch.diag_embed(curvatures[:, 0] == 0)

    held = pressed_against_box(points, -gradient)
    downhill = (-gradient).masked_fill_(held, 0)[:, None]
    along_moves = (downhill @ memory.moves.mT)[..., oldest_first]
    first = torch.linalg.solve_triangular(upper.mT.tril(), along_moves, upper=False, left=False)
    direction = memory.scale[:, None] * torch.baddbmm(downhill, first[..., in_ring_order], memory.changes, alpha=-1)
    along_changes = (direction @ memory.changes.mT)[..., oldest_first]
    second = torch.linalg.solve_triangular(upper.triu(), curvatures * first - along_changes, upper=True, left=False)
    direction = torch.baddbmm(direction, second[..., in_ring_order], memory.moves)
    return direction[:, 0].masked_fill_(held, 0).nan_to_num_(0, 0, 0)


def remember(memory: Memory, move: Tensor, change: Tensor, iteration: Tensor) -> Memory:
    """Overwrite the oldest slot, in place. A pair without positive curvature leaves it empty."""
    change = change * (move != 0)
    curvature, steepness = (move * change).sum(dim=1, keepdim=True), change.square().sum(dim=1, keepdim=True)
    useful = curvature > 1e-6 * steepness.sqrt() * move.norm(dim=1, keepdim=True)
    change = torch.where(useful, change, 0)[:, None]
    slot = (iteration % memory.moves.shape[1])[None]
    memory.moves.index_copy_(1, slot, (move * useful)[:, None])
    memory.changes.index_copy_(1, slot, change)
    memory.products.index_fill_(1, slot, 0).index_copy_(2, slot, (change @ memory.moves.mT).mT)
    return memory._replace(scale=torch.where(useful, curvature / steepness, memory.scale))
