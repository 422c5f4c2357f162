"""The deep-RBF networks of Habib Zadeh, Hosseini and Sra."""

import dataclasses
from functools import partial
from typing import Any

from torch import nn

from rejectbench.models import losses
from rejectbench.models.heads import RBFHead
from rejectbench.models.networks import Shape, convnet
from rejectbench.models.output_functions import compute_lenet5_outputs
from rejectbench.models.spec import ModelSpec, Recipe, on_distances, register_model

FEATURES = 10
LOSSES = {"ml": losses.metric_learning, "softml": losses.soft_metric_learning, "lenet5": losses.lenet5}
RECIPES = {
    "ml": Recipe(epochs=12, learning_rate=0.1),
    "softml": Recipe(epochs=12, learning_rate=0.1),
    "lenet5": Recipe(epochs=12, learning_rate=0.02),
}


def deep_rbf(shape: Shape, classes: int, dimensions: int | None = 2, p: int = 1, bias: bool = True) -> nn.Module:
    """Eq. 2.3 on the CNN's feature extractor, with weights drawn from N(0, 1)."""
    network = nn.Sequential(convnet(shape, FEATURES), RBFHead(FEATURES, classes, dimensions, p, bias))
    for weight in network.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight)
    return network


def deep_rbf_spec(
    name: str, loss: str, margin: float = 550, head: dict[str, Any] | None = None, **recipe_changes: Any
) -> ModelSpec:
    recipe = dataclasses.replace(RECIPES[loss], **recipe_changes)
    return ModelSpec(
        name,
        partial(deep_rbf, **head or {}),
        on_distances(LOSSES[loss], margin=margin),
        recipe,
        log_outputs=compute_lenet5_outputs if loss == "lenet5" else None,
        benchmarked=() if recipe.noise > 0.2 else ("@98", "@95"),
    )


for loss in LOSSES:
    for suffix, noise in (("", 0.0), ("-noise0.2", 0.2), ("-noise0.4", 0.4)):
        register_model(deep_rbf_spec(f"rbf-{loss}{suffix}", loss, noise=noise))
register_model(deep_rbf_spec("rbf-ml-decay", "ml", weight_decay=0.05, learning_rate=0.02))
