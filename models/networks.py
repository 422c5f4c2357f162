"""Feature extractors."""

from torch import Tensor, nn

from rejectbench.errors import BadInput

Shape = tuple[int, ...]
WIDE_FEATURES = 256


def convnet(shape: Shape, features: int) -> nn.Sequential:
    """Two convolutions with BatchNorm, then `features` linear outputs (Habib Zadeh et al., section 4)."""
    channels, height, width = image_shape(shape)
    padding = 0 if min(height, width) >= 20 else 2  # small images would shrink to nothing
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32)):
        layers += [
            nn.Conv2d(inputs, outputs, 5, padding=padding, bias=False),
            nn.BatchNorm2d(outputs),
            nn.MaxPool2d(2),
            nn.ReLU(),
        ]
        height, width = ((side + 2 * padding - 4) // 2 for side in (height, width))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * height * width, features))


class Ramp(nn.Module):
    """Flat below 0.3 and above 0.7, so that within 0.3 a black or a white pixel can't be moved at all.

    Its gradient pretends a slope on the flat parts, where attacks would otherwise have nothing to follow.
    """

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(0.3, 0.7) + 0.25 * (x - x.detach())


def wide_convnet(shape: Shape) -> list[nn.Module]:
    """The robust models' layers. The paper's ten features are too few for them."""
    channels, height, width = image_shape(shape)
    return [
        Ramp(),
        *(nn.Conv2d(channels, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), WIDE_FEATURES, bias=False),
        *(nn.BatchNorm1d(WIDE_FEATURES), nn.ReLU()),
    ]


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with a ReLU between each two."""
    layers: list[nn.Module] = []
    for index in range(1, len(widths)):
        layers += [nn.Linear(widths[index - 1], widths[index]), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def image_shape(shape: Shape) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise BadInput(f"The built-in networks are not applicable to inputs of shape {shape}: they need images.")
    return shape
