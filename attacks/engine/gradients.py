"""Gradients with respect to the input."""

from collections.abc import Callable

import torch
from torch import Tensor

from rejectbench.attacks.engine.chunks import is_out_of_memory
from rejectbench.models.classifier import Classifier


def compute_input_gradient(total: Tensor, x: Tensor) -> Tensor:
    """Return zeros if `total` doesn't depend on `x`. The parameters' `.grad` is left alone."""
    if not total.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(total, x, allow_unused=True, materialize_grads=True)[0]


def compute_gradient_by_backward(total: Tensor, x: Tensor) -> Tensor:
    """Reentrant checkpointing supports only this form, which also computes the parameters' gradients."""
    total.backward()
    return torch.zeros_like(x) if x.grad is None else x.grad


def find_gradient_function(classifier: Classifier, x: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return None for a model that raises when asked for a gradient, as one that goes through NumPy does."""
    for compute_gradient in (compute_input_gradient, compute_gradient_by_backward):
        try:
            with torch.enable_grad():
                inputs = x[:1].clone().requires_grad_()
                compute_gradient(torch.column_stack(classifier.read(inputs)).sum(), inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
        else:
            return compute_gradient
    return None
