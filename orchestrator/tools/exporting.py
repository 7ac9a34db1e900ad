"""Copies a checkpoint out, with a card that says what it is and how good."""

import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from orchestrator.analysis import intervals
from orchestrator.analysis.examples import Examples, unpack, unpack_column
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.analysis.slices import group_numbers
from orchestrator.checkpoints import sources
from orchestrator.checkpoints.bucket_data import DataListings, list_now
from orchestrator.checkpoints.copies.copying import RECEIPT, Changed, digest_of_copy, make_copy, names_in_copy
from orchestrator.checkpoints.copies.space import room_for_one_copy
from orchestrator.checkpoints.run_settings import restore_secrets
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.jobs import DatasetJob, Job
from orchestrator.config.schema import Config
from orchestrator.config.versions import Versioner, stamps_of
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files
from orchestrator.core.files.outputs import require_outside_copies
from orchestrator.core.files.own_files import Proof
from orchestrator.core.formatting import counted, metric_label, timestamp
from orchestrator.core.paths import absolute, is_url, shown
from orchestrator.core.secrets import hide_in_text
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.messages import Result
from orchestrator.reports.evidence import ScoreStatistics
from orchestrator.reports.leaderboard import leaderboard
from orchestrator.statedir import controls
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, example_records, hyperparameters, jobs
from orchestrator.store.read import leaderboard as leaders
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.write import files
from orchestrator.tools import export_folder
from orchestrator.tools.export_folder import sha256
from orchestrator.tools.oneoff import run_once, scores_of, with_data, worker_pool

_OF_A_STANDING = ("dataset", "metric", "rank", "tied", "optimism")


def _entry(value: float, bounds: tuple[float, float] | None) -> dict[str, float | None]:
    """JSON has neither NaN nor infinity."""
    low, high = bounds or (None, None)
    return {"value": value if math.isfinite(value) else None, "low": low, "high": high}


def _identity_of(source: str, config: Config) -> dict[str, Any]:
    """One file's checksum is its own. That of several is of their checksums, in order."""
    if is_url(source):
        versions = json.dumps(list_now(source)).encode()
        return {"source": source, "sha256": None, "versions": hashlib.sha256(versions).hexdigest()}
    bare = DatasetJob.model_construct(data={"default": source})
    sums = [sha256(Path(path)) for path, seen in stamps_of(bare, config) if seen]
    return {
        "source": source,
        "sha256": sums[0] if len(sums) == 1 else hashlib.sha256("".join(sums).encode()).hexdigest(),
    }


def _has_copied(checkpoint: SavedCheckpoint, place: Path, folder: Path, *, with_all_extras: bool) -> bool:
    """Copies the files from there, and returns whether they are the very ones that were scored."""
    candidate, origin = checkpoint.candidate, sources.locate(place)
    if not sources.traits_of(place).is_remote and own_files.is_damaged(place, names_in_copy(candidate), Proof.CONTENT):
        return False
    origin.source.refresh()
    needed = set(candidate.files if with_all_extras else candidate.essentials)
    present = (file for file in candidate.files if file in needed or (origin / file.name).exists())
    now = replace(candidate, files=tuple((origin / file.name).state() for file in present))
    if [file.size for file in now.essentials] != [file.size for file in candidate.essentials]:
        return False
    with suppress(Changed):
        digest = make_copy(origin, now, checkpoint.metadata, folder)
        (folder / RECEIPT).unlink(missing_ok=True)
        is_own_download = candidate.has_exact_versions and not now.has_exact_versions
        return (digest_of_copy(origin, candidate) if is_own_download else digest) == checkpoint.digest
    return False


def _require_room(checkpoint: SavedCheckpoint, target: Path) -> None:
    is_trainers_disk = False
    with suppress(OSError):
        is_trainers_disk = sources.locate(checkpoint.directory).source.shares_disk_with(target)
    room = room_for_one_copy(target) if is_trainers_disk else shutil.disk_usage(target).free
    if checkpoint.candidate.size > room:
        beside = " beside the trainer's next save" if is_trainers_disk else ""
        raise OrchestratorError(f"that disk has no room for {checkpoint.name}{beside}; choose another -o")


def _copy_files(checkpoint: SavedCheckpoint, places: list[Path], target: Path) -> list[str]:
    """From the first place that still has this very content. Returns their names, which lack the run's subfolder."""
    candidate, problem = checkpoint.candidate, None
    _require_room(checkpoint, target)
    for with_all_extras, place in product((True, False) if candidate.extras else (True,), places):
        with tempfile.TemporaryDirectory(dir=target) as folder:
            try:
                if _has_copied(checkpoint, place, Path(folder), with_all_extras=with_all_extras):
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


def _task(db: Reader, evaluation: Evaluation) -> dict[str, Any]:
    """All that its scores depend on, besides the data."""
    keys = jobs.keys_of(db, evaluation.job, evaluation.version)
    descriptions = jobs.settled_of(db, evaluation.job, evaluation.version).descriptions
    outputs = {name or "output": asdict(description) for name, description in descriptions.items()}
    return {name: value for name, value in keys.items() if name != "data"} | {"outputs": outputs}


def _card(
    db: Reader, evaluation: Evaluation, checkpoint: SavedCheckpoint, found: Hyperparameters | None
) -> dict[str, Any]:
    evidence, scores = ScoreStatistics(db, evaluation.job), {}
    for (dataset, metric), value in evaluations.scores(db, evaluation.id).items():
        bounds = evidence.interval(evidence.scored(evaluation.id, dataset, metric, value))
        scores[metric_label(dataset, metric)] = _entry(value, bounds)
    ranking = leaders.ranking_of(db, evaluation.job)
    board = leaderboard(db, evaluation.job, ranking) if ranking else []
    row = next((row for row in board if row.evaluation_id == evaluation.id), None)
    return {
        "run": evaluation.run,
        "job": evaluation.job,
        "job_version": evaluation.version,
        "evaluation_id": evaluation.id,
        "checkpoint": evaluation.checkpoint.rpartition("/")[2],
        "step": evaluation.step,
        "format": checkpoint.metadata.format.name,
        "exported_at": timestamp(),
        "hyperparameters": found.shown() if found else {},
        "scores": scores,
        "task": _task(db, evaluation),
        "leaderboard": row and {name: getattr(row, name) for name in _OF_A_STANDING} | {"runs": len(board)},
    }


def _data(db: Reader, evaluation: Evaluation, config: Config, job: Job | None) -> dict[str, Any]:
    """`job` is None if it has been edited since. Its files may then be others, so they get no checksum."""
    found = {}
    for name, source in jobs.keys_of(db, evaluation.job, evaluation.version).get("data", {}).items():
        record = example_records.record_of(db, evaluation.id, name, with_answers=False)
        found[name] = _identity_of(source, config) if job else {"source": source, "sha256": None}
        found[name] |= {"examples": record and record.about.count, "examples_digest": record and record.example_set}
    return found


def _test_scores(result: Result, job: DatasetJob) -> dict[str, Any]:
    record, examples, scores = result.records.get("default"), None, {}
    if record and record.answers:
        columns = {name: unpack_column(packed) for name, packed in record.columns.items()}
        examples = Examples(record.about, "", unpack(record.answers), columns.get)
    groups = group_numbers(examples, job.group) if examples and job.group else None
    for (dataset, metric), value in result.scores.items():
        sample = sample_of(
            Measure(*job.measures.get(metric, [metric])), value, result.outcomes.get((dataset, metric)), examples
        )
        scores[metric] = _entry(
            value,
            intervals.around(sample.grouped(groups)) if sample and (groups is not None or not job.group) else None,
        )
    return scores


@dataclass
class _Subject:
    config: Config
    evaluation: Evaluation
    path: Path
    hyperparameters: Hyperparameters | None


def _test(subject: _Subject, data: str, say: Callable[[str], None]) -> dict[str, Any]:
    evaluation, state = subject.evaluation, subject.config.state
    config = with_data(subject.config, evaluation.job, data)
    job = config.jobs[evaluation.job]
    assert isinstance(job, DatasetJob)
    described = _identity_of(job.data["default"], config)
    # Its name does not count, but the job's metrics and a function's own name do.
    identity = json.dumps(
        [described["sha256"] or described["versions"], data.rpartition(".py:")[2] if ".py:" in data else ""]
    )
    with open_database(state) as db:
        earlier, settled = leaders.tests_of(db, evaluation.job, identity), jobs.job_record(db, evaluation.job).settled
    if others := earlier.keys() - {evaluation.id}:
        say(
            f"warning: {data} has scored {counted(len(others), 'other checkpoint')}; "
            "choosing among them by it would flatter the result"
        )
    if (scores := earlier.get(evaluation.id)) and scores.keys() >= {
        n for n, m in job.measures.items() if ":" not in m[0] and m[0] != "mean_tensor"
    }:
        say(f"it was scored on {data} before, so that result stands")
        return described | {"scores": scores}
    directory = absolute(evaluation.run, config.base)
    with worker_pool(config.settings) as pool:
        options: dict[str, Any] = {
            "hyperparameters": restore_secrets(subject.hyperparameters, directory, job.hyperparameters),
            "earlier": settled,
            "has_other_data": True,
        }
        report = run_once(pool, config, evaluation.job, subject.path, **options)
    scores_of(report)
    assert isinstance(report.outcome, Result)
    scores = _test_scores(report.outcome, job)
    controls.request(state, "test", json.dumps([evaluation.id, identity, hide_in_text(described["source"]), scores]))
    return described | {"scores": scores}


def export(
    config: Config, text: str, job_name: str | None, target: Path, test: str | None, say: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the card. If anything fails, the target stays as it was."""
    state, target = config.state, absolute(target)
    require_outside_copies(state, target)
    with open_database(state) as db:
        evaluations.require_done(evaluation := evaluations.find(db, text, job_name))
        checkpoint, kept_as = files.checkpoint_and_copies(db, evaluation.id)
        job = config.jobs.get(evaluation.job)
        is_current = (
            job
            and jobs.current_version(
                db, evaluation.job, Versioner(state.digests, DataListings(state).of).version(job, config).id
            )
            == evaluation.version
        )
        found = hyperparameters.of_run(
            db, evaluation.run, job.hyperparameters if job else None, checkpoint.candidate.modified
        )
        card = _card(db, evaluation, checkpoint, found) | {
            "data": _data(db, evaluation, config, job if is_current else None)
        }
    if test and not is_current:
        raise OrchestratorError(
            f"the job {evaluation.job!r} has changed since evaluation {evaluation.id}, so a test would differ from it; "
            "undo the edit, or run `orchestrator start --once` and export again"
        )
    places = [
        *(state.kept / str(each) for each in kept_as),
        state.pins / checkpoint.key / "files",
        absolute(evaluation.run, config.base),
    ]
    with export_folder.replacing(target) as draft:
        names = _copy_files(checkpoint, places, draft)
        if lacking := len(checkpoint.candidate.files) - len(names):
            say(f"warning: {counted(lacking, 'file')} that came after it was scored had gone before it could be copied")
        card["files"] = {
            name: {"bytes": (draft / name).stat().st_size, "sha256": sha256(draft / name)} for name in names
        }
        card["test"] = (
            _test(_Subject(config, evaluation, draft / Path(checkpoint.name).name, found), test, say) if test else None
        )
        export_folder.write_card(draft, card)
    return card
