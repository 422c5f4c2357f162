"""Running users' files: `file.py:factory` and plug-ins."""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

import torch

from rejectbench.attacks.base import ATTACKS
from rejectbench.errors import BadInput, one_line
from rejectbench.hashing import compute_hash
from rejectbench.models.precision import use_standard_settings
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.spec import MODELS
from rejectbench.registry import unknown
from rejectbench.sources import find_module_files, iterate_imports, list_search_directories, parse_sources

_IMPORTED: dict[Path, ModuleType] = {}
_SIBLING_MODULES: dict[Path, dict[str, ModuleType]] = {}  # by directory: the modules that its files imported from it
_IS_IN_CALL = ContextVar("is_in_call", default=False)
_DEFAULT_DTYPES: dict[Path, torch.dtype] = {}  # by file: what it set, which applies to its own code alone


def is_factory(text: str) -> bool:
    return text.lower().endswith(".py") or text.rpartition(":")[0].lower().endswith(".py")


def get_factory_path(text: str) -> Path:
    file, _, name = text.rpartition(":")
    if text.lower().endswith(".py") or not name:
        raise BadInput(f"Name the function to call, as in {text.rstrip(':')}:build")
    return _resolve_file(file)


def call_factory(text: str) -> object:
    """Call `file.py:factory`, within `enter_user_code`."""
    file, _, name = text.rpartition(":")
    module = import_file(file)
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise unknown(f"function in {file}", name, functions, f"It defines: {', '.join(functions) or 'none'}.")
    torch.set_default_dtype(_DEFAULT_DTYPES[_resolve_file(file)])
    return getattr(module, name)()


def import_file(file: str | Path) -> ModuleType:
    """Import a file once. It can import its siblings, as it could if Python ran it."""
    path = _resolve_file(file)
    if path not in _IMPORTED:
        _check_deferred_imports(path)
        with enter_user_code(path):
            _IMPORTED[path] = _execute(path)
            _DEFAULT_DTYPES[path] = torch.get_default_dtype()
    return _IMPORTED[path]


@contextmanager
def use_current_files() -> Iterator[None]:
    """Import users' files afresh in this call, since they may have been edited. A nested call changes nothing."""
    if not _IS_IN_CALL.get():
        unload_user_modules()
    token = _IS_IN_CALL.set(True)
    try:
        yield
    finally:
        _IS_IN_CALL.reset(token)


def unload_user_modules() -> None:
    """Forget the files imported so far, and what they registered."""
    modules = {name: module for modules in _SIBLING_MODULES.values() for name, module in modules.items()}
    paths = {Path(module.__file__).resolve() for module in user_modules() if module.__file__}
    for registry in (MODELS, ATTACKS):
        registry.remove_entries(paths)
    for name in modules:
        if sys.modules.get(name) in user_modules():
            del sys.modules[name]
    _SIBLING_MODULES.clear()
    _IMPORTED.clear()


def user_modules() -> list[ModuleType]:
    """The modules that a worker elsewhere couldn't import."""
    return [module for modules in _SIBLING_MODULES.values() for module in modules.values()]


def _resolve_file(file: str | Path) -> Path:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise BadInput(f"No such file: {file}")
    return path


def _check_deferred_imports(path: Path) -> None:
    """An import in a function may run during the attacks, when one name can't stand for two directories' modules."""
    for other in (other for other in _IMPORTED if other.parent != path.parent):
        trees = [*parse_sources(path).values(), *parse_sources(other).values()]
        functions = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for level, name in (item for function in functions for item in iterate_imports(function)):
            files = [next(find_module_files(name, [file.parent]), None) for file in (path, other)]
            if not level and files[0] and files[1] and files[0].read_bytes() != files[1].read_bytes():
                raise BadInput(
                    f"{files[0]} and {files[1]} have one module name, which is imported inside a function. "
                    "Import it at the top of the file, or rename one."
                )


def _execute(path: Path) -> ModuleType:
    already = sys.modules.get(path.stem)
    if already and getattr(already, "__file__", None) == str(path):
        if already in user_modules():
            return already
        for registry in (MODELS, ATTACKS):  # the caller imported an earlier state of the file
            registry.remove_entries({path})
    name = path.stem
    if not name.isidentifier() or already or getattr(importlib.util.find_spec(name), "origin", "") != str(path):
        name = f"user_file_{compute_hash(path)}"
    if (path.parent / "__init__.py").is_file() and path.parent.name.isidentifier():
        package = importlib.util.find_spec(path.parent.name)  # inside a package, relative imports must work
        if package and package.origin == str(path.parent / "__init__.py") and path.stem.isidentifier():
            return importlib.import_module(f"{path.parent.name}.{path.stem}")
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise BadInput(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def enter_user_code(path: Path) -> Iterator[None]:
    """Put the file's directory first, hide other directories' modules of the same name, and turn errors into one line.

    The generators are seeded, so that random weights and transforms are the same in each run. The torch settings that
    the code changes are restored.
    """
    folder = path.parent
    for other, modules in _SIBLING_MODULES.items():
        for name in modules if other != folder else ():
            top = name.partition(".")[0]
            if (folder / f"{top}.py").is_file() or (folder / top).is_dir():
                sys.modules.pop(name, None)
    sys.modules.update(_SIBLING_MODULES.setdefault(folder, {}))
    places = list(map(str, list_search_directories(path)))
    sys.path[:] = dict.fromkeys(places + sys.path)
    importlib.invalidate_caches()
    # Cached bytecode can't see an edit of the same length within the same second.
    before, writes_no_bytecode, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    try:
        with fork_seeded_rng(0), use_standard_settings():
            yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise BadInput(f"{path.name}{f', line {lines[-1]}' if lines else ''}: {one_line(error)}") from error
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
        new = {name: sys.modules[name] for name in set(sys.modules) - before}
        _SIBLING_MODULES[folder] |= {name: module for name, module in new.items() if _is_users(name, module, places)}


def _is_users(name: str, module: ModuleType, places: list[str]) -> bool:
    file, top = vars(module).get("__file__") or "", name.partition(".")[0]
    homes = [Path(place, top) for place in places] + [Path(place, f"{top}.py") for place in places]
    return name.startswith("user_file_") or (
        top != "rejectbench" and any(Path(file).is_relative_to(home) for home in homes)
    )
