"""The global random number generators of torch, NumPy and Python."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rejectbench.hashing import compute_hash


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed every global generator, and restore the caller's states afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def compute_rng_hash(device: torch.device) -> str:
    """Return a value that changes whenever a global generator is used."""
    gpu_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return compute_hash(torch.get_rng_state(), gpu_state, get_python_rng_state())


def get_python_rng_state() -> bytes:
    """Return the state of the generators outside torch: NumPy's and Python's."""
    return pickle.dumps((np.random.get_state(), random.getstate()))
