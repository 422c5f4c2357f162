"""ResNet-18 at 32x32, in both of its usual forms, briefly trained on digits in colour-image shape."""

import torchvision
from timing import load_or_train
from torch import Tensor, nn
from torch.nn.functional import pad

from rejectbench import ModelSpec, Recipe, load_data
from rejectbench.bench.data.dataset import Dataset, Split
from rejectbench.models.networks import Shape


def torchvision_form(shape: Shape, classes: int) -> nn.Module:
    return torchvision.models.resnet18(num_classes=classes)


def cifar_form(shape: Shape, classes: int) -> nn.Module:
    """It keeps the full resolution at first, and so has fifteen times the arithmetic."""
    network = torchvision_form(shape, classes)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return network


FORMS = {"resnet18-cifar": cifar_form, "resnet18-torchvision": torchvision_form}


def at_32x32(x: Tensor) -> Tensor:
    return pad(x, (2, 2, 2, 2)).repeat(1, 3, 1, 1)


def trained(name: str) -> nn.Module:
    x, labels = load_data("mnist").train.rows(slice(7000))
    digits = Split(at_32x32(x), labels)
    spec = ModelSpec(name, FORMS[name], recipe=Recipe(epochs=1, batch_size=64, bfloat16=True))
    return load_or_train(spec, Dataset("digits", digits, lambda: digits))
