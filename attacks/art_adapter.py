"""`art:NAME`: the Adversarial Robustness Toolbox's attacks, made reject-aware."""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import Goal
from rejectbench.attacks.outside import (
    Folded,
    OutsideAttack,
    check_settings,
    contained,
    find_attack_class,
    require_package,
)
from rejectbench.errors import BadInput, one_line


class _Traits(NamedTuple):
    """What an ART class doesn't declare about itself."""

    norms: tuple[str, ...] = ("linf", "l2")
    takes_budget: bool = True  # False if it minimizes the distance
    needs_starts: bool = False
    needs_probabilities: bool = False
    needs_three_classes: bool = False
    needs_images: bool = False
    needs_square_images: bool = False
    package: str | None = None


_L2_MINIMIZER = _Traits(("l2",), takes_budget=False)
# The other classes are for other norms, patches or kinds of model. GeoDA fails on NumPy 2, and
# VirtualAdversarialMethod returns NaN for a confident model.
_SUPPORTED_ATTACKS = {
    "AutoAttack": _Traits(needs_images=True, package="multiprocess"),
    "AutoConjugateGradient": _Traits(),
    "AutoProjectedGradientDescent": _Traits(),
    "BasicIterativeMethod": _Traits(("linf",)),
    "BoundaryAttack": _L2_MINIMIZER._replace(needs_starts=True),
    "CarliniL2Method": _L2_MINIMIZER,
    "CarliniLInfMethod": _Traits(("linf",), takes_budget=False),
    "DeepFool": _L2_MINIMIZER,
    "FastGradientMethod": _Traits(),
    "HopSkipJump": _Traits(takes_budget=False, needs_starts=True),
    "MomentumIterativeMethod": _Traits(),
    "NewtonFool": _L2_MINIMIZER._replace(needs_probabilities=True),
    "ProjectedGradientDescent": _Traits(),
    "ProjectedGradientDescentNumpy": _Traits(),
    "ProjectedGradientDescentPyTorch": _Traits(),
    "RescalingAutoConjugateGradient": _Traits(),
    "SignOPTAttack": _L2_MINIMIZER._replace(needs_three_classes=True),
    "SimBA": _L2_MINIMIZER._replace(needs_probabilities=True, needs_square_images=True),
    "SquareAttack": _Traits(needs_images=True),
    "UniversalPerturbation": _Traits(),
    "ZooAttack": _L2_MINIMIZER._replace(needs_probabilities=True),
}
_SHORT_NAMES = {
    "apgd": "AutoProjectedGradientDescent",
    "pgd": "ProjectedGradientDescent",
    "fgsm": "FastGradientMethod",
    "cw": "Carlini{norm}Method",
    "carliniwagner": "Carlini{norm}Method",
    "carlinil2": "CarliniL2Method",
    "carlinilinf": "CarliniLInfMethod",
}
_RESERVED_SETTINGS = {"eps", "norm", "targeted", "estimator", "classifier"}


@dataclass(frozen=True)
class ArtAttack(OutsideAttack):
    distribution = "adversarial-robustness-toolbox"

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        traits = _SUPPORTED_ATTACKS[self.name]
        adv_inputs, starts = x.clone(), model.accepted_example(x, goal)
        is_open = model.value(x, goal) <= 0
        class_count = max(model.classes, 3 * traits.needs_three_classes)
        padding = nn.ConstantPad1d((0, class_count - model.classes), -1e4)  # a class that never wins
        with contained(int(goal.seeds[0])):
            # ART slices and reorders its batches, so each true label gets a wrapper of its own.
            for label in goal.labels[is_open].unique():
                rows = is_open & (goal.labels == label)
                one_hot = np.eye(class_count, dtype=np.float32)[[int(label)] * int(rows.sum())]
                extra = {"x_adv_init": starts[rows].cpu().numpy()} if traits.needs_starts else {}
                network = nn.Sequential(Folded(model, label[None]), padding)
                attack = self._create_attack(network, class_count, x, goal.eps, model.chunked.rows)
                adv_inputs[rows] = torch.as_tensor(attack.generate(x[rows].cpu().numpy(), one_hot, **extra)).to(x)
        return goal.project(adv_inputs, x) if self.bounded else adv_inputs.clamp(0, 1)

    def check_input_shape(self, shape: tuple[int, ...]) -> None:
        traits = _SUPPORTED_ATTACKS[self.name]
        if (traits.needs_images or traits.needs_square_images) and len(shape) != 3:
            raise BadInput(f"art:{self.name} needs images, got inputs of shape {list(shape)}.")
        if traits.needs_square_images and shape[1] != shape[2]:
            raise BadInput(f"art:{self.name} needs square images, got inputs of shape {list(shape)}.")
        try:
            with contained():
                self._create_attack(
                    nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 10)), 10, torch.rand(1, *shape), 0.1, 1
                )
        except (TypeError, ValueError) as error:
            raise BadInput(
                f"art:{self.name} can't run with the settings {dict(self.settings)}. {one_line(error)}"
            ) from error

    def _create_attack(self, network: nn.Module, class_count: int, x: Tensor, eps: float, batch_size: int) -> Any:
        art, traits = _import_art(), _SUPPORTED_ATTACKS[self.name]
        with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
            estimator = art.estimators.classification.PyTorchClassifier(
                nn.Sequential(network, nn.Softmax(dim=1)) if traits.needs_probabilities else network,
                nn.CrossEntropyLoss(),
                tuple(x.shape[1:]),
                class_count,
                clip_values=(0, 1),
                device_type="gpu" if x.is_cuda else "cpu",
            )
        attack_class = getattr(art.attacks.evasion, self.name)
        # The "Auto" attacks halve their step as they go, so they start with a long one.
        step_size = 2 * eps if "Auto" in self.name else eps / 10
        arguments = {"eps": eps, "eps_step": step_size, "norm": np.inf if self.norms[0] == "linf" else 2}
        arguments |= {"targeted": False, "verbose": False, "batch_size": batch_size}
        if self.name in ("SimBA", "ZooAttack"):  # they attack one input at a time
            arguments["batch_size"] = 1
        if self.name == "ZooAttack":
            arguments |= {"use_resize": False, "nb_parallel": min(128, x[0].numel())}
        parameters = inspect.signature(attack_class).parameters
        return attack_class(
            estimator, **{key: arguments[key] for key in arguments.keys() & parameters.keys()} | dict(self.settings)
        )


def create_art_attack(name: str, settings: dict[str, Any], norm: str) -> ArtAttack:
    """An attack that minimizes another norm than the run's is reported by its distance, not at eps."""
    classes = {key: value for key, value in vars(_import_art().attacks.evasion).items() if inspect.isclass(value)}
    class_name = _SHORT_NAMES.get(name.lower(), "{name}").format(norm=norm, name=name)
    attack_class = find_attack_class("ART", class_name, classes, norm)
    if (traits := _SUPPORTED_ATTACKS.get(attack_class.__name__)) is None:
        raise BadInput(
            f"art:{name} can't run as an untargeted L-inf or L2 attack on a classifier. "
            f"These can: {', '.join(_SUPPORTED_ATTACKS)}."
        )
    if traits.package:
        require_package(traits.package, f"art:{name}")
    check_settings(attack_class, settings, _RESERVED_SETTINGS)
    own_norm = norm if norm in traits.norms else traits.norms[0]
    return ArtAttack(
        name=attack_class.__name__,
        settings=tuple(sorted(settings.items())),
        norms=(own_norm,),
        bounded=traits.takes_budget or own_norm == norm,
    )


def _import_art() -> Any:
    # On import ART calls dictConfig, which closes every log handler that the program has.
    with contained(), mock.patch("logging.config.dictConfig"):
        import art.attacks.evasion
        import art.estimators.classification
    return art
