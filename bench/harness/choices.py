"""From the names that users give to the models that they stand for."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import nn

from rejectbench.bench.data.dataset import Dataset
from rejectbench.bench.user_code import is_factory
from rejectbench.errors import BadInput
from rejectbench.models.spec import MODELS, ModelSpec
from rejectbench.registry import check_name

ModelName = str | os.PathLike
_OPERATING_POINT = re.compile(r"(cov)?(\d+(?:\.\d+)?)")


class Choice(NamedTuple):
    """source: a spec to train, `file.py:factory`, or a model given from Python."""

    name: str
    source: ModelSpec | str | nn.Module
    point: str = ""  # "98" for an accuracy, "cov98" for a coverage

    @property
    def network_name(self) -> str:
        return self.name.removesuffix(f"@{self.point}")

    @property
    def source_id(self) -> object:
        """The same for the operating points of one network."""
        if isinstance(self.source, ModelSpec):
            return self.source.name
        return self.source if isinstance(self.source, str) else id(self.source)

    @property
    def text(self) -> str | None:
        """What `--models` would take for it."""
        if not isinstance(self.source, ModelSpec | str):
            return None
        base = self.source.name if isinstance(self.source, ModelSpec) else self.source
        return f"{base}@{self.point}" if self.point else base


def choose_models(requested: Iterable[ModelName] | Mapping[str, nn.Module | ModelName], data: Dataset) -> list[Choice]:
    """Names, globs and factories, each with an optional @point. None at all means the whole benchmark."""
    if isinstance(requested, Mapping):
        return sorted((_choose_named_model(*item) for item in requested.items()), key=lambda choice: choice.name)
    # On other data no accuracy can be promised, so the default points are coverages.
    default = [
        name + (point if data.builtin_name == "mnist" else re.sub(r"@(?=\d)", "@cov", point))
        for name in MODELS.names()
        for point in MODELS[name].benchmarked
    ]
    texts = [os.fspath(name) for name in requested] or default
    choices = {choice.text: choice for text in texts for choice in _choices(text)}.values()
    # Files of one name in different directories are shown by their paths.
    source_counts = Counter(name for name, _ in {(choice.network_name, choice.source_id) for choice in choices})
    unique = [c._replace(name=c.text or "") if source_counts[c.network_name] > 1 else c for c in choices]
    return sorted(unique, key=lambda choice: choice.name)


def _choose_named_model(name: str, model: nn.Module | ModelName) -> Choice:
    check_name("model", name)
    if not isinstance(model, str | os.PathLike):
        return Choice(name, model)
    if len(choices := _choices(os.fspath(model))) > 1:
        raise BadInput(f"'{model}' matches {len(choices)} models, but the name '{name}' can stand for only one.")
    return choices[0]._replace(name=name)


def _choices(text: str) -> list[Choice]:
    base, at, point = text.rpartition("@")
    if not at or is_factory(point):
        base, at, point = text, "", ""
    elif not (match := _OPERATING_POINT.fullmatch(point)) or not 1 <= float(match[2]) <= 100:
        raise BadInput(
            f"Can't read the operating point of '{text}'. Write @95 for 95% accuracy, or @cov95 for coverage."
        )
    if is_factory(base):
        return [Choice(Path(base).name + at + point, base, point)]
    return [Choice(name + at + point, MODELS[name], point) for name in MODELS.matching(base)]
