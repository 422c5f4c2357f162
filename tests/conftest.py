import os
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import linear_problem
from hypothesis import settings

from rejectbench.bench import user_code
from rejectbench.bench.cli import main
from rejectbench.bench.data.named import named_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.pop("REJECTBENCH_DEBUG", None)
# The models are tiny, and threads that outnumber the free cores slow torch down many times.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test gets its own folder and cache, and leaves no registered names or imported files behind."""
    from rejectbench.attacks.base import ATTACKS
    from rejectbench.models.spec import MODELS

    monkeypatch.setenv("REJECTBENCH_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for registry in (MODELS, ATTACKS):
        registry.names()
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    torch.manual_seed(0)
    before = set(sys.modules)
    yield
    user_code.unload_user_modules()
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, as if in a new one."""
    from rejectbench.attacks.base import ATTACKS
    from rejectbench.models.spec import MODELS

    def run(line):
        before = [(registry, dict(registry._entries)) for registry in (MODELS, ATTACKS)]
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(line.split() if isinstance(line, str) else line)
        user_code.unload_user_modules()
        for registry, entries in before:
            registry._entries = entries
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def mnist():
    return named_dataset("mnist")


@pytest.fixture
def problem():
    return linear_problem()


@pytest.fixture
def project(tmp_path, problem):
    """A user's folder: tiny.npz, and mine.py, whose factories build the network that labelled it."""
    network, x, y = problem
    np.savez("tiny.npz", x=x.numpy(), y=y.numpy())
    torch.save(network.state_dict(), "weights.pt")
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "from rejectbench import Classifier, load_weights\n\n"
        "THRESHOLD = 0.5\n\n"
        "def plain():\n"
        "    return load_weights(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), 'weights.pt')\n\n"
        "def build():\n"
        "    return Classifier(plain(), threshold=THRESHOLD)\n"
    )
    return tmp_path
