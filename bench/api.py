"""The benchmark from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from rejectbench.bench.data.class_names import ClassNamesSource, read_class_names
from rejectbench.bench.data.dataset import Dataset, Split
from rejectbench.bench.data.sources import DEFAULT_DATA, DataConverter
from rejectbench.bench.data.sources import load_data as load_data
from rejectbench.bench.harness.choices import ModelName, choose_models
from rejectbench.bench.harness.protocol import Options
from rejectbench.bench.harness.runner import Runner
from rejectbench.bench.harness.workers import Workers, find_devices
from rejectbench.bench.harness.zoo import Zoo
from rejectbench.bench.report.stored import check_results_directory, read_run
from rejectbench.bench.report.tables import build_tables
from rejectbench.bench.run import Session
from rejectbench.bench.user_code import use_current_files
from rejectbench.errors import BadInput
from rejectbench.models.classifier import Classifier, as_classifier
from rejectbench.models.inputs import validate_layout
from rejectbench.models.precision import use_standard_settings
from rejectbench.models.spec import ModelSpec


@use_current_files()
@use_standard_settings()
def load(name: ModelName, data: str | os.PathLike = DEFAULT_DATA) -> Classifier:
    """A registered model, such as "rbf-ml@98", on the CPU. It is trained first if it has no stored weights."""
    dataset = load_data(data)
    choices = choose_models([name], dataset)
    if len(choices) > 1:
        raise BadInput(f"'{name}' matches {len(choices)} models; load takes one.")
    with Runner(Workers(find_devices([]), 1), warn=True) as runner, Zoo(dataset, runner) as zoo:
        return zoo.models(choices)[0].classifier


@use_current_files()
def evaluate(
    model: nn.Module | ModelName | Sequence[ModelName] | Mapping[str, nn.Module | ModelName],
    x: Any = None,
    y: Any = None,
    *,
    attacks: str | Sequence[str] = "audit",
    eps: float | str | Sequence[float | str] = (),
    norm: str | None = None,
    samples: int | None = None,
    data: str | os.PathLike = DEFAULT_DATA,
    class_names: ClassNamesSource | None = None,
    layout: str | None = None,
    seed: int = 0,
    device: str | torch.device | Sequence[str] = (),
    workers: int | None = 1,
    cache: bool = True,
    count_transfers: bool = True,
    out: str | os.PathLike | None = None,
    evidence: bool = False,
) -> dict[str, pd.DataFrame]:
    """Attack a model. Gives the tables by name, with the per-example ones as "records".

    model: a network or `Classifier`, what `--models` takes, or a dict of either by name.
    x, y: pixels in [0, 1] and their labels, all of which are attacked. Without them, `data`'s test split is.
    out: also write the report there, as `rejectbench run` does.
    evidence: also write the adversarial inputs to `out`. They are near-copies of the inputs.

    The other arguments are the options of `rejectbench run`. A job that fails gives `error` cells and a warning.
    """
    if (x is None) != (y is None):
        raise BadInput("Give both x and y, or neither.")
    if not (attack_names := _to_list(attacks)):
        raise BadInput(f"attacks={attacks!r} names no attack. Give one or more, such as 'audit'.")
    if evidence and out is None:
        raise BadInput("evidence=True needs out, the directory to write it to.")
    requested, layout = _list_models(model), validate_layout(layout)
    directory = None if out is None else Path(out).expanduser()
    if directory is not None:
        check_results_directory(directory)
    devices = find_devices(map(str, _to_list(device)))
    with use_standard_settings(), Runner(Workers(devices, workers), cache, warn=True) as runner:
        if x is None:
            dataset = load_data(data, class_names=class_names, layout=layout)
        else:
            dataset = _wrap_tensors(x, y, class_names, layout or getattr(model, "layout", None))
        sample_count = len(dataset.test.x) if samples is None and x is not None else samples
        options = Options(
            "quick", attack_names, sample_count, norm, _to_list(eps), seed, count_transfers=count_transfers
        )
        choices = choose_models(requested, dataset)
        # Registered models are trained and calibrated on `data`, whatever inputs are attacked.
        needs_data = x is not None and any(choice.point or isinstance(choice.source, ModelSpec) for choice in choices)
        training_data = load_data(data, class_names=class_names, layout=layout) if needs_data else dataset
        with Zoo(training_data, runner, layout=layout, attacked_data=dataset) as zoo:
            origin = {"data": os.fspath(data) if x is None else None, "layout": layout}
            session = Session(choices, dataset, options, zoo, origin=origin)
            if directory is not None:
                session.write(directory, evidence)
            run = session.run() if directory is None else read_run(directory)
        for failure in runner.failures:
            runner.warn(failure)
    return build_tables(run) | {"records": run.records}


def _list_models(model: Any) -> list[ModelName] | dict[str, nn.Module | ModelName]:
    """Modules become classifiers here, where the default dtype is still the caller's."""
    requested = {"model": model} if isinstance(model, nn.Module) else model
    if isinstance(requested, Mapping) and requested:
        return {name: one if isinstance(one, ModelName) else as_classifier(one) for name, one in requested.items()}
    if not (names := _to_list(requested)) or not all(isinstance(name, ModelName) for name in names):
        raise BadInput(f"Can't evaluate {model!r}. Give an nn.Module, a Classifier, or a registered name.")
    return names


def _wrap_tensors(x: Any, y: Any, class_names: ClassNamesSource | None, layout: str | None) -> Dataset:
    """A tensor is laid out as torch's models take it, unless it is clearly NHWC; an array's layout is inferred."""
    converter = DataConverter(None if class_names is None else read_class_names(class_names), layout)
    is_tensor = isinstance(x, torch.Tensor)
    may_be_nhwc = is_tensor and x.dim() == 4 and (layout == "NHWC" or (x.shape[3] in (1, 3) and x.shape[1] > 4))
    test = converter.convert_arrays(x, y, "x and y", "NCHW" if is_tensor and not may_be_nhwc else None)
    return converter.declare_classes(Dataset("given", Split(test.x.clone(), test.labels.clone())))


def _to_list(value: Any) -> list:
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    return list(value) if is_sequence else [value]
