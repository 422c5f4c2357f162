"""What the Foolbox and ART adapters share: making a reject-blind library see rejection."""

import importlib.util
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rejectbench.attacks.base import Attack, format_settings_hint
from rejectbench.attacks.engine.executor import Executor
from rejectbench.errors import BadInput
from rejectbench.models.losses import is_label
from rejectbench.models.rules import Reading
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.registry import unknown

_USUAL_LEAD = 10.0  # libraries' losses and step sizes are tuned for logits of about this size


@dataclass(frozen=True, kw_only=True)
class OutsideAttack(Attack):
    """name: of the library's class. Its norm, and whether it keeps to eps, depend on that class."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    norms: tuple[str, ...]  # type: ignore[misc]
    bounded: bool  # type: ignore[misc]
    distribution: ClassVar[str]
    version = 2
    cost = 2000


class Folded(nn.Module):
    """Scores in which the true class also wins wherever the model rejects.

    So "misclassified" means accepted and wrong, and a stock attack has to cross the reject region.

    labels: one for each row, or a single one for libraries that reorder their batches.
    """

    def __init__(self, model: Executor, labels: Tensor) -> None:
        super().__init__()
        self.model, self.labels = model, labels
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        margin = self.model.margin
        reading = Reading(*self.model.chunked(self.model.classifier.read, x))
        scores = reading.scores.clamp(min=-1e30)
        true = is_label(scores, self.labels.expand(len(x)))
        if self.model.can_reject:
            level = margin.rejection_level(reading, *scores.masked_fill(true, -torch.inf).max(dim=1))
            scores = torch.where(true, torch.maximum(scores, level[:, None]), scores)
        # The true class gets a head start of one tolerance, so that a bare success survives the judge.
        scores = (scores - scores.detach().amax(dim=1, keepdim=True)) / margin.unit + true * margin.tolerance
        return (_USUAL_LEAD * scores).float() + 0 * x.flatten(1)[:, :1]  # a gradient, if only zero, always exists


def find_attack_class(library: str, name: str, classes: Mapping[str, type], norm: str) -> type:
    """Return the class that `name` stands for. "Attack" may be left off, and so may a leading norm."""
    by_lower_case = {key.lower(): value for key, value in classes.items()}
    # The run's norm comes first: a library's bare `PGD` is its L-inf form.
    prefixes = (norm, *(["linfinity"] if norm == "linf" else []), "", "l2", "linf")
    for spelling in (f"{prefix}{name}{suffix}".lower() for prefix in prefixes for suffix in ("", "attack")):
        if spelling in by_lower_case:
            return by_lower_case[spelling]
    raise unknown(f"{library} attack", name, classes, f"The names are those of {library}'s attack classes.")


def check_settings(attack: type, settings: Mapping[str, Any], reserved: set[str]) -> None:
    """reserved: the settings that the benchmark decides."""
    known = set(inspect.signature(attack).parameters) - reserved
    for key in settings:
        if key in reserved:
            raise BadInput(f"The benchmark sets '{key}' for {attack.__name__}; use --eps and --norm.")
        if key not in known:
            raise unknown(f"setting of {attack.__name__}", key, known, format_settings_hint(known))


def require_package(package: str, attack_name: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise BadInput(f"{attack_name} needs the package {package}. Run: pip install {package}")


@contextmanager
def contained(seed: int = 0) -> Iterator[None]:
    """Seed the global generators that the libraries use, and leave those and the root logger as they were."""
    root = logging.getLogger()
    silence = logging.NullHandler()  # with no handler at all, `logging.info` would install one
    root.addHandler(silence)
    try:
        with fork_seeded_rng(seed), warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        root.removeHandler(silence)
