"""The conversion of users' inputs and labels, which every entry point shares."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rejectbench.errors import BadInput

LAYOUTS = ("NCHW", "NHWC")
MAX_BYTES = 4 * 2**30  # of one split in memory
_CHANNEL_COUNTS = (1, 3, 4)
_RANGE_TOLERANCE = 1e-5
_CHUNK_ELEMENTS = 2**22  # temporary copies are made chunk by chunk, so that the peak stays near the data's size


def to_float_inputs(inputs: Tensor) -> Tensor:
    """Return converted inputs as float32 in [0, 1]. They stay uint8 until they are used, at a quarter of the memory."""
    return inputs.float() / 255 if inputs.dtype == torch.uint8 else inputs.float()


def check_size(byte_count: int, source: str) -> None:
    if byte_count > MAX_BYTES:
        raise BadInput(
            f"{source} would take {byte_count / 2**30:.1f} GiB of memory; the limit is {MAX_BYTES / 2**30:.0f} GiB. "
            "Use fewer or smaller inputs."
        )


def validate_layout(layout: str | None, source: str = "layout") -> str | None:
    if layout is not None and str(layout).upper() not in LAYOUTS:
        raise BadInput(f"{source} must be NCHW or NHWC, got '{layout}'.")
    return layout and layout.upper()


def convert_inputs(inputs: Any, source: str, layout: str | None = None, default_layout: str | None = None) -> Tensor:
    """Return `inputs` as uint8, or as float32 in [0, 1], with the channels of images first.

    layout: the layout of 4-D inputs. None infers it from the shape. "NCHW" also keeps 3-D inputs as they are.
    default_layout: the layout to assume where the shape doesn't determine it.
    """
    x = to_tensor(inputs, source)
    if x.dim() < 2 or not x.numel():
        raise BadInput(f"{source}: the inputs have shape {list(x.shape)}; expected one input or more, as [N, ...].")
    return _convert_values(_move_channels_first(x, source, layout, default_layout), source)


def convert_labels(labels: Any, input_count: int, source: str) -> Tensor:
    """Return class indices, from labels that are flat, in a column, or one-hot."""
    labels = to_tensor(labels, source).cpu().double()
    if labels.dim() == 2 and labels.shape[1] > 1:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(dim=1) == 1).all()):
            raise BadInput(f"{source}: labels of shape {list(labels.shape)} aren't one-hot. Give one class per input.")
        labels = labels.argmax(dim=1)
    if labels.dim() == 0 or labels.numel() != len(labels):
        raise BadInput(f"{source}: the labels have shape {list(labels.shape)}; expected one per input.")
    if not (labels.isfinite() & (labels >= 0) & (labels == labels.round())).all():
        raise BadInput(f"{source}: labels must be whole numbers from 0.")
    if len(labels) != input_count:
        raise BadInput(f"{source}: there are {input_count} inputs but {len(labels)} labels.")
    return labels.flatten().long()


def to_tensor(array: Any, source: str) -> Tensor:
    """Return a tensor that shares the memory of `array` where it can."""
    if isinstance(array, Tensor):
        return array.detach()
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise BadInput(f"{source}: the inputs differ in size. Resize them to one.") from error
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{source}: expected numbers, not {array.dtype}. Labels are class indices from 0.")
    check_size(array.nbytes, source)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _convert_values(x: Tensor, source: str) -> Tensor:
    chunks = [x] if x.dtype in (torch.uint8, torch.float32) else (chunk for _, chunk in _iterate_chunks(x))
    extremes = torch.tensor(
        [(float(chunk.min()), float(chunk.max())) for chunk in chunks], dtype=torch.float64, device="cpu"
    )
    if not extremes.isfinite().all():
        raise BadInput(f"{source}: the inputs contain NaN or infinity.")
    low, high = float(extremes.min()), float(extremes.max())
    if low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE:
        dtype, scale = (torch.float32, 1) if x.is_floating_point() else (torch.uint8, 255)
    elif low >= 0 and _get_min_byte_maximum(x) <= high <= 255 and _has_whole_numbers(x):
        dtype, scale = torch.uint8, 1
    else:
        raise BadInput(f"{source}: the inputs range from {low:.4g} to {high:.4g}. {_describe_range_error(low, high)}")
    check_size(x.numel() * dtype.itemsize, source)
    max_value = 255 if dtype == torch.uint8 else 1
    if x.dtype == dtype and scale == 1 and low >= 0 and high <= max_value:
        return x.contiguous()
    converted = torch.empty(x.shape, dtype=dtype, device=x.device)
    for rows, chunk in _iterate_chunks(x):
        converted[rows] = (chunk * scale).clamp(0, max_value)
    return converted


def _has_whole_numbers(x: Tensor) -> bool:
    return not x.is_floating_point() or all(torch.equal(chunk, chunk.round()) for _, chunk in _iterate_chunks(x))


def _get_min_byte_maximum(x: Tensor) -> int:
    """Return the value that whole numbers must reach to be taken for bytes. Counts, or 4-bit pixels, stay below it."""
    is_image, is_uint8 = x.dim() > 2, x.dtype == torch.uint8
    return 0 if is_image and is_uint8 else 128 if is_image or is_uint8 else 255


def _describe_range_error(low: float, high: float) -> str:
    if low < 0:
        return (
            "Give pixels in [0,1], and declare any normalization on the model: Classifier(network, mean=..., std=...)."
        )
    return "Their scale is unknown: divide them by their largest possible value, such as 255, to give values in [0,1]."


def _iterate_chunks(x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    row_count = max(1, _CHUNK_ELEMENTS // x[0].numel())
    for start in range(0, len(x), row_count):
        rows = slice(start, start + row_count)
        yield rows, x[rows] if x.dtype == torch.float64 else x[rows].float()


def _move_channels_first(x: Tensor, source: str, layout: str | None, default_layout: str | None) -> Tensor:
    if x.dim() == 3 and layout != "NCHW":
        return x[:, None]
    if x.dim() != 4:
        return x
    if layout is None:
        fits_first, fits_last = x.shape[1] in _CHANNEL_COUNTS, x.shape[3] in _CHANNEL_COUNTS
        if fits_first and fits_last and default_layout is None and x.shape[1:] not in ((3, 1, 1), (1, 1, 1)):
            raise BadInput(
                f"{source}: shape {list(x.shape)} could be NCHW or NHWC. "
                "Give --layout, or in an .npz or a factory's dict add layout='NCHW' or layout='NHWC'."
            )
        layout = default_layout if fits_first == fits_last else "NHWC" if fits_last else "NCHW"
    return x.permute(0, 3, 1, 2) if layout == "NHWC" else x
