"""A pretrained ImageNet model with a softmax threshold, and the two photographs that scikit-learn ships.

    pip install timm
    rejectbench run --models examples/imagenet.py:build --data examples/imagenet.py:photographs \
        --attacks audit --eps 1/255
"""

import timm
import torch
from sklearn.datasets import load_sample_images
from torchvision.transforms.functional import five_crop, resize

from rejectbench import Classifier, softmax_confidence


def build():
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    settings = network.pretrained_cfg
    return Classifier(network, 0.3, softmax_confidence, mean=settings["mean"], std=settings["std"])


def photographs():
    """Two crops of each. They have no ImageNet labels, so they are model-labelled."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
    crops = five_crop(resize(images, 256), 224)
    x = torch.cat([crops[4], crops[0]]) / 255
    return x, build().scores(x).argmax(dim=1)
