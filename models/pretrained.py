"""Pretrained weights. A lock file declares what each was trained with, and records its outputs on fixed inputs."""

import dataclasses
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rejectbench.errors import BadInput
from rejectbench.models.classifier import Classifier
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.spec import ModelSpec, Recipe
from rejectbench.models.trained_weights import TrainingData, create_probe_inputs, create_trained_network
from rejectbench.models.training import TRAINING_VERSION
from rejectbench.output_directory import check_writable, compute_sha256, get_committed_path, open_transaction
from rejectbench.storage import tensor_bytes

WEIGHTS_FORMAT = 1
PRETRAINED_DIRECTORY = Path(__file__).resolve().with_name("weights")
LOCK_FILE = "lock.json"
_OUTPUT_TOLERANCE = 1e-3  # relative to the largest output: far above the rounding differences between machines


def load_pretrained_network(spec: ModelSpec, data: TrainingData) -> nn.Module | None:
    """Return None if `spec` has no pretrained weights for `data`. Raises `BadInput` if they don't match the lock."""
    name = _get_weights_name(spec)
    entry = _read_lock(PRETRAINED_DIRECTORY).get(name)
    if entry is None or entry["data"] != data.identity:
        return None

    def create_error(cause: str) -> BadInput:
        command = shlex.join(["rejectbench", "train", name, "--retrain", "--out", str(PRETRAINED_DIRECTORY)])
        return BadInput(
            f"The pretrained weights of {name} don't match {LOCK_FILE}: {cause}. Undo that, or run: {command}"
        )

    # A field that was added to `Recipe` after training counts as having had its default.
    locked = entry | {"recipe": dataclasses.asdict(Recipe()) | entry["recipe"]}
    for key, value in _describe_training(spec, data).items():
        if locked[key] != value:
            raise create_error(
                f"{key} changed from {_format_change(locked[key], value)} to {_format_change(value, locked[key])}"
            )
    path = get_committed_path(PRETRAINED_DIRECTORY, _get_file_name(spec))
    if not path.is_file() or compute_sha256(content := path.read_bytes()) != entry["sha256"]:
        raise create_error(f"{path.name} changed or is missing")
    try:
        network = create_trained_network(spec, data, safetensors.torch.load(content))
    except RuntimeError as error:
        raise create_error("the network's layers changed") from error
    actual, expected = _compute_probe_outputs(network, data), torch.tensor(entry["outputs"])
    if (
        actual.shape != expected.shape
        or not (actual - expected).abs().max() <= _OUTPUT_TOLERANCE * expected.abs().max()
    ):
        raise create_error("the network's outputs changed")
    return network


def check_weights_writable(directory: Path, specs: Iterable[ModelSpec], data: TrainingData) -> None:
    """Raise `BadInput` if `save_weights` would replace a user's file, or weights for other data."""
    specs = list(specs)
    check_writable(directory, [LOCK_FILE, *map(_get_file_name, specs)], _list_owned_names(directory))
    lock, names_by_file = _read_lock(directory), dict[str, str]()
    for name in [*lock, *map(_get_weights_name, specs)]:
        if (other_name := names_by_file.setdefault(_format_file_name(name).lower(), name)) != name:
            raise BadInput(f"'{name}' and '{other_name}' would both be saved as {_format_file_name(name)}. Rename one.")
    for name in lock.keys() & map(_get_weights_name, specs):
        if lock[name]["data"] != data.identity:
            raise BadInput(f"{directory} has weights of {name} for other data. Choose another directory.")


def save_weights(directory: Path, networks: Iterable[tuple[ModelSpec, nn.Module]], data: TrainingData) -> None:
    """Write each network as safetensors, and update the lock file."""
    with open_transaction(directory, _list_owned_names) as transaction:
        lock = _read_lock(directory)
        for spec, network in networks:
            description = _describe_training(spec, data)
            # One key only: safetensors writes several in an arbitrary order, which would change the hash.
            content = tensor_bytes(network.state_dict(), {"rejectbench_version": str(WEIGHTS_FORMAT)})
            transaction.write_file(_get_file_name(spec), content)
            outputs = [float(f"{value:.6g}") for value in _compute_probe_outputs(network, data).tolist()]
            lock[_get_weights_name(spec)] = description | {"sha256": compute_sha256(content), "outputs": outputs}
        entries = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(lock.items()))
        text = f'{{"tool": "rejectbench", "format": {WEIGHTS_FORMAT}, "weights": {{\n{entries}\n}}}}\n'
        transaction.write_file(LOCK_FILE, text.encode())


def _describe_training(spec: ModelSpec, data: TrainingData) -> dict[str, Any]:
    # Values only, so that renaming a parameter invalidates nothing.
    keywords = [value for part in (spec.network, spec.loss) for value in getattr(part, "keywords", {}).values()]
    return {
        "data": data.identity,
        "version": spec.version,
        "training_version": TRAINING_VERSION,
        "recipe": dataclasses.asdict(spec.recipe),
        "settings": [value for value in keywords if value is None or isinstance(value, int | float | str)],
    }


def _format_change(value: Any, other: Any) -> str:
    return str(
        {key: item for key, item in value.items() if other.get(key) != item} if isinstance(value, dict) else value
    )


def _compute_probe_outputs(network: nn.Module, data: TrainingData) -> Tensor:
    with fork_seeded_rng(0):
        return Classifier(network).read_batched(create_probe_inputs(2, data.shape)).scores[:, :10].flatten().float()


def _get_weights_name(spec: ModelSpec) -> str:
    return spec.weights_name or spec.name


def _get_file_name(spec: ModelSpec) -> str:
    return _format_file_name(_get_weights_name(spec))


def _format_file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name) + ".safetensors"


def _read_lock(directory: Path) -> dict[str, dict[str, Any]]:
    """Return the entries by name; there are none if `directory` has no lock file of ours."""
    path = get_committed_path(directory, LOCK_FILE)
    content = path.read_bytes() if path.is_file() else b""
    if b'"tool": "rejectbench"' not in content:
        return {}
    try:
        lock = json.loads(content)
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from error
    if lock["format"] > WEIGHTS_FORMAT:
        raise BadInput(f"{path} has format {lock['format']}, from a newer rejectbench. Upgrade to read it.")
    return lock["weights"]


def _list_owned_names(directory: Path) -> set[str]:
    lock = _read_lock(directory)
    names = {path.name for path in directory.glob("*.safetensors") if _has_our_metadata(path)}
    # A damaged pretrained file has no readable metadata, and training must be able to replace it.
    names |= set(map(_format_file_name, lock)) if directory.resolve() == PRETRAINED_DIRECTORY else set()
    return names | ({LOCK_FILE} if lock else set())


def _has_our_metadata(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            keys = (file.metadata() or {}).keys()
    except (OSError, SafetensorError):
        return False
    return "rejectbench_version" in keys or keys == {"format", "version", "recipe"}
