"""Finds the files of a project that its Python imports, without running any of it."""

import ast
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

_OWN_PACKAGE = __name__.partition(".")[0]


def _nodes_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a syntax tree's nodes, apart from the block that runs only when the file is a script."""
    is_main_block = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    if not is_main_block:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _nodes_on_import(child)


@lru_cache(maxsize=4096)
def _imports_in(path: Path, _changed_ns: int, is_run: bool) -> list[tuple[int, str]]:
    """Lists the names that a file imports, each with the number of dots before it. Our own package is left out.

    `_changed_ns` is only part of the cache's key, so that an edited file is read again.
    """
    try:
        tree = ast.parse(path.read_bytes())
        nodes = list(ast.walk(tree) if is_run else _nodes_on_import(tree))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            imports += [(node.level, f"{module}.{alias.name}".lstrip(".")) for alias in node.names]
    return [(dots, name) for dots, name in imports if dots or name.partition(".")[0] != _OWN_PACKAGE]


def _files_of(name: str, folder: Path) -> Iterator[Path]:
    """Yields the files in a folder that importing this name runs: the module's, and those of the packages above it."""
    for part in name.split("."):
        folder /= part
        yield from filter(os.path.isfile, (folder / "__init__.py", folder.with_name(f"{part}.py")))
        if not os.path.isdir(folder):
            return


def imported_files(sources: Iterable[Path], base: Path, *, are_run: bool = False) -> list[Path]:
    """Lists the files beside the sources or in `base` that the sources import, at any depth of imports.

    `are_run` says that the sources are a command's scripts, whose main blocks count too.
    """
    named = [path for path in sources if path.suffix == ".py" and "site-packages" not in path.parts]
    roots = {base, *(path.parent for path in named)}
    seen = set(named)
    waiting = list(named)
    while waiting:
        path = waiting.pop()
        changed_ns = path.stat().st_ctime_ns if os.path.isfile(path) else 0
        for dots, name in _imports_in(path, changed_ns, are_run and path in named):
            folders = path.parents[dots - 1 : dots] if dots else roots
            new = {file for folder in folders for file in _files_of(name, folder)} - seen
            seen |= new
            waiting += new
    return sorted(seen.difference(named))
