"""Named collections that fill themselves from a package's files."""

import difflib
import fnmatch
import importlib
import pkgutil
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from rejectbench.errors import BadInput


def unknown(kind: str, name: str, known: Iterable[str], hint: str = "`rejectbench list` shows the names.") -> BadInput:
    """The error for a mistyped name, with the nearest known one."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else hint
    return BadInput(f"Unknown {kind} '{name}'. {hint}")


def check_name(kind: str, name: str) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise BadInput(f"The {kind} name {name!r} must be text on one line.")


class Registry[Entry]:
    """Entries by name. The first look-up imports every file of `package`, so a new file needs no wiring."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self._package = package
        self._entries: dict[str, Entry] = {}
        self._source_paths: dict[str, Path | None] = {}
        self._discovered = False

    def add(self, name: str, entry: Entry) -> None:
        check_name(self.kind, name)
        if name in self._entries:
            raise BadInput(f"The {self.kind} name '{name}' is already registered.")
        self._entries[name], self._source_paths[name] = entry, _find_registering_file()

    def get_source_path(self, name: str) -> Path | None:
        """Return the file that registered `name`, or None if it was registered at a prompt or not at all."""
        return self._source_paths.get(name)

    def remove_entries(self, source_paths: Collection[Path]) -> None:
        """Remove what these files registered, so that they can run again."""
        self._entries = {
            name: entry for name, entry in self._entries.items() if self._source_paths[name] not in source_paths
        }

    def names(self) -> list[str]:
        if not self._discovered:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._discovered = True
        return sorted(self._entries)

    def matching(self, pattern: str) -> list[str]:
        """The name itself if it is registered, else every name that the glob matches."""
        names = self.names()
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise unknown(self.kind, pattern, names)
        return matches

    def __contains__(self, name: str) -> bool:
        return name in self.names()

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            raise unknown(self.kind, name, self.names())
        return self._entries[name]


def _find_registering_file() -> Path | None:
    """Return the file that called `register_model` or `register_attack`, which call `Registry.add`."""
    path = Path(sys._getframe(3).f_code.co_filename)
    return path.resolve() if path.is_file() else None
