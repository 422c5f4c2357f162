"""A data set, and how it is divided."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rejectbench.bench.data.sampling import create_permutation, is_ordered_by_class, select_held_out_indices
from rejectbench.errors import BadInput
from rejectbench.hashing import compute_hash
from rejectbench.models.inputs import convert_inputs, convert_labels, to_float_inputs


class Split(NamedTuple):
    x: Tensor  # [inputs, ...]: uint8, or float32 in [0, 1]
    labels: Tensor

    def rows(self, which: Tensor | slice) -> "Split":
        return Split(self.x[which], self.labels[which])


def create_split(
    x: Any, labels: Any, source: str, layout: str | None = None, default_layout: str | None = None
) -> Split:
    """The parameters are those of `convert_inputs` and `convert_labels`."""
    inputs = convert_inputs(x, source, layout, default_layout).cpu()
    return Split(inputs, convert_labels(labels, len(inputs), source))


def compute_inputs_hash(split: Split) -> str:
    """The same whether the pixels were stored as bytes or as floats."""
    parts = [compute_hash((to_float_inputs(part) * 65535).round().int()) for part in split.x.split(500)]
    return compute_hash(parts, split.labels)


class Dataset:
    """`test` is attacked. A twelfth of the training inputs is held out: thresholds are set on those.

    The training split loads only when something needs it.

    classes: the number of classes, where the source declares it.
    builtin_name: the built-in data set that has this content. `name` is only for display.
    labels_inferred_from: what the directory names were read as, if the labels come from them alone.
    """

    def __init__(
        self,
        name: str,
        test: Split,
        load_training: Callable[[], Split] | None = None,
        classes: int | None = None,
        builtin_name: str | None = None,
        labels_inferred_from: Literal["numbers", "sorted names"] | None = None,
    ) -> None:
        self.name, self.test, self.declared_class_count = name, test, classes
        self.builtin_name, self.labels_inferred_from = builtin_name, labels_inferred_from
        self.class_names: list[str] | None = None  # from `--class-names`
        self._load_training = load_training

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.test.x.shape[1:])

    @property
    def can_train(self) -> bool:
        return self._load_training is not None

    @property
    def test_classes(self) -> int:
        """The fewest scores that a model must give."""
        return int(self.test.labels.max()) + 1

    @cached_property
    def classes(self) -> int:
        if self.class_names or self.declared_class_count:
            return len(self.class_names or ()) or self.declared_class_count or 0
        splits = [self.test, self.full_training_split] if self.can_train else [self.test]
        return max(int(split.labels.max()) for split in splits) + 1

    @cached_property
    def identity(self) -> str:
        """Names what a model is trained on."""
        if self.builtin_name and self.classes == self.declared_class_count:
            return self.builtin_name
        return compute_hash(self.full_training_split, self.classes)

    @cached_property
    def sampling(self) -> Literal["first", "random"]:
        """How test inputs are sampled: the first ones, unless the file is ordered by class."""
        return "random" if not self.builtin_name and is_ordered_by_class(self.test.labels) else "first"

    def sample_indices(self, count: int, sampling: str | None = None) -> Tensor:
        """Return the rows of `count` test inputs. A smaller sample is a prefix of a larger one."""
        total = len(self.test.x)
        return (create_permutation(total) if (sampling or self.sampling) == "random" else torch.arange(total))[:count]

    def sample_test(self, count: int) -> Split:
        return self.test.rows(self.sample_indices(count))

    @cached_property
    def train(self) -> Split:
        is_training = torch.ones(len(self.full_training_split.x), dtype=torch.bool)
        return self.full_training_split.rows(is_training.index_fill(0, self._held_out_indices, False))

    @cached_property
    def held_out(self) -> Split:
        return self.full_training_split.rows(self._held_out_indices)

    @cached_property
    def _held_out_indices(self) -> Tensor:
        return select_held_out_indices(self.full_training_split.labels)

    @cached_property
    def full_training_split(self) -> Split:
        if self._load_training is None:
            raise BadInput(
                f"'{self.name}' has no training split, which a registered model or an operating point needs. "
                "Add x_train and y_train, or train/ and test/ folders, or give a trained model as file.py:factory."
            )
        training = self._load_training()
        if training.x.shape[1:] != self.test.x.shape[1:]:
            raise BadInput(
                f"In '{self.name}', training inputs are {list(training.x.shape[1:])}, test inputs {list(self.shape)}."
            )
        return training
