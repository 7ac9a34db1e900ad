"""Copies the very files that an evaluation scored, from wherever they still lie."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.copying import RECEIPT, Changed, digest_of_copy, make_copy, names_in_copy
from orchestrator.checkpoints.copies.space import room_for_one_copy
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files
from orchestrator.core.files.own_files import Proof
from orchestrator.core.paths import shown


def _try_copy(checkpoint: SavedCheckpoint, place: Path, folder: Path, *, with_all_extras: bool) -> bool:
    """Copies the files from `place` into `folder`, and returns whether they are the very ones that were scored."""
    scored = checkpoint.candidate
    origin = sources.locate(place)
    if not sources.traits_of(place).is_remote and own_files.is_damaged(place, names_in_copy(scored), Proof.CONTENT):
        return False
    origin.source.refresh()
    needed = set(scored.files if with_all_extras else scored.essentials)
    present = (file for file in scored.files if file in needed or (origin / file.name).exists())
    current = replace(scored, files=tuple((origin / file.name).state() for file in present))
    if [file.size for file in current.essentials] != [file.size for file in scored.essentials]:
        return False
    with suppress(Changed):
        digest = make_copy(origin, current, checkpoint.metadata, folder)
        (folder / RECEIPT).unlink(missing_ok=True)
        is_own_download = scored.has_exact_versions and not current.has_exact_versions
        if is_own_download:
            return digest_of_copy(origin, scored) == checkpoint.digest
        return digest == checkpoint.digest
    return False


def _require_room(checkpoint: SavedCheckpoint, target: Path) -> None:
    """Raises OrchestratorError unless the disk has room for the copy, and for the trainer's next save if shared."""
    is_trainers_disk = False
    with suppress(OSError):
        is_trainers_disk = sources.locate(checkpoint.directory).source.shares_disk_with(target)
    room = room_for_one_copy(target) if is_trainers_disk else shutil.disk_usage(target).free
    if checkpoint.candidate.size > room:
        beside = " beside the trainer's next save" if is_trainers_disk else ""
        raise OrchestratorError(f"that disk has no room for {checkpoint.name}{beside}; choose another -o")


def copy_files(checkpoint: SavedCheckpoint, places: list[Path], target: Path) -> list[str]:
    """Copies a checkpoint from the first place that still has the content that was scored.

    Returns the names of the files, without the run's subfolder. A copy that lacks some of the extra files is accepted
    only if no place has them all.
    """
    candidate = checkpoint.candidate
    problem = None
    _require_room(checkpoint, target)
    rounds = (True, False) if candidate.extras else (True,)
    for with_all_extras, place in product(rounds, places):
        with tempfile.TemporaryDirectory(dir=target) as folder:
            try:
                if _try_copy(checkpoint, place, Path(folder), with_all_extras=with_all_extras):
                    for path in list(Path(folder, candidate.folder).iterdir()):
                        path.rename(target / path.name)
                    names = (str(Path(file.name).relative_to(candidate.folder)) for file in candidate.files)
                    return [name for name in names if (target / name).exists()]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                problem = problem or f"cannot copy {checkpoint.name} from {shown(place)}: {error.strerror}"
    raise OrchestratorError(
        problem
        or f"{checkpoint.run}/{checkpoint.name} has been deleted or overwritten, and no whole copy of it is kept; "
        'export another, and set best = { metric = "…", keep = 3 } in the job to keep more of each run'
    )
