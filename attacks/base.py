"""What an attack is, and the registry of them."""

import ast
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import Goal
from rejectbench.errors import BadInput
from rejectbench.registry import Registry, unknown


class Candidates(NamedTuple):
    """Points, with a word on how each came about."""

    points: Tensor
    notes: list[str]


@dataclass(frozen=True)
class Attack:
    """Settings, and a search that returns one candidate for each row of `x`. The judge gives the verdict.

    goals: the kinds of row that it is given, all in one batch.
    bounded: it stays within `goal.eps`. Otherwise it looks for the nearest success, in `norms[0]`.
    version: of a built-in attack. It must increase whenever the attack's results change.
    cost: roughly how many gradients it spends on one input; this orders jobs and estimates the time left.
    """

    goals: ClassVar[tuple[str, ...]] = ("untargeted",)
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    bounded: ClassVar[bool] = True
    version: ClassVar[int | None] = None
    cost: ClassVar[int] = 100

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor | Candidates:
        raise NotImplementedError

    def check_input_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `BadInput` if the attack can't run on inputs of this shape. It is called before the run starts."""


@dataclass(frozen=True, repr=False)
class _Function(Attack):
    function: Callable[[Executor, Tensor, Goal], Tensor]

    def __call__(self, model: Executor, x: Tensor, goal: Goal) -> Tensor:
        return self.function(model, x, goal)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


ATTACKS: Registry[Attack] = Registry("attack", "rejectbench.attacks")


def register_attack(name: str, attack: Attack | Callable[[Executor, Tensor, Goal], Tensor]) -> None:
    """Register an `Attack`, or a plain function for an untargeted attack within eps."""
    if isinstance(attack, type) or not callable(attack):
        raise BadInput(f"The attack '{name}' must be an instance, such as MyAttack(), or a function.")
    if ":" in name:
        raise BadInput(f"The attack name '{name}' has a ':', which starts its settings.")
    ATTACKS.add(name, attack if isinstance(attack, Attack) else _Function(attack))


def parse_settings(text: str) -> dict[str, Any]:
    """`steps=40,rate=0.1` as a dict. A value that isn't a Python literal is a string."""
    settings: dict[str, Any] = {}
    for item in filter(None, text.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise BadInput(f"Can't read the setting '{item}'. Write settings as steps=40,restarts=2.")
        try:
            settings[key] = ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
        except (ValueError, SyntaxError):
            settings[key] = value
    return settings


def list_settings(attack: Attack) -> dict[str, Any]:
    """Return the settings that `NAME:key=value` can change, with their values."""
    values = {field.name: getattr(attack, field.name) for field in dataclasses.fields(attack)}
    return {name: value for name, value in values.items() if value is None or isinstance(value, int | float | str)}


def format_settings_hint(names: Iterable[str]) -> str:
    return f"The settings are: {', '.join(sorted(names)) or 'none'}."


def with_settings(attack: Attack, settings: dict[str, Any]) -> Attack:
    defaults = {field.name: getattr(attack, field.name) for field in dataclasses.fields(attack)}
    for key, value in settings.items():
        if key not in list_settings(attack):
            raise unknown("setting", key, list_settings(attack), format_settings_hint(list_settings(attack)))
        kind = type(defaults[key])
        fits = defaults[key] is None or type(value) is kind or (kind is float and type(value) is int)
        if not fits or (kind in (int, float) and defaults[key] > 0 and not value > 0):
            raise BadInput(f"The setting {key}={value} must be a value like its default, {defaults[key]!r}.")
    return dataclasses.replace(attack, **settings)
