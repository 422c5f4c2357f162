"""Each command's time and peak memory, start-up and report included, on a small job and on ten times that job."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = """\
import torch
from rejectbench import load
def variant(seed):
    model = load('rbf-ml@98')
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.001 * torch.randn_like(weight)
    return model
""" + "".join(f"def m{seed}(): return variant({seed})\n" for seed in range(20))
RUN = "run --workers 1 --evidence --attacks audit --eps 0.2 --models"
STEPS = (
    ("--help", "--help"),
    ("list", "list"),
    ("check", "check rbf-ml@98"),
    ("train, weights stored", "train rbf-ml"),
    ("run, 1,000 inputs", f"{RUN} rbf-ml@98 --samples 1000 --out small"),
    ("run, 10,000 inputs", f"{RUN} rbf-ml@98 --samples 10000 --out large"),
    ("run, 10,000 inputs, cached", f"{RUN} rbf-ml@98 --samples 10000 --out large"),
    ("run, 2 models", f"{RUN} mine.py:m0 mine.py:m1 --samples 50 --out two"),
    (
        "run, 20 models",
        f"{RUN} {' '.join(f'mine.py:m{seed}' for seed in range(20))} --samples 50 --seed 1 --out twenty",
    ),
    *(
        (f"{command}, {inputs} inputs", f"{command} {folder} {folder if command == 'compare' else ''}")
        for command in ("verify", "report", "compare")
        for inputs, folder in (("1,000", "small"), ("10,000", "large"))
    ),
)
EVALUATE = "import rejectbench; rejectbench.evaluate('rbf-ml@98', eps=0.2, samples={}, cache=False)"


def measure(title: str, arguments: list[str], folder: str) -> None:
    start, environment = time.perf_counter(), os.environ | {"REJECTBENCH_CACHE": f"{folder}/cache"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, title
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{title:30}{wall:7.1f} s {cpu:7.1f} s of CPU {usage.ru_maxrss / 1024:6.0f} MB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mine.py").write_text(MODELS)
        for title, line in STEPS:
            measure(title, ["-m", "rejectbench", *line.split()], folder)
        for samples in (100, 1000):
            measure(f"evaluate, {samples:,} inputs", ["-c", EVALUATE.format(samples)], folder)


if __name__ == "__main__":
    main()
