"""A restricted reader for files that `torch.save` wrote before torch 1.6, which `torch.load` can't read safely.

Such a file has five pickles (magic number, protocol version, system description, content, storage keys), and then
each storage as an eight-byte element count and its raw little-endian elements.
"""

import io
import math
import pickle
import pickletools
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor

from rejectbench.errors import BadInput

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def is_legacy_checkpoint(header: bytes) -> bool:
    """header: the first 32 bytes of the file."""
    return header.startswith(pickle.PROTO) and _MAGIC_NUMBER.to_bytes(10, "little") in header


def read_legacy_checkpoint(content: bytes) -> object:
    """Return the saved tensors and plain containers. Raises `BadInput` for a pickle that refers to anything else."""
    stream, storages = io.BytesIO(content), dict[str, Tensor]()
    *_, saved, storage_keys = (_RestrictedUnpickler(stream, len(content), storages).load() for _ in range(5))
    if sorted(storage_keys) != sorted(storages):
        raise ValueError("the list of storages differs from the storages that the tensors use")
    for key in storage_keys:
        storage = storages[key]
        element_count, elements = int.from_bytes(stream.read(8), "little"), stream.read(storage.nbytes)
        if element_count != len(storage) or len(elements) != storage.nbytes:
            raise ValueError(f"storage {key} doesn't have the declared {len(storage)} elements")
        storage.view(torch.uint8).numpy()[:] = memoryview(elements)
    return saved


class _RestrictedUnpickler(pickle.Unpickler):
    """Reads the next pickle of `stream`. storages: flat tensors by key, allocated here and filled by the caller."""

    def __init__(self, stream: io.BytesIO, file_size: int, storages: dict[str, Tensor]) -> None:
        start = stream.tell()
        # The unpickler allocates what a length or a memo index asks for; `genops` checks lengths against the data.
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name.endswith("PUT") and int(argument or 0) > file_size:
                raise ValueError(f"memo index {argument} exceeds the file size of {file_size} bytes")
        end = stream.tell()
        stream.seek(start)
        super().__init__(io.BytesIO(stream.read(end - start)), encoding="latin1")
        self._file_size, self._storages = file_size, storages
        self._unallocated_bytes = file_size

    def find_class(self, module: str, name: str) -> Any:
        # The functions are new objects, because a pickle can set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case ("builtins" | "__builtin__", "set") | ("torch", "Size") | ("collections", "Counter"):
                return lambda *arguments: {"set": set, "Size": tuple, "Counter": Counter}[name](*arguments)
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: self._build_tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise BadInput(f"it contains {module}.{name}, which is neither a tensor nor a plain container")

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _, element_count, view = pid
        if key not in self._storages:
            byte_count = element_count * dtype.itemsize
            if not 0 <= byte_count <= self._unallocated_bytes:
                raise ValueError(f"the storages exceed the file size of {self._file_size} bytes")
            self._unallocated_bytes -= byte_count
            # Unlike `torch.empty`, this storage can't be resized by the pickle.
            self._storages[key] = torch.frombuffer(bytearray(byte_count + dtype.itemsize), dtype=dtype)[:-1]
        storage = self._storages[key]
        return storage if view is None else storage.narrow(0, *view[1:])

    def _build_tensor(self, storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if offset < 0 or math.prod(shape) > self._file_size or (all(shape) and last_index >= len(storage)):
            raise ValueError(f"a tensor of shape {list(shape)} exceeds its storage of {len(storage)} elements")
        return storage.as_strided(shape, strides, int(storage.storage_offset()) + offset)
