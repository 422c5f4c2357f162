"""Installs the committed package from a wheel and from a git URL, and runs it beside a user's own models.py."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
USERS_MODELS = """\
from torch import nn

def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
"""
TABLES = ("leaderboard", "targeted", "untargeted", "rubbish", "forced_rejection", "accuracy", "transfer")


def output_of(*command: object, cwd: Path = ROOT, **environment: str) -> str:
    arguments = list(map(str, command))
    return subprocess.run(
        arguments, cwd=cwd, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def pip(*arguments: object) -> None:
    output_of(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps")


def check_files(names: set[str]) -> None:
    """An unlisted subpackage or data file works in an editable install, and is missing for everyone else."""
    tracked = output_of("git", "ls-files", "attacks", "bench", "models", "src/rejectbench").splitlines()
    wanted = {f"rejectbench/{name.removeprefix('src/rejectbench/')}" for name in tracked if (ROOT / name).is_file()}
    shipped = {name for name in names if ".dist-info/" not in name}
    if shipped != wanted:
        sys.exit(f"The wheel lacks {sorted(wanted - shipped)} and has extra {sorted(shipped - wanted)}")


def check_run(site: Path, folder: Path) -> None:
    folder.mkdir()
    (folder / "models.py").write_text(USERS_MODELS)
    (folder / "mine.py").write_text("import models\n\ndef build():\n    return models.network()\n")
    environment = {"PYTHONPATH": str(site), "REJECTBENCH_CACHE": str(folder / "cache")}
    where = output_of(
        sys.executable, "-c", "import rejectbench.bench as b; print(b.__file__)", cwd=folder, **environment
    )
    assert Path(where.strip()).is_relative_to(site), where
    models = ("--models", "mine.py:build", "rbf-ml@98")
    output_of(site / "bin" / "rejectbench", "run", *models, "--samples", 2, "--eps", 0.3, cwd=folder, **environment)
    assert not (folder / "cache" / "weights").exists(), "the shipped weights weren't used"
    for table in TABLES:
        assert "rbf-ml@98" in (folder / "rejectbench-out" / f"{table}.csv").read_text(), table


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        output_of("git", "clone", "--quiet", ROOT, scratch / "clone")
        pip("wheel", scratch / "clone", "--wheel-dir", scratch)
        (wheel,) = scratch.glob("*.whl")
        check_files(set(zipfile.ZipFile(wheel).namelist()))
        for kind, source in (("wheel", wheel), ("git", f"git+{ROOT.as_uri()}")):
            pip("install", source, "--target", scratch / kind)
            check_run(scratch / kind, scratch / f"{kind}-user")
    print("The package installs and runs from a wheel and from git.")


if __name__ == "__main__":
    main()
