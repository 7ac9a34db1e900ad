"""Writes a first config from what lies in a directory."""

import ast
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.listing import format_claiming
from orchestrator.checkpoints.watch.overlooked import unknown_format_note
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.paths import run_name, shown
from orchestrator.protocol.hyperparameters import DEFAULT_FILES, PARAMETERS
from orchestrator.tools.opening import open_checkpoint, plain_job
from orchestrator.tools.survey import newest_checkpoint

if TYPE_CHECKING:
    from orchestrator.backends.interface import Contents

_DEPTH = 4
_MOST_DIRECTORIES = 2000
_NOT_OURS = re.compile(r"^\.|^(venv|env|node_modules|__pycache__|site-packages|variables|assets)$")
_DATA_SUFFIXES = (".npz", ".csv", ".tsv", ".parquet")
_DATA_NAMES = ("val", "dev", "eval", "test")
_BUILDER = re.compile(r"build|(build|create|make|get)_(\w+_)?(model|net|network)")
_MODULE = re.compile(r"\b(nn\.Module|LightningModule)$")
_SUBFOLDER = re.compile(
    r"(model_)?(checkpoints?|ckpts?|chkpts?)|weights|snapshots|(saved_)?models|exports?", re.IGNORECASE
)
_USES_KERAS = re.compile(r"\bkeras\b")
_SIGNS_OF_A_BACKEND = {
    "torch": r"TorchModuleWrapper|KERAS_BACKEND\W+torch|^(import|from) .*\btorch\b",
    "jax": r"JaxLayer|FlaxLayer|KERAS_BACKEND\W+jax|^(import|from) .*\bjax\b",
}
_DATED = re.compile(r"\d{4}-?\d\d-?\d\d")


@dataclass
class Draft:
    lines: list[str] = field(default_factory=lambda: ["[jobs.valid]"])
    left_to_do: list[str] = field(default_factory=list)

    def set(self, key: str, value: object, to_do: str | None = None, *, commented: bool = False) -> None:
        if to_do:
            self.lines.append(f"# To do: {' '.join(to_do.split())}")
            self.left_to_do.append(f"`{key}`: {to_do}")
        self.lines.append(f"{'# ' if commented else ''}{key} = {json.dumps(value, ensure_ascii=False)}")


def _directories(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names of its files."""
    top, waiting = sources.locate(root), [""]
    for _ in range(_MOST_DIRECTORIES):
        if not waiting:
            return
        folder, entries = waiting.pop(), []
        with suppress(OSError):
            entries = sorted((top / folder if folder else top).entries())
        names = (
            f"{folder}/{e.name}".lstrip("/")
            for e in entries
            if e.is_folder and not e.is_link and not _NOT_OURS.search(e.name)
        )
        waiting += reversed([name for name in names if name.count("/") < _DEPTH and not format_claiming(top / name)])
        yield root / folder, [entry.name for entry in entries if not entry.is_folder]


def _run_of(folder: Path, base: Path, with_checkpoints: Collection[Path]) -> Path:
    """A folder with a name such as `checkpoints` is part of a run, unless what holds it is the whole project."""
    parent = folder.parent
    if not _SUBFOLDER.fullmatch(folder.name) or base.is_relative_to(parent):
        return folder
    has_more = (
        parent in with_checkpoints
        or any((parent / name).exists() for name in DEFAULT_FILES)
        or sources.traits_of(parent).is_remote
    )
    has_siblings = any(other != folder and other.name == folder.name for other in with_checkpoints)
    return parent if has_more or has_siblings or parent.parent != base else folder


def _watch_patterns(runs: list[Path], base: Path, given: Path) -> list[str]:
    """A `*` for each run's own name, and wherever runs that lie alike differ. A sweep may have only one so far."""
    alike = defaultdict(list)
    # What the user named stays as it is, though it may look like a date, as a bucket's name can.
    named = len(Path(run_name(given, base)).parts)
    for run in runs:
        parts = Path(run_name(run, base)).parts or (".",)
        alike[len(parts), parts[0]].append(parts)
    patterns = []
    for (depth, top), names in alike.items():
        shared = [
            glob.escape(each[0]) if len(set(each)) == 1 and (place < named or not _DATED.search(each[0])) else "*"
            for place, each in enumerate(zip(*names, strict=True))
        ]
        if depth > 1 and runs != [given]:
            patterns.append(shown(Path(glob.escape(top), *shared[1:-1], "*")))
        else:
            patterns.append(shown(Path(*names[0])))
    numbered = {re.sub(r"\d.*", "*", glob.escape(each)) for each in patterns}
    is_one_series = len(patterns) > 1 and len(numbered) == 1 and all("/" not in each for each in patterns)
    return list(numbered) if is_one_series and numbered != {"*"} else sorted(patterns)


def _takes_nothing(function: ast.FunctionDef, allowed: Collection[str]) -> bool:
    required = function.args.args[: len(function.args.args) - len(function.args.defaults)]
    return {each.arg for each in required} <= {*allowed}


def _is_plain_module(node: ast.stmt) -> bool:
    """A class of PyTorch's or Lightning's that can be made without arguments."""
    if not isinstance(node, ast.ClassDef) or not any(_MODULE.search(ast.unparse(base)) for base in node.bases):
        return False
    makers = (each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__")
    return all(_takes_nothing(each, ["self"]) for each in makers)


def _find_builder(files: list[Path], base: Path) -> str | None:
    modules = []
    for path in (path for path in files if path.suffix == ".py"):
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.parse(path.read_bytes()).body:
                name = f"{run_name(path, base)}:{getattr(node, 'name', '')}"
                if (
                    isinstance(node, ast.FunctionDef)
                    and _BUILDER.fullmatch(node.name)
                    and _takes_nothing(node, PARAMETERS)
                ):
                    return name
                modules += [name] if _is_plain_module(node) else []
    return modules[0] if len(modules) == 1 else None


def _add_data(draft: Draft, files: list[Path], base: Path, *, has_labels: bool = True) -> Path | None:
    found = [path for path in files if path.suffix in _DATA_SUFFIXES and not re.search("train|log|history", path.name)]
    named = [path for word in _DATA_NAMES for path in found if word in path.name.lower()]
    if not found:
        draft.set(
            "data", "data/valid.npz", 'name the validation data: an .npz with x and y, a CSV, or "file.py:function"'
        )
        return None
    chosen = (named or found)[0]
    doubt = (
        f"check this choice among {short_list(path.name for path in found)}" if not named and len(found) > 1 else None
    )
    draft.set("data", run_name(chosen, base), doubt)
    if chosen.suffix in (".csv", ".tsv") and has_labels and not sources.traits_of(chosen).is_remote:
        from orchestrator.evaluation.data.files.csv_layout import find_layout

        header = []
        with suppress(OrchestratorError, UnicodeError):
            header = find_layout(chosen, None, None).header or []
        label = next((name for name in header if name.lower() in ("y", "label", "target", "class")), None)
        draft.set("label", label or -1, None if label else "check that the last column holds the labels")
    return chosen


def _classifies(contents: "Contents", data: Path | None) -> bool:
    import numpy as np

    with suppress(OSError, ValueError, KeyError, TypeError):
        if data and data.suffix == ".npz":
            with np.load(data, allow_pickle=False) as arrays:
                labels = arrays["y"][:1000]
            if (labels != np.round(labels)).any():
                return False
            if labels.min() >= 0 and labels.max() <= 1:
                return True
    shape = contents.outputs[0].shape if contents.outputs else None
    return shape is None or (len(shape) > 1 and shape[-1] != 1)


def _keras_backend(contents: "Contents", files: list[Path]) -> str | None:
    """Returns what a Keras model seems to need besides TensorFlow. One of Keras's own layers alone needs nothing."""
    if "keras" not in contents.format.lower() or (contents.has_architecture and not contents.problem):
        return None
    for name, signs in _SIGNS_OF_A_BACKEND.items():
        if re.search(signs, contents.problem or "") or os.environ.get("KERAS_BACKEND") == name:
            return name
    for path in (path for path in files if path.suffix == ".py"):
        with suppress(OSError):
            code = path.read_text(errors="replace")
            for name, signs in _SIGNS_OF_A_BACKEND.items():
                if _USES_KERAS.search(code) and re.search(signs, code, re.MULTILINE):
                    return name
    return None


def _add_model(draft: Draft, contents: "Contents", files: list[Path], base: Path) -> None:
    if backend := _keras_backend(contents, files):
        draft.set("keras_backend", backend)
    if not contents.has_architecture:
        builder = _find_builder(files, base)
        draft.set(
            "model",
            builder or "model.py:build",
            None if builder else "the checkpoints hold only weights, so write a function that returns the model",
        )
    elif contents.problem and "trust" in contents.problem:
        draft.set("trust", True, contents.problem, commented=True)
    elif contents.problem:
        draft.set("imports", ["layers.py"], contents.problem, commented=True)
    elif problem := contents.unclear_ends():
        key, ports = ("output", contents.outputs) if "`output`" in problem else ("inputs", contents.inputs)
        draft.set(key, ports[0].name if ports else "name:0", problem, commented=not problem.startswith("set `output`"))


def draft_config(directory: Path, base: Path) -> Draft:
    walked = list(_directories(directory))
    newest = {folder: found for folder, _ in walked if (found := newest_checkpoint(folder))}
    runs = sorted(newest, key=lambda folder: -newest[folder].modified)
    files = list(dict.fromkeys(folder / name for folder, names in (*_directories(base), *walked) for name in names))
    draft = Draft()
    if not runs:
        watch = "runs/*" if directory == base else run_name(directory, base)
        notes = (unknown_format_note(run_name(folder, base), names) for folder, names in walked)
        nothing = f"no checkpoint was found in {shown(directory)}; check that the trainer saves here"
        draft.set("watch", watch, next(filter(None, notes), nothing))
        _add_data(draft, files, base)
        draft.set("metrics", ["accuracy"])
        return draft
    owners = {folder: _run_of(folder, base, runs) for folder in runs}
    patterns = _watch_patterns(list(dict.fromkeys(owners.values())), base, directory)
    draft.set("watch", patterns[0] if len(patterns) == 1 else patterns)
    if subfolders := sorted({folder.name for folder, run in owners.items() if folder != run}):
        draft.set("subfolders", subfolders)
    with open_checkpoint(runs[0] / newest[runs[0]].name, plain_job(), base) as opened:
        contents = opened.contents
        draft.lines.insert(0, f"# The newest checkpoint's format: {contents.format}.")
        if contents.usual_keys.get("kind") == "episodes":
            draft.set("kind", "episodes")
            draft.set("env", "CartPole-v1", 'name the environment that the agent was trained in, or "file.py:function"')
            return draft
        metrics = contents.usual_keys.get("metrics")
        data = _add_data(draft, files, base, has_labels=metrics != ["perplexity"])
        _add_model(draft, contents, files, base)
        metrics = metrics or (["accuracy"] if _classifies(contents, data) else ["mae", "rmse"])
    draft.set("metrics", metrics + ["loss"] * (contents.has_loss and len(contents.outputs) == 1))
    return draft
