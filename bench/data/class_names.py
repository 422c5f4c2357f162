"""Class names in label order, as `--class-names` gives them."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from rejectbench.errors import BadInput
from rejectbench.registry import unknown

ClassNamesSource = str | os.PathLike | Sequence[str]


def read_class_names(source: ClassNamesSource) -> list[str]:
    """source: the names, or a UTF-8 file with one on each line."""
    if isinstance(source, str | os.PathLike):
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise BadInput(f"--class-names {source} is not UTF-8 text. Save it as UTF-8.") from error
        except OSError as error:
            raise BadInput(f"Can't read --class-names {source}: {error.strerror}.") from error
    names = [name for line in source if (name := str(line).strip())]
    if len(names) < 2:
        raise BadInput(f"--class-names must list two classes or more, one on each line; got {names}.")
    return names


def match_class_names(names: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """Return the label of each of `names`, ignoring case."""
    labels_by_key: dict[str, list[int]] = {}
    for label, class_name in enumerate(class_names):
        labels_by_key.setdefault(_normalize_name(class_name), []).append(label)
    labels = {}
    for name in sorted(names):
        match labels_by_key.get(_normalize_name(name), []):
            case []:
                raise unknown("class", name, class_names, "It is missing from --class-names.")
            case [label]:
                labels[name] = label
            case matches:
                raise BadInput(f"'{name}' matches the labels {matches} in --class-names. Give them distinct names.")
    return labels


def _normalize_name(name: str) -> str:
    """macOS stores file names with their accents decomposed."""
    return unicodedata.normalize("NFC", name).strip().casefold()
