"""The clock, the machine options and the training that the scripts here share."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rejectbench import ModelSpec
from rejectbench.bench.data.dataset import Dataset
from rejectbench.bench.harness.runner import Runner
from rejectbench.bench.harness.workers import Workers, find_devices
from rejectbench.bench.harness.zoo import Zoo


def add_machine_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    return parser


def use_machine(options: argparse.Namespace) -> torch.device:
    torch.set_num_threads(options.threads)
    return torch.device(options.device)


def timed[Result](work: Callable[[], Result]) -> tuple[Result, float]:
    """On one CPU thread the clock is that thread's CPU time, which other programs don't add to."""
    on_gpu = torch.cuda.is_initialized()
    clock = time.thread_time if torch.get_num_threads() == 1 and not on_gpu else time.perf_counter
    start = clock()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    return result, clock() - start


def fastest_batch(work: Callable[..., object], *columns: Tensor) -> int:
    """The batch size at which `work(*columns)` takes the least time for each row, by the best of three tries."""
    options = (250, 1000, 10_000) if columns[0].is_cuda else (16, 32, 64, 128, 256, 512)

    def seconds_per_row(size: int) -> float:
        return min(timed(partial(work, *(column[:size] for column in columns)))[1] for _ in range(3)) / size

    return min(sorted({min(size, len(columns[0])) for size in options}), key=seconds_per_row)


def load_or_train(spec: ModelSpec, data: Dataset) -> nn.Module:
    """Return the network to measure, trained once and then cached."""
    with Runner(Workers(find_devices([]), 1)) as runner:
        return Zoo(data, runner).networks([spec])[0]
