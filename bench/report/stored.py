"""A run as it is stored: a manifest and per-example tables. Everything else is derived from these."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rejectbench.bench.report.encoding import ANSWER_COLUMNS, RECORD_COLUMNS, decode_frame, get_file_name
from rejectbench.bench.report.migration import migrate_manifest, migrate_records
from rejectbench.errors import BadInput, one_line
from rejectbench.output_directory import (
    Transaction,
    check_writable,
    compute_sha256,
    get_committed_path,
    open_transaction,
)
from rejectbench.storage import cache_folder

RESULTS_FORMAT = 2
MANIFEST = "manifest.json"
_OUTCOMES = ("fooled", "rejected", "resisted", "error")
_STORED_SUFFIXES = (".csv.gz", ".csv.bz2", ".safetensors")  # the other files are derived


@dataclass(frozen=True)
class Run:
    """frames: "records", "answers", "transfers", "controls", and one for each study."""

    manifest: dict[str, Any]
    frames: dict[str, pd.DataFrame]

    @property
    def records(self) -> pd.DataFrame:
        return self.frames["records"]

    @property
    def answers(self) -> pd.DataFrame:
        return self.frames["answers"]

    @property
    def has_studies(self) -> bool:
        """Whether it ran the whole benchmark on MNIST, with no job failing."""
        return "moons" in self.frames and not self.manifest["failed_jobs"]


def parse_run(manifest: dict[str, Any], read_file: Callable[[str], bytes]) -> Run:
    frames = {name: decode_frame(name, read_file(get_file_name(name))) for name in manifest["frames"]}
    if manifest["format"] == 1:
        manifest = migrate_manifest(manifest)
        frames["records"] = migrate_records(frames["records"], manifest["data"]["shape"])
    if missing := {*RECORD_COLUMNS} - {*frames["records"]} | {*ANSWER_COLUMNS} - {*frames["answers"]}:
        raise ValueError(f"the column {min(missing)} is missing")
    if not frames["records"].outcome.isin(_OUTCOMES).all():
        raise ValueError(f"an outcome is none of {', '.join(_OUTCOMES)}")
    return Run(manifest, frames)


def read_run(directory: Path, check_hashes: bool = True) -> Run:
    manifest = _read_manifest(directory)
    if manifest is None:
        raise BadInput(f"{directory} is not a rejectbench results folder: it has no readable {MANIFEST} of ours.")
    if not manifest.get("complete", True):  # format 1 was written in place
        raise BadInput(f"The run in {directory} was stopped while it wrote its files. Run it again.")

    def read_file(name: str) -> bytes:
        content = get_committed_path(directory, name).read_bytes()
        if check_hashes and manifest["format"] > 1 and compute_sha256(content) != manifest["sha256"][name]:
            raise ValueError(f"{name} is not the file that {MANIFEST} lists; it may come from another run")
        return content

    try:
        return parse_run(manifest, read_file)
    except (OSError, EOFError, ValueError, KeyError, zlib.error) as error:
        raise BadInput(f"The results in {directory} are damaged. {one_line(error)}") from error


def list_altered_files(directory: Path, run: Run) -> list[str]:
    """Return the stored tables and evidence that are missing, or don't have the hash in the manifest."""
    paths = {
        name: get_committed_path(directory, name) for name in run.manifest["sha256"] if name.endswith(_STORED_SUFFIXES)
    }
    hashes = {name: path.is_file() and compute_sha256(path.read_bytes()) for name, path in paths.items()}
    return [name for name, sha256 in hashes.items() if sha256 != run.manifest["sha256"][name]]


def check_results_directory(directory: Path) -> None:
    """Refuse anything but a new directory, an empty one, or earlier results. The cache may be inside."""
    check_writable(directory)
    cache = cache_folder().resolve()
    paths = [path for path in directory.glob("[!.]*") if not cache.is_relative_to(path.resolve())]
    if paths and _read_manifest(directory) is None:
        raise BadInput(
            f"{directory} holds other files than rejectbench results, so it is left alone. Choose another --out."
        )


def write_run(directory: Path, manifest: dict[str, Any], files: Mapping[str, Callable[[], bytes]]) -> None:
    """Replace the files that an earlier run listed, and no others."""
    with open_transaction(directory, _list_owned_names) as transaction:
        for name, create_content in files.items():
            transaction.write_file(name, create_content())
        _write_manifest(transaction, manifest, transaction.sha256)


def replace_derived_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """The stored tables, the evidence and the manifest's format stay as they are."""
    with open_transaction(directory, _list_owned_names) as transaction:
        manifest = _read_manifest(directory) or {}
        for name, content in files.items():
            transaction.write_file(name, content)
        stored_names = [name for name in manifest["files"] if name.endswith(_STORED_SUFFIXES)]
        stored_hashes = {name: manifest.get("sha256", {}).get(name) for name in stored_names}
        _write_manifest(transaction, manifest, stored_hashes | transaction.sha256)


def _write_manifest(transaction: Transaction, manifest: dict[str, Any], hashes: Mapping[str, str | None]) -> None:
    listing = {"files": sorted(hashes)} | ({"sha256": dict(hashes)} if manifest["format"] > 1 else {})
    transaction.write_file(MANIFEST, f"{json.dumps(manifest | listing, indent=1, sort_keys=True)}\n".encode())
    transaction.delete_other_files(listing["files"])


def _list_owned_names(directory: Path) -> set[str]:
    manifest = _read_manifest(directory)
    return set() if manifest is None else {MANIFEST, *manifest.get("files", ())}


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads(get_committed_path(directory, MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    if (
        not isinstance(manifest, dict)
        or manifest.get("tool") != "rejectbench"
        or not isinstance(manifest.get("format"), int)
    ):
        return None
    if manifest["format"] > RESULTS_FORMAT:
        raise BadInput(
            f"{directory} has results of format {manifest['format']}, from a newer rejectbench. Upgrade to read them."
        )
    return manifest
