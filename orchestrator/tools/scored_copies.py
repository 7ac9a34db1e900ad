"""Copies the very files that an evaluation scored from wherever they still lie, and runs its job on them again."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.bucket_data import DataListings
from orchestrator.checkpoints.copies.copying import RECEIPT, Changed, digest_of_copy, make_copy, names_in_copy
from orchestrator.checkpoints.copies.space import room_for_one_copy
from orchestrator.checkpoints.run_settings import restore_secrets
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version, Versioner
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files
from orchestrator.core.files.own_files import Proof
from orchestrator.core.paths import absolute, shown
from orchestrator.execution.pool import WorkerPool
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.messages import Report
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, hyperparameters, jobs
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.write import files
from orchestrator.tools.oneoff import run_once


class NoCopyLeft(OrchestratorError):
    """The checkpoint has gone from its run, and no whole copy of it is kept."""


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


def require_room(checkpoint: SavedCheckpoint, target: Path, copies: int = 1) -> None:
    """Raises OrchestratorError unless the disk has room for the copies, and for a trainer's next save on it."""
    is_trainers_disk = False
    with suppress(OSError):
        is_trainers_disk = sources.locate(checkpoint.directory).source.shares_disk_with(target)
    room = room_for_one_copy(target) if is_trainers_disk else shutil.disk_usage(target).free
    if copies * checkpoint.candidate.size > room:
        beside = " beside the trainer's next save" if is_trainers_disk else ""
        raise OrchestratorError(f"that disk has no room for {checkpoint.name}{beside}; choose another -o")


def _copy_files(checkpoint: SavedCheckpoint, places: list[Path], target: Path) -> list[str]:
    """Copies a checkpoint from the first place that still has the content that was scored.

    Returns the names of the files, without the run's subfolder. A copy that lacks some of the extra files is accepted
    only if no place has them all.
    """
    candidate = checkpoint.candidate
    problem = None
    require_room(checkpoint, target)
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
    if problem:
        raise OrchestratorError(problem)
    raise NoCopyLeft(
        f"{checkpoint.run}/{checkpoint.name} has been deleted or overwritten, and no whole copy of it is kept; "
        'choose another, and set best = { metric = "…", keep = 3 } in the job to keep more of each run'
    )


class Copy(NamedTuple):
    """A verified copy: its folder, the checkpoint's path in that, and how many of its extra files had gone."""

    folder: Path
    path: Path
    lacking: int


def _version_if_current(db: Reader, evaluation: Evaluation, config: Config) -> Version | None:
    """Returns the version of an evaluation's job, or None unless the config still has it as it scored that."""
    job = config.jobs.get(evaluation.job)
    if job is None:
        return None
    version = Versioner(config.state.digests, DataListings(config.state).of).version(job, config)
    return version if jobs.resolve_version(db, evaluation.job, version.id) == evaluation.version else None


@dataclass(frozen=True)
class ScoredCheckpoint:
    """The checkpoint of an evaluation that is done, with all that is needed to copy it and to run its job again."""

    evaluation: Evaluation
    saved: SavedCheckpoint
    # The folders that may hold it, the safest first.
    places: list[Path]
    hyperparameters: Hyperparameters | None
    settled: Settled
    # This is None if the job has changed since.
    version: Version | None

    @classmethod
    def of(cls, db: Reader, evaluation: Evaluation, config: Config) -> "ScoredCheckpoint":
        evaluations.require_done(evaluation)
        state = config.state
        saved, kept_ids = files.checkpoint_and_copies(db, evaluation.id)
        kept = [state.kept / str(kept_id) for kept_id in kept_ids]
        places = [*kept, state.pins / saved.key / "files", absolute(evaluation.run, config.base)]
        job = config.jobs.get(evaluation.job)
        settings_file = job.hyperparameters if job else None
        settings = hyperparameters.of_run(db, evaluation.run, settings_file, saved.candidate.modified)
        settled = jobs.settled_of(db, evaluation.job, evaluation.version)
        return cls(evaluation, saved, places, settings, settled, _version_if_current(db, evaluation, config))

    @property
    def format(self) -> str:
        return self.saved.metadata.format.name

    def require_current(self, what: str) -> None:
        """Raises OrchestratorError if the job has changed since it scored the checkpoint."""
        if self.version is None:
            raise OrchestratorError(
                f"the job {self.evaluation.job!r} has changed since evaluation {self.evaluation.id}, so {what} would "
                "differ from it; undo the edit, or run `orchestrator start --once` and try again"
            )

    def copy_to(self, folder: Path) -> Copy:
        """Copies its files into the folder. Raises NoCopyLeft if they are nowhere as they were scored."""
        folder.mkdir(exist_ok=True)
        names = _copy_files(self.saved, self.places, folder)
        return Copy(folder, folder / Path(self.saved.name).name, len(self.saved.candidate.files) - len(names))

    def run(self, pool: WorkerPool, config: Config, path: Path | None, **options: Any) -> Report:
        """Runs the job on the checkpoint at the path as if it were this one. `options` are those of `run_once`."""
        evaluation = self.evaluation
        job = config.jobs[evaluation.job]
        settings = restore_secrets(self.hyperparameters, absolute(evaluation.run, config.base), job.hyperparameters)
        as_before: dict[str, Any] = {
            "run": evaluation.run,
            "step": evaluation.step,
            "version": self.version,
            "earlier": self.settled,
        }
        return run_once(pool, config, evaluation.job, path, hyperparameters=settings, **(as_before | options))
