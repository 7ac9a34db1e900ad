"""Names what lies in a run and may be meant as a checkpoint, but gets no score."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice

from orchestrator.checkpoints.formats import FORMATS, PASSED_OVER
from orchestrator.checkpoints.formats.base import FOR_TRAINING
from orchestrator.checkpoints.listing import format_claiming
from orchestrator.checkpoints.sources.base import Entry, SourcePath
from orchestrator.core.errors import short_list

_DEEPER_ENTRIES = 500
_WEIGHTS_SUFFIX = (
    r"\.(pt[h2e]?|pth\.tar|ckpt|safetensors|distcp|onnx|tflite|gguf|ggml|msgpack|pdparams|mlmodel|nemo|caffemodel"
    r"|engine|cbm|ubj|eqx|jld2|params)$"
)
# Logs and data have these suffixes too, so the name must say more.
_NAMED_FOR_WEIGHTS = (
    r"(model|weights|ckpt|checkpoint|epoch|step|agent|best|last|final).*"
    r"\.(bin|pkl|pickle|joblib|zip|npz|pb|tar|tar\.gz|tgz)$"
)
_LOOKS_LIKE_WEIGHTS = re.compile(f"{_WEIGHTS_SUFFIX}|{_NAMED_FOR_WEIGHTS}", re.IGNORECASE)
_BESIDE_WEIGHTS = re.compile(r"vec_?normalize|replay_buffer|optim")


# By the names of their files: folders that hold a share of the weights for each process, and how to gather them.
_SHARDED = {
    r".*\.distcp": ("torch.distributed.checkpoint", "its dcp_to_torch_save"),
    r".*_rank_\d+_(model|optim)_states\.pt": ("DeepSpeed", "its zero_to_fp32.py"),
    r"model_optim_rng\.pt": ("Megatron", "its checkpoint converter"),
}
_NAMED_FOR_A_SAVE = re.compile(r"(ckpt|checkpoint|step|epoch|iter)\D{0,3}\d+$", re.IGNORECASE)
_OUTPUT = re.compile(r"^\.|^events\.out\.|\.(png|jpe?g|gif|svg|mp4|wav|txt|log|csv|jsonl?|ya?ml|html)$", re.IGNORECASE)


def _looks_like_weights(name: str) -> bool:
    if not _LOOKS_LIKE_WEIGHTS.search(name):
        return False
    return not FOR_TRAINING.fullmatch(name) and not _BESIDE_WEIGHTS.search(name)


def unknown_format_note(run: str, names: Iterable[str]) -> str | None:
    """Returns a note on the names that look like weights, or None if none does."""
    weights = sorted(filter(_looks_like_weights, names))
    return _describe_unknown_format(run, weights) if weights else None


def _describe_unknown_format(run: str, names: list[str]) -> str:
    return (
        f"{run} has what looks like checkpoints in a format that we do not read ({short_list(names, 3)}); "
        "to score them, name them in `include` of a `command` or `python` job"
    )


def unreadable_note(path: str, problem: str) -> str:
    return f"{path} cannot be read, and is passed over ({problem})"


def _sharded_note(run: str, folder: str, files: list[str]) -> str | None:
    """Returns a note if a folder's files are those of a library that saves a share of the weights for each process."""
    for pattern, (library, converter) in _SHARDED.items():
        if any(re.fullmatch(pattern, name) for name in files):
            return (
                f"{run}/{folder} and its like are checkpoints of {library}, a format that we do not read; convert "
                f"them with {converter}, or name them in `include` of a `command` or `python` job"
            )
    return None


def _deeper_note(run: str, directory: SourcePath, folder: str, entries: list[Entry]) -> str | None:
    """Returns a note if a folder holds a checkpoint that the job would find with `subfolders`."""
    for entry in entries:
        if entry.is_folder:
            checkpoint = entry.name if format_claiming(directory / folder / entry.name) else None
        else:
            checkpoint = next(filter(None, (each.checkpoint_named_by(entry.name) for each in FORMATS)), None)
        if checkpoint:
            return f'{run}/{folder}/{checkpoint} is not a direct child of {run}; add "{folder}" to `subfolders`'
    return None


def _may_hold_weights(folder: str, files: list[str]) -> bool:
    """Returns whether a folder's name or its files suggest a checkpoint."""
    is_named_for_a_save = _NAMED_FOR_A_SAVE.search(folder) and not all(map(_OUTPUT.search, files))
    return bool(is_named_for_a_save) or any(map(_looks_like_weights, files))


def notes_on_folders(
    run: str, directory: SourcePath, folders: list[str], is_state_directory: Callable[[str], bool]
) -> list[str]:
    """Searches a short way into the folders that are no checkpoints, and returns notes on what is overlooked there.

    It gives one example of each kind.
    """
    queue = deque(folders)
    entries_left = _DEEPER_ENTRIES
    notes = []
    foreign = set()
    sharded = deeper = None
    while queue and entries_left > 0:
        folder = queue.popleft()
        if is_state_directory(folder):
            continue
        try:
            entries = list(islice((directory / folder).entries(), min(entries_left, 100)))
        except FileNotFoundError:
            continue
        except OSError as error:
            notes.append(unreadable_note(f"{run}/{folder}", str(error.strerror)))
            continue
        entries_left -= len(entries)
        files = [entry.name for entry in entries if not entry.is_folder]
        if note := _sharded_note(run, folder, files):
            sharded = sharded or note
        elif note := _deeper_note(run, directory, folder, entries):
            deeper = deeper or note
        elif _may_hold_weights(folder, files):
            foreign.add(folder.partition("/")[0])
        else:
            queue += [
                f"{folder}/{each.name}" for each in entries if each.is_folder and not PASSED_OVER.search(each.name)
            ]
    unknown = _describe_unknown_format(run, sorted(foreign)) if foreign else None
    return [*notes, *filter(None, [sharded, deeper, unknown])]
