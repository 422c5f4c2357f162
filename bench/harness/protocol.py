"""What a run does: its options, and the sizes and budgets that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from rejectbench.attacks.base import Attack
from rejectbench.attacks.ddn import DDN
from rejectbench.attacks.lookup import find_attacks
from rejectbench.attacks.sweeps import PaperAttack
from rejectbench.bench.data.dataset import Dataset
from rejectbench.errors import BadInput
from rejectbench.registry import unknown

DEFAULT_ATTACKS = ("audit", "pgd", "ddn", "ddn-linf", "fgsm", "igsa", "ga", "lbfgs")
NORMS = ("linf", "l2")
_EVERYTHING = 10**9


@dataclass(frozen=True)
class Size:
    """How many inputs each kind of work gets."""

    fixed_budget: int
    nearest: int  # minimum-distance attacks
    paper: int  # the first paper's four attacks
    rubbish: int
    clean: int
    foreign: int
    tsne: int


SIZES = {
    "quick": Size(fixed_budget=100, nearest=10, paper=10, rubbish=5, clean=10_000, foreign=2000, tsne=1000),
    "paper": Size(fixed_budget=500, nearest=100, paper=100, rubbish=200, clean=10_000, foreign=10_000, tsne=5000),
    "full": Size(_EVERYTHING, _EVERYTHING, _EVERYTHING, rubbish=200, clean=_EVERYTHING, foreign=10_000, tsne=10_000),
}


@dataclass(frozen=True)
class Options:
    size: str = "quick"
    attacks: Sequence[str] = ()
    samples: int | None = None
    norm: str | None = None
    eps: Sequence[float | str] = ()
    seed: int = 0
    ambiguous: str = "stand-in"
    count_transfers: bool = True

    def __post_init__(self) -> None:
        if self.size not in SIZES:
            raise unknown("size", self.size, SIZES)
        if self.norm not in (None, *NORMS):
            raise BadInput(f"Unknown norm '{self.norm}'. Use linf or l2.")
        if self.samples is not None and self.samples < 1:
            raise BadInput(f"--samples must be 1 or more, not {self.samples}.")
        if not 0 <= self.seed < 2**31:
            raise BadInput(f"--seed must be from 0 to {2**31 - 1}, not {self.seed}.")


@dataclass(frozen=True)
class Series:
    """One attack, as it is run on every model. budgets: for each goal, its eps values."""

    name: str
    attack: Attack
    norm: str
    budgets: dict[str, tuple[float, ...]]
    inputs: int
    rubbish_inputs: int


class Protocol:
    def __init__(self, options: Options, data: Dataset) -> None:
        self.options, self.size = options, SIZES[options.size]
        self._available = len(data.test.x)
        self.norm, attacks = _norm_and_attacks(options)
        for attack in attacks.values():
            attack.check_input_shape(data.shape)
        self.eps = tuple(sorted({parse_eps(eps, self.norm, data.shape) for eps in options.eps}))
        self.small_eps: tuple[float, ...] = ()
        if not self.eps:
            self.eps = _default_eps(self.norm, data.shape)
            self.small_eps = (round(self.eps[0] / 5, 6),)
        self.series = [self._series(name, attack) for name, attack in sorted(attacks.items())]
        affordable = self.size.clean if options.size == "full" else min(self.size.clean, 2**25 // math.prod(data.shape))
        self.clean_inputs = max(self.count(affordable), *(series.inputs for series in self.series))

    def count(self, default: int, most: int = _EVERYTHING) -> int:
        return min(self.options.samples or default, self._available, most)

    def _series(self, name: str, attack: Attack) -> Series:
        size = self.size
        if not attack.bounded:
            inputs = self.count(size.paper if isinstance(attack, PaperAttack) else size.nearest)
            rubbish = min(size.rubbish, self.options.samples or size.rubbish)
            return Series(name, attack, attack.norms[0], dict.fromkeys(attack.goals, (math.inf,)), inputs, rubbish)
        if self.norm not in attack.norms:
            raise BadInput(f"'{name}' is an {attack.norms[0]} attack, and this run's norm is {self.norm}.")
        budgets = {goal: self.small_eps * (goal == "reject") + self.eps for goal in attack.goals}
        inputs = self.count(size.fixed_budget)
        return Series(name, attack, self.norm, budgets, inputs, min(max(size.rubbish, 20), inputs))


def _norm_and_attacks(options: Options) -> tuple[str, dict[str, Attack]]:
    """Without --norm it is L-inf, unless every attack that was named is an L2 attack."""

    def attacks_for(norm: str) -> dict[str, Attack]:
        texts = options.attacks or DEFAULT_ATTACKS
        return {name: attack for text in texts for name, attack in find_attacks(text, norm).items()}

    attacks = attacks_for(options.norm or "linf")
    deciding = [attack for attack in attacks.values() if not isinstance(attack, PaperAttack | DDN)]
    if options.norm is None and deciding and all("linf" not in attack.norms for attack in deciding):
        return "l2", attacks_for("l2")
    return options.norm or "linf", attacks


def parse_eps(text: float | str, norm: str, shape: tuple[int, ...]) -> float:
    """A number, or a fraction such as 8/255."""
    try:
        eps = float(Fraction(text.replace(" ", "")) if isinstance(text, str) else text)
    except (ValueError, ZeroDivisionError, OverflowError, TypeError):
        eps = math.nan
    if not 0 <= eps < math.inf:
        raise BadInput(f"eps must be a number from 0, such as 0.3 or 8/255, not '{text}'.")
    if eps > (1 if norm == "linf" else math.prod(shape) ** 0.5):
        raise BadInput(
            f"An {norm} eps of {text} is beyond the whole range: pixels are in [0,1]. Did you mean {eps:g}/255?"
        )
    return eps


def _default_eps(norm: str, shape: tuple[int, ...]) -> tuple[float, ...]:
    """The literature's usual budgets: for MNIST-like images, and for everything else."""
    if shape == (1, 28, 28):
        return (0.1, 0.2, 0.3) if norm == "linf" else (1.0, 2.0, 3.0)
    return (2 / 255, 8 / 255) if norm == "linf" else (0.25, 0.5)
