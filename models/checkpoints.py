"""Loading users' checkpoints, without ever running code from them."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rejectbench.errors import BadInput, one_line
from rejectbench.models.legacy_checkpoints import is_legacy_checkpoint, read_legacy_checkpoint

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")  # DataParallel, torch.compile, Lightning
_MAX_NESTING_DEPTH = 8  # a pickled dict can contain itself


def load_weights[Network: nn.Module](network: Network, path: str | Path) -> Network:
    """Load a safetensors or torch.save file into `network`. Every key must match."""
    path = Path(path).expanduser()
    state = read_checkpoint(path)
    for _ in range(_MAX_NESTING_DEPTH):
        if isinstance(state, Mapping):
            state = next((state[key] for key in _STATE_DICT_KEYS if isinstance(state.get(key), Mapping)), state)
    has_text_keys = isinstance(state, Mapping) and all(isinstance(key, str) for key in state)
    if not has_text_keys or not any(isinstance(value, Tensor) for value in state.values()):
        raise BadInput(f"{path} holds no state dict, at the top or under one of {', '.join(_STATE_DICT_KEYS)}.")
    while state.keys() != network.state_dict().keys() and (prefix := _find_shared_prefix(state)):
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        network.load_state_dict(state)
    except (RuntimeError, AttributeError, TypeError) as error:
        raise BadInput(f"{path} doesn't fit the network. {one_line(error)}") from error
    return network


def read_checkpoint(path: Path) -> Any:
    """Return the tensors and plain containers in a safetensors file, or in a torch.save file of any version."""
    if not path.is_file():
        raise BadInput(f"No such checkpoint: {path}")
    with path.open("rb") as file:
        header = file.read(32)
    try:
        if is_legacy_checkpoint(header):
            return read_legacy_checkpoint(path.read_bytes())
        if header[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if not zipfile.is_zipfile(path):
            raise ValueError("it is neither a safetensors file nor a complete torch.save file")
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise BadInput(f"it contains {min(names)}, which is neither a tensor nor a plain container")
        return torch.load(path, map_location="cpu", weights_only=True)
    except BadInput as error:
        raise BadInput(f"{path} can't be loaded safely: {error}. Save model.state_dict() instead.") from error
    except Exception as error:
        raise BadInput(f"{path} is not a readable checkpoint. {one_line(error)}") from error


def _find_shared_prefix(state: Mapping[str, Tensor]) -> str | None:
    return next((prefix for prefix in _WRAPPER_PREFIXES if all(key.startswith(prefix) for key in state)), None)
