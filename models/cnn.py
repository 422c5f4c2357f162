"""The softmax network of both papers. At an operating point it rejects by its softmax confidence."""

from torch import nn

from rejectbench.models.classifier import Classifier
from rejectbench.models.networks import convnet
from rejectbench.models.rules import softmax_log_odds
from rejectbench.models.spec import ModelSpec, Recipe, register_model


def with_softmax_confidence(network: nn.Module) -> Classifier:
    return Classifier(network, confidence=softmax_log_odds)


def cnn_spec(name: str, noise: float, benchmarked: tuple[str, ...]) -> ModelSpec:
    recipe = Recipe(epochs=8, noise=noise)
    return ModelSpec(name, convnet, recipe=recipe, classifier=with_softmax_confidence, benchmarked=benchmarked)


CNN = register_model(cnn_spec("cnn", 0.0, ("", "@98", "@95")))
register_model(cnn_spec("cnn-noise0.2", 0.2, ("", "@98", "@95")))
register_model(cnn_spec("cnn-noise0.4", 0.4, ()))
