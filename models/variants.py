"""Deep-RBF networks that only the first paper's studies use. They ship with weights but aren't benchmarked."""

import dataclasses

import torch
from torch import Tensor, nn

from rejectbench.models import losses
from rejectbench.models.deep_rbf import LOSSES, deep_rbf_spec
from rejectbench.models.heads import FixedCodeHead
from rejectbench.models.negatives import negative_examples, with_negatives
from rejectbench.models.networks import Shape, convnet
from rejectbench.models.spec import MODELS, ModelSpec, Recipe, on_distances

MARGINS = (5, 50, 200, 550, 1500, 10_000)

# Each digit as five columns of seven rows, a hexadecimal byte to a column.
_DIGIT_BITMAPS = (
    "3e4141413e", "00427f4000", "6251494946", "2241494936", "0f08087f08",
    "4f49494931", "3e49494932", "0171090503", "3649494936", "264949493e",
)  # fmt: skip


def distance_form(loss: str, p: int, dimensions: int | None) -> ModelSpec:
    """A cell of Table 1. `dimensions` None is the identity."""
    if (p, dimensions) == (1, 2):
        return MODELS[f"rbf-{loss}"]
    name = f"rbf-{loss}-l{p}-{dimensions or 'identity'}"
    head = {"p": p, "dimensions": dimensions}
    return (
        deep_rbf_spec(name, loss, 550, head) if dimensions else deep_rbf_spec(name, loss, 50, head, learning_rate=0.02)
    )


def distance_forms() -> dict[tuple[str, int, int | None], ModelSpec]:
    cells = [(loss, p, dimensions) for p in (1, 2) for dimensions in (None, 1, 2, 5) for loss in LOSSES]
    return {cell: distance_form(*cell) for cell in cells}


def with_margin(margin: int) -> ModelSpec:
    """A point of Figures 6 and 7."""
    return deep_rbf_spec(f"rbf-softml-lambda{margin}", "softml", margin, epochs=4)


def loss_with_negatives(network: nn.Module, x: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
    """Eq. 3.1 on the batch, and eq. 3.2 on an eighth as many negative examples."""
    x, labels = with_negatives(x, labels, negative_examples(x[: len(x) // 8]))
    return losses.metric_learning(-network(x), labels, 550)


def fixed_code_network(shape: Shape, classes: int) -> nn.Module:
    columns = torch.tensor([list(bytes.fromhex(bitmap)) for bitmap in _DIGIT_BITMAPS[:classes]])
    bits = (columns[:, :, None] >> torch.arange(7) & 1).flatten(1)
    return nn.Sequential(convnet(shape, bits.shape[1]), FixedCodeHead(2 * bits - 1))


NO_BIAS = deep_rbf_spec("rbf-ml-l1-1-nobias", "ml", head={"dimensions": 1, "bias": False}, epochs=4)
SECOND_SEED = deep_rbf_spec("rbf-ml-seed1", "ml", seed=1)
WITH_NEGATIVES = dataclasses.replace(deep_rbf_spec("rbf-ml-negatives", "ml"), loss=loss_with_negatives)
FIXED_CODES = ModelSpec("lenet5-fixed", fixed_code_network, on_distances(losses.true_distance), Recipe())


def study_specs() -> list[ModelSpec]:
    """Every network that the studies need and the registry doesn't hold."""
    specs = [*distance_forms().values(), *map(with_margin, MARGINS), NO_BIAS, SECOND_SEED, WITH_NEGATIVES, FIXED_CODES]
    return [spec for spec in specs if spec.name not in MODELS]
