"""The source files that a user's file depends on, found from its import statements without running them."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType

from rejectbench.hashing import compute_hash

# The checkout links `models`, `attacks` and `bench` into the package from its root.
_PACKAGE_DIRECTORIES = [Path(__file__).with_name(name).resolve() for name in ("models", "attacks", "bench")]


def is_package_file(path: Path | None) -> bool:
    """Return whether `path` belongs to rejectbench itself."""
    return path is not None and any(path.resolve().is_relative_to(directory) for directory in _PACKAGE_DIRECTORIES)


def list_search_directories(path: Path) -> list[Path]:
    """Return the directories that precede `sys.path` when the user's file at `path` imports a module."""
    package_parents = [path.parent.parent] if (path.parent / "__init__.py").is_file() else []
    return [path.parent, Path.cwd(), *package_parents]


def compute_source_hash(path: Path) -> str:
    """Return a hash of the code in `path` and in the user's files that it imports, comments and layout aside."""
    return compute_hash(sorted(ast.unparse(tree) for tree in parse_sources(path).values()))


def parse_sources(path: Path) -> dict[Path, ast.Module]:
    """Parse `path` and every file that it imports, directly or not. Installed libraries are left out."""
    directories = [*list_search_directories(path), *filter(_is_user_directory, map(Path, sys.path))]
    trees, pending_paths = {}, [path]
    while pending_paths:
        if (current := pending_paths.pop().resolve()) in trees:
            continue
        try:
            trees[current] = ast.parse(current.read_bytes())
        except (SyntaxError, ValueError):  # the import fails too, or never runs
            continue
        for level, name in iterate_imports(trees[current]):
            pending_paths += find_module_files(name, list(current.parents[level - 1 : level]) if level else directories)
    return trees


def iterate_imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the number of leading dots and the dotted name of everything that `tree` imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def find_module_files(name: str, directories: list[Path]) -> Iterator[Path]:
    """Yield the source files of the module `name` and of its parent packages."""
    locations = list(map(str, directories))
    for part in name.split(".") if name.partition(".")[0] != "rejectbench" else ():
        if (spec := PathFinder.find_spec(part, locations)) is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin)
        locations = [str(Path(location, part)) for location in locations if Path(location, part).is_dir()]


def _is_user_directory(directory: Path) -> bool:
    """Return False for the standard library and for any directory that distributions are installed in."""
    return directory.is_dir() and not (directory / "os.py").is_file() and not any(directory.glob("*.dist-info"))


@contextmanager
def record_calls(path: Path | None) -> Iterator[list[object]]:
    """Yield a list that collects the code and the numbers of each function of `parse_sources(path)` that runs.

    Unlike a hash of the files, it ignores edits to code that doesn't run.
    """
    file_names, calls = {str(source) for source in parse_sources(path)} if path else set(), list[object]()

    def record_call(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_filename in file_names and code.co_name != "<module>":
            values = [*code.co_consts, *map(frame.f_globals.get, code.co_names), *frame.f_locals.values()]
            calls.append((code.co_code, [value for value in values if isinstance(value, int | float)]))

    previous_profiler = sys.getprofile()
    sys.setprofile(record_call if file_names else previous_profiler)
    try:
        yield calls
    finally:
        sys.setprofile(previous_profiler)
