"""Recording the tensor operations that a function runs.

The operations and their constants determine the function's behavior wherever its code and settings came from, unless
Python code can branch on a tensor's values or on a random number. A trace in which it can is marked incomplete.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from rejectbench.hashing import compute_hash
from rejectbench.models.seeding import get_python_rng_state

# These return no tensor, and reveal nothing about a tensor's values.
_METADATA_OPERATIONS = {
    "__get__", "__set__", "__len__", "__setitem__", "__hash__", "dim", "ndimension", "size", "numel", "nelement",
    "stride", "element_size", "is_contiguous", "is_floating_point", "is_complex", "get_device", "type", "result_type",
}  # fmt: skip
# The shapes of these operations' outputs depend on their inputs' values.
_DYNAMIC_SHAPE_OPERATIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_SCALAR_TYPES = (bool, int, float, complex, str, np.generic, torch.dtype, torch.layout, torch.memory_format)


class Trace(TorchFunctionMode):
    """operations: each call's name, arguments and results. constants: the tensors that no recorded call produced."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.operations: list[str] = []
        self.constants: list[Tensor] = []
        self.is_complete = True
        self.has_custom_gradients = False
        # Each tensor is kept, so that its id isn't reused.
        self._tensors = {id(tensor): (index, tensor) for index, tensor in enumerate(inputs)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = list(_flatten_arguments((args, kwargs or {})))
        described_arguments = [self._describe_argument(argument) for argument in arguments]
        output = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", type(func).__name__)
        results = [value for value in _flatten_arguments(output) if isinstance(value, Tensor)]
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        reveals_values = bool(tensors) and not results and name not in _METADATA_OPERATIONS
        self.is_complete &= not reveals_values and not _has_dynamic_shape(name, tensors)
        self.has_custom_gradients |= any(isinstance(tensor.grad_fn, BackwardCFunction) for tensor in tensors)
        described_results = [f"{self._register_tensor(result)}{result.dtype}{list(result.shape)}" for result in results]
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else ""
        self.operations.append(f"{name}{attribute}{described_arguments}{described_results}")
        return output

    def record_output(self, output: object) -> None:
        self.operations.append(str([self._describe_argument(value) for value in _flatten_arguments(output)]))

    def matches_trace(self, other: "Trace") -> bool:
        return self.operations == other.operations and all(map(_are_equal, self.constants, other.constants))

    def compute_hash(self) -> str:
        return compute_hash(self.operations, self.constants)

    def _register_tensor(self, tensor: Tensor) -> int:
        return self._tensors.setdefault(id(tensor), (len(self._tensors), tensor))[0]

    def _describe_argument(self, value: object) -> str:
        if isinstance(value, Tensor):
            if id(value) not in self._tensors:
                # Parameters are too large to copy. Any other tensor may be changed in place later.
                self.constants.append(value if isinstance(value, nn.Parameter) else value.detach().clone())
                self.is_complete &= type(value) in (Tensor, nn.Parameter) and not value.is_quantized
            return f"%{self._register_tensor(value)}"
        if isinstance(value, np.ndarray):
            return compute_hash(str(value.dtype), value.shape, value.tobytes())
        if isinstance(value, torch.Generator):
            return compute_hash(value.get_state())
        if isinstance(value, torch.device):
            return "device"
        if value is None or value is ... or isinstance(value, _SCALAR_TYPES):
            return repr(value)
        self.is_complete = False
        return type(value).__name__


def record_trace(function: Callable[..., object], *inputs: Tensor) -> Trace:
    trace, rng_state = Trace(inputs), get_python_rng_state()
    with disable_compilation(), trace:
        output = function(*inputs)
    trace.record_output(output)
    trace.is_complete &= get_python_rng_state() == rng_state  # another draw could take another branch
    return trace


def record_verified_trace(function: Callable[[Tensor], object], x: Tensor, module: nn.Module) -> Trace:
    """Trace `function`, which runs `module`, on two different inputs.

    Code that the trace can't see, such as TorchScript or a private generator, yields constants that differ.
    """
    trace, other = record_trace(function, x.clone()), record_trace(function, 1 - x)
    has_script = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    trace.is_complete &= other.is_complete and trace.matches_trace(other) and not has_script
    return trace


def disable_compilation() -> AbstractContextManager:
    """Run compiled models eagerly, so that hooks and a `TorchFunctionMode` see their operations."""
    # Importing the compiler takes seconds, and without it nothing can be compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _flatten_arguments(value: object) -> Iterator[object]:
    if isinstance(value, slice):
        value = ("slice", value.start, value.stop, value.step)
    if isinstance(value, tuple | list | Mapping):
        yield f"{len(value)} items"
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _flatten_arguments(item)
    else:
        yield value


def _has_dynamic_shape(name: str, tensors: list[Tensor]) -> bool:
    is_masked = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return is_masked or name in _DYNAMIC_SHAPE_OPERATIONS or (name == "where" and len(tensors) == 1)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or compute_hash(first) == compute_hash(second)
