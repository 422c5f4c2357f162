"""Files that are either whole or absent, and the cache that holds them."""

import contextlib
import hashlib
import io
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor


def cache_folder() -> Path:
    chosen = os.environ.get("REJECTBENCH_CACHE")
    return Path(chosen).expanduser() if chosen else Path(torch.hub.get_dir()).parent / "rejectbench"


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)


class Cache:
    """Tensors and plain values by key. Each file starts with a checksum, so a damaged one is a miss."""

    def __init__(self, namespace: str) -> None:
        self.folder = cache_folder() / namespace

    def put(self, key: str, value: object) -> OSError | None:
        """Return the error if the file can't be written: no work should stop for lack of a cache."""
        buffer = io.BytesIO()
        torch.save(value, buffer)
        content = buffer.getvalue()
        try:
            write_atomically(self.folder / key, _checksum(key, content) + content)
        except OSError as error:
            return error
        return None

    def get(self, key: str) -> dict | None:
        try:
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:32], stored[32:]
        if checksum != _checksum(key, content):
            return None
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    def discard(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / key).unlink()


def _checksum(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()
