"""Hashes of plain values and tensors. Stored results contain these hashes, so the encoding must not change."""

import hashlib
import uuid
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor


class TransientKey(str):
    """A key that is valid only in the current run. Results under it are never written to the cache."""


def create_transient_key() -> TransientKey:
    return TransientKey(uuid.uuid4().hex)


def compute_hash(*values: object) -> str:
    """Return a hash of scalars, tensors and containers of them. It is a `TransientKey` if `values` contain one."""
    digest, is_transient = hashlib.sha256(), False
    for value in _flatten_value(values):
        is_transient |= isinstance(value, TransientKey)
        for part in _encode_value(value):
            digest.update(part)
            digest.update(b"\0")
    return (TransientKey if is_transient else str)(digest.hexdigest()[:20])


_END_OF_CONTAINER = object()


def _flatten_value(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _flatten_value(item)
        yield _END_OF_CONTAINER
    else:
        yield value


def _encode_value(value: object) -> Iterator[bytes | memoryview]:
    if value is _END_OF_CONTAINER:
        yield b")"
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        flat = value.detach().cpu().to_dense().flatten().contiguous()
        yield flat.view(torch.uint8).numpy().data if flat.numel() and not flat.is_quantized else b""
    elif value is None or isinstance(value, str | bytes | int | float | PurePath | torch.dtype | np.generic):
        yield repr(value).encode()
    else:
        raise TypeError(f"Can't hash a {type(value).__name__}.")
