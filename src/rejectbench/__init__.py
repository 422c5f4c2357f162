"""An adversarial-robustness benchmark for classifiers that can say "I don't know"."""

# `rejectbench --help` must not wait for torch.
__lazy_modules__ = [
    "rejectbench.attacks.base",
    "rejectbench.bench.api",
    "rejectbench.models.checkpoints",
    "rejectbench.models.classifier",
    "rejectbench.models.heads",
    "rejectbench.models.rules",
    "rejectbench.models.spec",
    "rejectbench.models.thresholds",
]

from rejectbench.attacks.base import Attack, register_attack
from rejectbench.bench.api import evaluate, load, load_data
from rejectbench.errors import BadInput
from rejectbench.models.checkpoints import load_weights
from rejectbench.models.classifier import REJECT, Classifier
from rejectbench.models.heads import RBFHead
from rejectbench.models.rules import Condition, softmax_confidence
from rejectbench.models.spec import ModelSpec, Recipe, on_distances, on_scores, register_model
from rejectbench.models.thresholds import calibrate, calibrate_with_negatives

__version__ = "0.1.0"
__all__ = [
    "REJECT", "Attack", "BadInput", "Classifier", "Condition", "ModelSpec", "RBFHead", "Recipe", "calibrate",
    "calibrate_with_negatives", "evaluate", "load", "load_data", "load_weights", "on_distances", "on_scores",
    "register_attack", "register_model", "softmax_confidence",
]  # fmt: skip
