"""What identifies an attack in the manifest and in the cache. Source text doesn't, except for a plug-in."""

import dataclasses
import importlib.metadata
import inspect
import re
from pathlib import Path
from typing import Any, NamedTuple

from rejectbench.attacks.base import ATTACKS, Attack
from rejectbench.attacks.outside import OutsideAttack
from rejectbench.hashing import compute_hash, create_transient_key
from rejectbench.sources import compute_source_hash, is_package_file


class AttackIdentity(NamedTuple):
    """version: None for a plug-in. settings: those that aren't the defaults. source_hash: of a plug-in's files."""

    version: int | str | None
    settings: dict[str, Any]
    source_hash: str | None = None


def identify_attack(name: str, attack: Attack) -> AttackIdentity:
    """name: as given on the command line, with any settings."""
    if isinstance(attack, OutsideAttack):
        library_version = importlib.metadata.version(attack.distribution)
        settings = {"class": attack.name} | {key: _to_json(value) for key, value in attack.settings}
        return AttackIdentity(f"{attack.version} with {attack.distribution} {library_version}", settings)
    fields = [field for field in dataclasses.fields(attack) if field.name != "function"]
    values = {field.name: (getattr(attack, field.name), field.default) for field in fields}
    settings = {key: _to_json(value) for key, (value, default) in values.items() if repr(value) != repr(default)}
    if attack.version is not None and is_package_file(_get_class_file(attack)):
        return AttackIdentity(attack.version, settings)
    path = ATTACKS.get_source_path(name.partition(":")[0])
    return AttackIdentity(None, settings, compute_source_hash(path) if path else None)


def compute_attack_key(name: str, attack: Attack) -> str:
    """A plug-in can depend on anything, such as a file that it reads, so its results aren't cached."""
    identity = identify_attack(name, attack)
    return create_transient_key() if identity.version is None else compute_hash(name.partition(":")[0], identity)


def _get_class_file(attack: Attack) -> Path | None:
    path = getattr(inspect.getmodule(type(attack)), "__file__", None)
    return path and Path(path)


def _to_json(value: object) -> object:
    is_scalar = value is None or isinstance(value, int | float | str)
    return value if is_scalar else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
