"""What a registered model is: a network, a loss, a recipe and a reject rule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rejectbench.errors import BadInput
from rejectbench.models.classifier import Classifier, OutputFunction, as_classifier
from rejectbench.models.networks import Shape
from rejectbench.models.output_functions import compute_soft_ml_outputs
from rejectbench.registry import Registry

# (network, pixels, labels, share of the training done) -> the batch's loss
Loss = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


def on_scores(loss: Callable[..., Tensor], **settings: float) -> Loss:
    """A training loss from `loss(scores, labels)`."""
    return partial(_apply_loss, loss, 1, **settings)


def on_distances(loss: Callable[..., Tensor], **settings: float) -> Loss:
    """A training loss from `loss(distances, labels)`, for a network that ends in an RBF head."""
    return partial(_apply_loss, loss, -1, **settings)


def _apply_loss(
    loss: Callable[..., Tensor],
    sign: int,
    network: Any,
    x: Tensor,
    labels: Tensor,
    progress: Tensor,
    /,
    **settings: float,
) -> Tensor:
    return loss(network(x) if sign > 0 else -network(x), labels, **settings)


@dataclass(frozen=True)
class Recipe:
    """Adam, at `learning_rate` for the first half of the run and then falling linearly to zero."""

    epochs: int = 5
    learning_rate: float = 0.002
    batch_size: int = 128
    noise: float = 0.0  # the deviation of Gaussian noise on the pixels, unclipped
    jitter: float = 0.0  # how far a random turn, stretch and shift may each move an edge, in half-widths
    weight_decay: float = 0.0
    max_gradient_norm: float | None = None
    bfloat16: bool = False  # where the device is faster at it
    seed: int = 0


@dataclass(frozen=True)
class ModelSpec:
    """A model that the benchmark can train.

    network: (input shape, number of classes) -> an untrained network on pixels in [0, 1].
    classifier: the trained network -> the Classifier, with its reject rule.
    log_outputs: replaces the classifier's output function, from which RoC is taken.
    benchmarked: the operating points in the default run, as suffixes: "" is the model as it loads.
    version: increase it when a change to the code of `network` or `loss` should invalidate pretrained weights.
    weights_name: the model whose pretrained weights this one uses, if it differs only in its reject rule.
    """

    name: str
    network: Callable[[Shape, int], nn.Module]
    loss: Loss = field(default_factory=lambda: on_scores(cross_entropy))
    recipe: Recipe = Recipe()
    classifier: Callable[[nn.Module], Classifier] = as_classifier
    log_outputs: OutputFunction | None = None
    benchmarked: tuple[str, ...] = ("",)
    version: int = 1
    weights_name: str | None = None

    def build_classifier(self, network: nn.Module) -> Classifier:
        classifier = as_classifier(self.classifier(network))
        gives_distances = isinstance(self.loss, partial) and self.loss.func is _apply_loss and self.loss.args[1] < 0
        default = compute_soft_ml_outputs if gives_distances else None
        return classifier.replace(log_outputs=self.log_outputs or classifier.log_outputs or default)


MODELS: Registry[ModelSpec] = Registry("model", "rejectbench.models")


def register_model(spec: ModelSpec) -> ModelSpec:
    if not isinstance(spec, ModelSpec):
        raise BadInput("register_model takes a ModelSpec, such as ModelSpec('mine', network).")
    if "@" in spec.name:
        raise BadInput(f"The model name '{spec.name}' has an '@', which marks an operating point.")
    MODELS.add(spec.name, spec)
    return spec
