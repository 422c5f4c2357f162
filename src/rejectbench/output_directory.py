"""The writer of every output directory. It replaces all of its files or none, and never touches a user's file.

New files are written to a staging directory. Renaming that directory is the commit; its files are then moved into
place. If that is interrupted, readers find them through `get_committed_path`, and the next writer moves the rest.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from rejectbench.errors import BadInput

_LOCK, _STAGING, _COMMITTED = ".rejectbench-lock", ".rejectbench-staging", ".rejectbench-committed"
_DELETED_NAMES = ".deleted.json"


def check_writable(directory: Path, names: Iterable[str] = (), owned_names: Collection[str] = ()) -> None:
    """Raise `BadInput` unless `names` can be written without replacing a file that isn't in `owned_names`."""
    for name in ("", *names):
        path = directory / name
        nearest = next(parent for parent in (path, *path.absolute().parents) if parent.exists())
        if name and nearest == path:
            if name not in owned_names or path.is_dir():
                raise BadInput(f"{path} exists, and rejectbench didn't write it. Move it, or choose another directory.")
        elif not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise BadInput(f"Can't write to {directory}: {nearest} is not a writable directory.")


def get_committed_path(directory: Path, name: str) -> Path:
    """Return the path of the latest committed version of the file `name`."""
    pending_path = directory / _COMMITTED / name
    return pending_path if pending_path.is_file() else directory / name


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Transaction:
    """owned_names: the files that an earlier transaction wrote. Only those may be replaced or deleted."""

    def __init__(self, directory: Path, owned_names: Collection[str]) -> None:
        self.directory, self.owned_names = directory, owned_names
        self.sha256: dict[str, str] = {}  # of each file written so far
        self.deleted_names: list[str] = []

    def write_file(self, name: str, content: bytes) -> None:
        check_writable(self.directory, [name], self.owned_names)
        path = self.directory / _STAGING / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self.sha256[name] = compute_sha256(content)

    def delete_other_files(self, kept_names: Collection[str] = ()) -> None:
        """Delete the owned files that this transaction hasn't written, except `kept_names`."""
        self.deleted_names = sorted(set(self.owned_names) - set(self.sha256) - set(kept_names))


@contextmanager
def open_transaction(directory: Path, list_owned_names: Callable[[Path], Collection[str]]) -> Iterator[Transaction]:
    """Wait for other writers of `directory`, and commit the transaction unless the block raises."""
    check_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    staging = directory / _STAGING
    with FileLock(directory / _LOCK):
        _finish_commit(directory)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            transaction = Transaction(directory, list_owned_names(directory))
            yield transaction
            (staging / _DELETED_NAMES).write_text(json.dumps(transaction.deleted_names))
            staging.rename(directory / _COMMITTED)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _finish_commit(directory)


def _finish_commit(directory: Path) -> None:
    committed = directory / _COMMITTED
    if (deletion_list := committed / _DELETED_NAMES).is_file():
        for path in (directory / name for name in json.loads(deletion_list.read_text())):
            if path.resolve().is_relative_to(directory.resolve()) and path.is_file():
                path.unlink()
        deletion_list.unlink()
    for source in [path for path in committed.rglob("*") if path.is_file()]:
        destination = directory / source.relative_to(committed)
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.replace(destination)
    shutil.rmtree(committed, ignore_errors=True)
