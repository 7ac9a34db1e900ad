"""Finds and imports the Python that a config names as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.core.errors import JobError, describe, did_you_mean
from orchestrator.core.paths import absolute


def is_reference(text: str) -> bool:
    """Returns whether the text has the form `file.py:name` or `package.module:name`."""
    module, _, name = text.rpartition(":")
    is_module = module.endswith(".py") or all(part.isidentifier() for part in module.split("."))
    return is_module and all(part.isidentifier() for part in name.split("."))


def module_of(reference: str) -> str:
    """Returns the module or file that a reference names. Any other text is returned as it is."""
    return reference.rpartition(":")[0] if is_reference(reference) else reference


def source_file(module: str, base: Path) -> Path | None:
    """Finds a module's file without running any of it. Returns None if there is none."""
    if module.endswith(".py"):
        return absolute(module, base)
    folders = [str(base), *sys.path]
    origin = None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or [])
        origin = spec.origin
    return Path(origin) if origin else None


def _import_file(path: Path) -> ModuleType:
    """Imports a Python file by its path, unless it has been imported already."""
    if not path.is_file():
        raise JobError(f"{path} does not exist; create it or correct its name in the config")
    # It takes its plain name when that is free, so that a sibling's `import model` gets the same classes.
    for name in (path.stem, f"{path.stem}@{path.parent}"):
        loaded = sys.modules.get(name)
        if loaded is None:
            break
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # This compiles the source, since cached bytecode goes stale when a file is edited twice within a second.
        exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_module(module: str, base: Path) -> ModuleType:
    """Imports a user's file or module, with its folders on the import path. Raises JobError if that fails."""
    path = absolute(module, base) if module.endswith(".py") else None
    folders = [base, path.parent] if path else [base]
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    try:
        return _import_file(path) if path else importlib.import_module(module)
    except JobError:
        raise
    except (Exception, SystemExit) as error:
        raise JobError(f"cannot import {module}: {describe_with_location(error)}") from error


def load_callable(reference: str, base: Path) -> Callable[..., Any]:
    """Imports the function or class that a reference names. Raises JobError if there is no such callable."""
    module_name, _, name = reference.rpartition(":")
    module = import_module(module_name, base)
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise JobError(f"{module_name} defines no {name!r}{did_you_mean(name, dir(module))}") from None
    if not callable(function):
        raise JobError(f"{reference} is a {type(function).__name__}; name a function")
    return function


def describe_with_location(error: BaseException) -> str:
    """Describes an error, and names the last line of the user's own code that it passed through."""
    foreign = ("<", str(Path(__file__).parents[1]) + "/", sys.prefix + "/lib", sys.base_prefix + "/lib")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(foreign)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe(error) + place
