"""Workers, a cluster, and runs that are cut short."""

import errno
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import csv_files

from rejectbench import storage

RUN = "run --data tiny.npz --models own.py:build mine.py:plain --attacks audit fgsm --eps 0.015 --samples 12"


@pytest.fixture
def expected(project, cli, monkeypatch):
    """The tables from one process. own.py has a class of its own, from a neighbour, which workers can't import."""
    Path("layers.py").write_text(
        "from torch import nn\nclass Doubled(nn.Module):\n    def forward(self, x): return 2 * x\n"
    )
    Path("own.py").write_text(
        "import layers, mine, torch\ndef build(): return torch.nn.Sequential(mine.plain(), layers.Doubled())\n"
    )
    assert cli(f"{RUN} --workers 1 --out expected").status == 0
    monkeypatch.setenv("REJECTBENCH_CACHE", str(project / "second-cache"))
    return csv_files("expected")


def test_two_workers_give_the_same_records_even_if_one_is_killed(expected, cli):
    Path("fatal.py").write_text(
        "import os, pathlib, rejectbench\n"
        "def attack(model, x, goal):\n"
        "    if not pathlib.Path('died').exists():\n"
        "        pathlib.Path('died').touch(), os.kill(os.getpid(), 9)\n"
        "    return x\n"
        "rejectbench.register_attack('fatal', attack)\n"
    )
    assert cli(f"{RUN} --workers 2 --plugin fatal.py --attacks fatal --out killed").status == 0
    assert Path("died").exists() and "to run" not in cli(f"{RUN} --dry-run").out
    assert cli(f"{RUN} --out out").status == 0 and csv_files("out") == expected


def test_crashed_worker_names_its_signal(project, cli):
    Path("crash.py").write_text(
        "import os, resource, rejectbench\n"
        "def crash(*arguments):\n    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n    os.abort()\n"
        "rejectbench.register_attack('crash', crash)\n"
    )
    result = cli("run --data tiny.npz --models mine.py:plain --plugin crash.py --attacks crash --workers 2")
    assert result.status == 2 and "SIGABRT" in result.err and "memory" not in result.err


def test_a_cluster_with_no_shared_disk_gives_the_same_records(expected, cli, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, dask, local = (
        f"tcp://127.0.0.1:{port}",
        [sys.executable, "-m", "dask"],
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    elsewhere = {"cwd": tmp_path / "elsewhere", "env": os.environ | {"REJECTBENCH_CACHE": str(tmp_path / "unused")}}
    elsewhere["cwd"].mkdir()
    commands = [
        [*dask, "scheduler", "--port", str(port), *local],
        *[[*dask, "worker", address, "--nthreads", "1", "--no-nanny", *local]] * 2,
    ]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL, **elsewhere) for command in commands]
    monkeypatch.setattr("rejectbench.bench.harness.workers.Site", None)  # no job may run in this process
    try:
        finished = cli(f"{RUN} --cluster {address} --out out")
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert finished.status == 0, finished.err
    assert csv_files("out") == expected


def test_ctrl_c_and_two_runs_on_one_cache(expected):
    def start(out):
        command = [sys.executable, "-m", "rejectbench", *RUN.split(), "--out", out]
        # Tests that a shell runs in the background would pass on its order to ignore Ctrl-C.
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen)

    stopped, other = start("stopped"), start("other")
    while len(list(Path("second-cache/jobs").glob("[!.]*"))) < 3 and stopped.poll() is None:
        time.sleep(0.01)
    stopped.send_signal(signal.SIGINT)
    assert "Traceback" not in stopped.communicate(timeout=120)[1] and stopped.returncode in (130, -signal.SIGINT)
    assert other.wait(timeout=120) == 0 and csv_files("other") == expected


def test_a_damaged_cache_is_a_miss(expected, cli, monkeypatch):
    monkeypatch.setenv("REJECTBENCH_CACHE", ".cache")
    for number, path in enumerate(sorted(Path(".cache/jobs").iterdir())):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content if number % 2 else content[:40])
    assert cli(f"{RUN} --out out").status == 0 and csv_files("out") == expected


def test_a_full_disk_leaves_no_wrong_table(expected, cli, monkeypatch):
    write = Path.write_bytes

    def full_under(folder):
        def write_bytes(path, content):
            if folder in path.parts:
                write(path, content[:10])
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(path, content)

        monkeypatch.setattr(Path, "write_bytes", write_bytes)

    full_under("second-cache")
    finished = cli(f"{RUN} --out out")
    assert finished.status == 0 and "won't resume" in finished.err and csv_files("out") == expected
    assert not list(storage.cache_folder().rglob("*.partial"))
    full_under("figures")
    assert "No space left" in cli(f"{RUN} --seed 1 --eps 0.02 --out out").err
    assert csv_files("out") == expected and cli("compare expected out").status == 0
