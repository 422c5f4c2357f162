"""Checkpoints in the format from before torch 1.6."""

import contextlib
import io
import os
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rejectbench import BadInput, load_weights
from rejectbench.models.checkpoints import read_checkpoint


def create_network():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3)).eval()


def serialize_legacy(value):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def test_legacy_state_dict_loads():
    expected, x = create_network(), torch.rand(4, 1, 3, 3)
    state = {f"module.{key}": value for key, value in expected.state_dict().items()}
    Path("old.pth").write_bytes(
        serialize_legacy({"epoch": 3, "history": [0.5, None, {1}, torch.Size([2]), Counter([3])], "state_dict": state})
    )
    assert torch.equal(load_weights(create_network(), "old.pth")(x), expected(x))


def test_legacy_views_dtypes_and_parameters_round_trip():
    base = torch.arange(24.0).view(4, 6)
    expected = [base, base.T, base[1:, ::2], nn.Parameter(base + 1), torch.empty(0, 3), torch.tensor(7)]
    expected += [base.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.bool)]
    Path("old.pt").write_bytes(serialize_legacy(expected))
    torch.testing.assert_close(read_checkpoint(Path("old.pt")), [tensor.detach() for tensor in expected])


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize("use_zip", [False, True])
def test_pickled_code_is_refused_and_named(use_zip):
    torch.save({"weight": DirectoryCreator()}, "code.pt", _use_new_zipfile_serialization=use_zip)
    with pytest.raises(BadInput, match="mkdir, which is neither a tensor"):
        load_weights(create_network(), "code.pt")
    assert not Path("created").exists()


def test_storage_larger_than_file_is_refused():
    content = serialize_legacy(torch.zeros(77))
    declared, huge = pickle.BININT1 + bytes([77]), pickle.BININT + (2**31 - 1).to_bytes(4, "little")
    Path("huge.pt").write_bytes(content.replace(declared + pickle.NONE, huge + pickle.NONE))
    with pytest.raises(BadInput, match="exceed the file size"):
        read_checkpoint(Path("huge.pt"))


@settings(max_examples=400)
@given(st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4)), min_size=1, max_size=3))
def test_corrupted_file_loads_or_raises_bad_input(edits):
    content = bytearray(serialize_legacy(create_network().state_dict()))
    for position, inserted, deleted_count in edits:
        start = int(position * len(content))
        content[start : start + deleted_count] = inserted
    Path("corrupted.pt").write_bytes(content)
    network = create_network()
    with contextlib.suppress(BadInput):
        load_weights(network, "corrupted.pt")
    assert network(torch.rand(2, 1, 3, 3)).shape == (2, 3)


@given(st.floats(0, 0.999))
def test_truncated_file_is_refused(fraction):
    content = serialize_legacy(create_network().state_dict())
    Path("truncated.pt").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(BadInput, match="not a readable checkpoint"):
        load_weights(create_network(), "truncated.pt")
