"""What `--data` accepts."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from rejectbench.bench.data.class_names import ClassNamesSource, match_class_names, read_class_names
from rejectbench.bench.data.dataset import Dataset, Split, create_split
from rejectbench.bench.data.image_directory import has_class_images, load_image_directory
from rejectbench.bench.data.named import TORCHVISION_NAMES, dataset_in, identify_builtin, named_dataset
from rejectbench.bench.user_code import call_factory, enter_user_code, get_factory_path, is_factory, use_current_files
from rejectbench.errors import BadInput
from rejectbench.models.inputs import check_size, to_tensor, validate_layout
from rejectbench.models.precision import use_standard_settings
from rejectbench.registry import unknown

DEFAULT_DATA = "builtin:mnist"
_INPUT_KEYS = ("x", "images", "image", "imgs", "data", "inputs")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target")


@use_current_files()
@use_standard_settings()
def load_data(
    source: str | os.PathLike, *, class_names: ClassNamesSource | None = None, layout: str | None = None
) -> Dataset:
    """Load a built-in data set by name, an .npz file, a directory, or `file.py:factory`.

    class_names: the names in label order, or a file with one on each line.
    layout: that of 4-D inputs whose shape doesn't tell.
    """
    converter = DataConverter(None if class_names is None else read_class_names(class_names), validate_layout(layout))
    return converter.declare_classes(identify_builtin(converter.load_source(source)))


class DataConverter:
    """Turns sources and Python objects into a `Dataset`. Its fields are the options of `load_data`."""

    def __init__(self, class_names: list[str] | None, layout: str | None) -> None:
        self.class_names, self.layout = class_names, layout

    def load_source(self, source: str | os.PathLike) -> Dataset:
        text, path = os.fspath(source), Path(source).expanduser()
        spelling = text.lower().removeprefix("builtin:").replace("-", "").replace("_", "")
        name = next((name for name in TORCHVISION_NAMES if name.replace("-", "") == spelling), None)
        if name and not (isinstance(source, os.PathLike) and path.exists()):
            _check_not_shadowed(name, path)
            return named_dataset(name)
        if is_factory(text):
            with enter_user_code(get_factory_path(text)):  # a data set runs the user's code on each access
                return self._convert_object(call_factory(text), text)
        if path.is_dir():
            return dataset_in(path) or load_image_directory(path, self.class_names)
        if path.is_file():
            return self._load_npz(path)
        if path.suffix or len(path.parts) > 1:
            raise BadInput(f"No such file or directory: {text}")
        raise unknown("data set", text, TORCHVISION_NAMES)

    def declare_classes(self, dataset: Dataset) -> Dataset:
        if self.class_names and dataset.test_classes > len(self.class_names):
            raise BadInput(
                f"--class-names has {len(self.class_names)} names, but the labels go up to {dataset.test_classes - 1}."
            )
        dataset.class_names = self.class_names
        return dataset

    def convert_arrays(self, x: Any, labels: Any, source: str, layout: str | None = None) -> Split:
        if self.class_names and not isinstance(labels, torch.Tensor) and np.asarray(labels).dtype.kind == "U":
            names = np.ravel(labels).tolist()
            labels = list(map(match_class_names(set(names), self.class_names).__getitem__, names))
        return create_split(x, labels, source, layout, self.layout)

    def _convert_object(self, data: Any, source: str) -> Dataset:
        """data: (x, y), a torch Dataset or DataLoader, (training, test) of those, or a dict."""
        if isinstance(data, Mapping):
            return self._convert_mapping(data, source)
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        if is_pair and all(isinstance(part, tuple | torch_data.Dataset | torch_data.DataLoader) for part in data):
            return Dataset(
                Path(source).name, self._convert_split(data[1], source), partial(self._load_training, data[0], source)
            )
        return Dataset(Path(source).name, self._convert_split(data, source))

    def _load_training(self, data: Any, source: str) -> Split:
        with enter_user_code(get_factory_path(source)):
            return self._convert_split(data, source)

    def _convert_split(self, data: Any, source: str) -> Split:
        if isinstance(data, tuple | list) and len(data) == 2:
            return self.convert_arrays(data[0], data[1], source)
        if not isinstance(data, torch_data.Dataset | torch_data.DataLoader):
            raise BadInput(
                f"{source} gave a {type(data).__name__}. Return (x, y), a torch Dataset, or (training, test)."
            )
        inputs, labels = [], []
        expected_count = len(data) if isinstance(data, torch_data.Dataset) and isinstance(data, Sized) else 0
        for x, label in _iterate_examples(data, source):
            inputs.append(to_tensor(x, source).cpu().clone())  # a data set may reuse its buffer
            labels.append(label.tolist() if isinstance(label, torch.Tensor) else label)
            check_size(inputs[0].nbytes * max(expected_count, len(inputs)), source)
        if len({x.shape for x in inputs}) > 1:
            raise BadInput(f"{source}: the inputs differ in size. Resize them to one.")
        return self.convert_arrays(torch.stack(inputs) if inputs else [], labels, source)

    def _load_npz(self, path: Path) -> Dataset:
        if not zipfile.is_zipfile(path) and path.suffix.lower() == ".npz":
            raise BadInput(f"{path} is not an .npz archive. It may be cut short.")
        try:
            members = _list_members(path)
            if not members or not all(member.filename.endswith(".npy") for member in members):
                raise BadInput(
                    f"{path} is not an .npz file, the only kind of data file that is read. "
                    "Convert it with numpy.savez('data.npz', x=x, y=y), or load it in a file.py:factory."
                )
            check_size(sum(member.file_size for member in members), str(path))
            with np.load(path, allow_pickle=False) as arrays:
                return self._convert_mapping(arrays, str(path))
        except BadInput:
            raise
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise BadInput(f"{path} is not a readable .npz file of plain arrays: {error}") from error

    def _convert_mapping(self, arrays: Mapping[str, Any], source: str) -> Dataset:
        layout = validate_layout(str(arrays["layout"]), f"{source}: layout") if "layout" in arrays else None

        def find_split(*parts: str) -> Split | None:
            for part in parts:
                x, labels = (_find_key(arrays, part, names, source) for names in (_INPUT_KEYS, _LABEL_KEYS))
                if x and labels:
                    return self.convert_arrays(arrays[x], arrays[labels], f"{source} ({x})", layout)
                if x or labels:
                    raise BadInput(f"{source} has {x or labels} but no {'labels' if x else 'inputs'} to go with it.")
            return None

        test, training = find_split("test", "val", "valid", ""), find_split("train")
        if test is None and set(arrays) == {"arr_0", "arr_1"}:
            test = self.convert_arrays(arrays["arr_0"], arrays["arr_1"], source)
        if test is None:
            raise BadInput(f"{source} has {', '.join(arrays) or 'nothing'}; expected x_test and y_test, or x and y.")
        return Dataset(Path(source).name, test, (lambda: training) if training else None)


def _check_not_shadowed(name: str, path: Path) -> None:
    """Refuse a built-in name that is also a local directory of images."""
    if path.is_dir() and has_class_images(path):
        raise BadInput(
            f"'{path}' names both a directory of images and the built-in data set. "
            f"Write ./{path} for the directory, or builtin:{name} for the built-in one."
        )


def _list_members(path: Path) -> list[zipfile.ZipInfo]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.infolist()


def _iterate_examples(data: torch_data.Dataset | torch_data.DataLoader, source: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(data, torch_data.DataLoader) and (data.batch_sampler is not None or data.batch_size is not None):
        for batch in _iterate_batches(data):
            x, labels = _split_example(batch, source)
            yield from zip(x, labels, strict=True)
    else:
        is_indexed = isinstance(data, Sized) and not isinstance(
            data, torch_data.IterableDataset | torch_data.DataLoader
        )
        items: Any = map(data.__getitem__, range(len(data))) if is_indexed else data  # type: ignore[index, union-attr, arg-type]
        yield from (_split_example(item, source) for item in items)


def _iterate_batches(loader: torch_data.DataLoader) -> Iterable[Any]:
    """Return what the loader yields, in the order of its data set, so that shuffling doesn't change an `index`."""
    if type(loader) is not torch_data.DataLoader or isinstance(loader.dataset, torch_data.IterableDataset):
        return loader
    indices = sorted(index for batch in loader.batch_sampler or () for index in batch)
    return torch_data.DataLoader(loader.dataset, loader.batch_size or 1, sampler=indices, collate_fn=loader.collate_fn)


def _split_example(item: Any, source: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        input_key, label_key = (_find_key(item, "", names, source) for names in (_INPUT_KEYS, _LABEL_KEYS))
        if input_key and label_key:
            return item[input_key], item[label_key]
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    raise BadInput(f"{source} yields a {type(item).__name__}; expected (x, y), or a dict with the keys x and y.")


def _find_key(arrays: Mapping[str, Any], part: str, names: tuple[str, ...], source: str) -> str | None:
    """Return the one key that spells a name and the part, either way round: x_test, test_images, Xtest."""
    spellings = {part + name for name in names} | {name + part for name in names}
    keys = [key for key in arrays if key.lower().replace("_", "").replace("-", "") in spellings]
    if len(keys) > 1:
        raise BadInput(f"{source} has both {keys[0]} and {keys[1]}. Keep one.")
    return keys[0] if keys else None
