"""Numeric precision, and the process-wide torch settings that affect it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch


def bfloat16_is_faster(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


@contextmanager
def use_standard_settings() -> Iterator[None]:
    """Override the caller's torch settings: float32 without TF32 or autocast, the CPU as default, and gradients on."""
    with ExitStack() as stack:
        contexts: list[Any] = [
            use_default_dtype(torch.float32),
            _disable_reduced_precision(),
            torch.inference_mode(False),
        ]
        contexts += [torch.enable_grad(), torch.autograd.set_detect_anomaly(False)]
        contexts += [torch.autocast(device_type, enabled=False) for device_type in ("cpu", "cuda")]
        contexts += [_use_cpu_by_default()]
        for context in contexts:
            stack.enter_context(context)
        yield


@contextmanager
def _use_cpu_by_default() -> Iterator[None]:
    # An explicit default device slows every torch call down, so there is one only where the caller had another.
    is_cpu = torch.get_default_device().type == "cpu"
    try:
        with nullcontext() if is_cpu else torch.device("cpu"):
            yield
    finally:
        if is_cpu and torch.get_default_device().type != "cpu":
            torch.set_default_device(None)


@contextmanager
def _disable_reduced_precision() -> Iterator[None]:
    """cuDNN convolutions use TF32 by default, whose error of 1e-4 is far above the attacks' tolerance."""
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    previous = {
        operation: operation.fp32_precision for operation in (*operations, backends.cudnn.conv, backends.cudnn.rnn)
    }
    # `torch.backends.cudnn.flags`, which models call, raises if cuDNN's precision is set per operation.
    backends.cudnn.allow_tf32 = False
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = previous[backends.cudnn.conv] == "tf32"
        for operation, precision in previous.items():
            operation.fp32_precision = precision
