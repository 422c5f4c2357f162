"""`foolbox:NAME`: Foolbox's attacks, made reject-aware."""

import inspect
import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor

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

_SHORT_NAMES = {"cw": "CarliniWagner", "fgsm": "FastGradient", "mifgsm": "MomentumIterativeFastGradientMethod"}
_NORMS = {float("inf"): "linf", 2: "l2"}
# These attacks would start from noise, which a model rejects.
_NEED_STARTS = ("HopSkipJumpAttack", "BoundaryAttack", "BrendelBethgeAttack")
_REFUSAL_REASONS = {
    "GenAttack": "it only runs with a target class",
    "SpatialAttack": "it rotates and shifts the image, which no norm bounds",
    "PointwiseAttack": "it minimizes the L0 distance",
    "BinarizationRefinementAttack": "it only refines another attack's result, on a model that binarizes its inputs",
    "DatasetAttack": "it has to be fed a data set",
}


@dataclass(frozen=True)
class FoolboxAttack(OutsideAttack):
    distribution = "foolbox"

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        foolbox = _import_foolbox()
        attack = _create_attack(getattr(foolbox.attacks, self.name), dict(self.settings), goal.norm)
        adv_inputs, starts = x.clone(), model.accepted_example(x, goal)
        is_open = model.value(x, goal) <= 0
        if needs_starts := self.name.endswith(_NEED_STARTS):
            is_open &= model.value(starts, goal) > model.tolerance
        with contained(int(goal.seeds[0])):
            for rows in is_open.nonzero()[:, 0].split(model.chunked.rows) if is_open.any() else ():
                folded = foolbox.PyTorchModel(Folded(model, goal.labels[rows]), bounds=(0, 1), device=x.device)
                extra = {"starting_points": starts[rows]} if needs_starts else {}
                eps = goal.eps if self.bounded else None
                adv_inputs[rows] = attack(folded, x[rows], goal.labels[rows], epsilons=eps, **extra)[0].detach()
        return goal.project(adv_inputs, x) if self.bounded else adv_inputs.clamp(0, 1)

    def check_input_shape(self, shape: tuple[int, ...]) -> None:
        if self.name == "GaussianBlurAttack" and (len(shape) != 3 or shape[0] not in (1, 3) or shape[2] in (1, 3)):
            raise BadInput(f"foolbox:{self.name} needs images with 1 or 3 channels, got shape {list(shape)}.")


def create_foolbox_attack(name: str, settings: dict[str, Any], norm: str) -> FoolboxAttack:
    """An attack that minimizes another norm than the run's is reported by its distance, not at eps."""
    attacks = _import_foolbox().attacks
    classes = {key: value for key, value in vars(attacks).items() if inspect.isclass(value)}
    attack_class = find_attack_class("Foolbox", _SHORT_NAMES.get(name.lower(), name), classes, norm)
    if reason := _REFUSAL_REASONS.get(attack_class.__name__):
        raise BadInput(f"foolbox:{name} can't run as an untargeted L-inf or L2 attack: {reason}.")
    if "BrendelBethge" in attack_class.__name__:
        require_package("numba", f"foolbox:{name}")
    check_settings(attack_class, settings, reserved={"constraint", "distance"})
    try:
        attack = _create_attack(attack_class, settings, norm)
        order = attack.distance.p
    except (TypeError, ValueError, AssertionError) as error:
        raise BadInput(f"foolbox:{name} can't be created with the settings {settings}. {one_line(error)}") from error
    if (own_norm := _NORMS.get(order)) is None:
        raise BadInput(f"foolbox:{name} is an L{order} attack; only L-inf and L2 attacks can run.")
    bounded = own_norm == norm or not isinstance(attack, attacks.base.MinimizationAttack)
    return FoolboxAttack(
        name=attack_class.__name__, settings=tuple(sorted(settings.items())), norms=(own_norm,), bounded=bounded
    )


def _create_attack(attack_class: type, settings: dict[str, Any], norm: str) -> Any:
    norm_arguments = {"constraint": norm, "distance": getattr(_import_foolbox().distances, norm)}
    parameters = inspect.signature(attack_class).parameters
    return attack_class(**settings, **{key: value for key, value in norm_arguments.items() if key in parameters})


def _import_foolbox() -> Any:
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # else the import fails where git isn't installed
    with contained():  # the import has side effects, so it can't be a lazy one
        import foolbox
    return foolbox
