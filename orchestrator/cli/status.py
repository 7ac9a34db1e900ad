"""`status`, `query` and `logs`."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.options import CONFIG, AsJson, ConfigFile, StateOverride
from orchestrator.cli.output import print_csv, print_json, print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.formatting import counted, duration, printable
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import NoDatabase, Reader, note_on_age, open_database, run_query, snapshot_age
from orchestrator.store.read import evaluations
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.read.jobs import job_names
from orchestrator.store.read.logs import Bookmark, News, news_since
from orchestrator.store.read.status import JobStatus, last_reasons, read_jobs

_FOLLOW_SECONDS = 0.25
_TASK_FIELDS = ("kind", "form", "class_axis", "classes", "ignored", "is_masked", "threshold", "blank")


def _jobs_before_first_start(config: Path, state: StateDir) -> list[JobStatus]:
    from orchestrator.checkpoints.runs import first_wait
    from orchestrator.config.loading import load_config

    loaded = load_config(config, state.root)
    return [JobStatus(name, "stopped", first_wait(loaded, name)) for name in loaded.jobs]


def _status(state: StateDir, config: Path) -> dict[str, Any]:
    daemon = daemon_state(state)
    try:
        with open_database(state) as db:
            jobs = read_jobs(db, is_alive=daemon.running)
            reasons = [{kind: last_reasons(db, job, kind) for kind in ("failed", "skipped")} for job in jobs]
    except NoDatabase:
        jobs, reasons = [], []
    if not jobs:
        jobs = _jobs_before_first_start(config, state)
        reasons = [{"failed": [], "skipped": []} for _ in jobs]
    return {
        "daemon": {
            "running": daemon.running,
            "pid": daemon.pid,
            "host": daemon.host,
            "died": daemon.died,
            "troubles": list(daemon.troubles),
        },
        "snapshot_age_seconds": snapshot_age(state),
        "set_aside": sorted(str(folder) for folder in state.set_aside.glob("*") if any(folder.glob("*/*"))),
        "jobs": [
            {"name": job.name, "state": job.state, "waiting_for": job.waiting_for, **job.counts}
            | {"earlier_results": job.earlier_results, "notes": job.notes}
            | {
                "task": [
                    {"output": name or None, "text": str(each), **{key: getattr(each, key) for key in _TASK_FIELDS}}
                    for name, each in job.settled.descriptions.items()
                ]
            }
            | {"early_stops": {run.name: run.early_stop for run in job.runs if run.early_stop}}
            | {f"last_{kind}": [row._asdict() for row in rows] for kind, rows in found.items()}
            for job, found in zip(jobs, reasons, strict=True)
        ],
    }


def print_status(state: StateDir, config: Path) -> None:
    snapshot = _status(state, config)
    daemon, columns = (
        snapshot["daemon"],
        ("name", "state", "queued", "running", "done", "failed", "skipped", "waiting_for"),
    )
    absent = "has died; `orchestrator start` takes up where it left off" if daemon["died"] else "is not running"
    place = f" on {printable(daemon['host'])}" if state.snapshot and daemon["host"] else ""
    print(f"The daemon is running (pid {daemon['pid']}{place})." if daemon["running"] else f"The daemon {absent}.")
    if age := note_on_age(state):
        print(f"This is {age}.")
    remarks = [f"trouble: {trouble}" for trouble in daemon["troubles"]]
    remarks += [
        f"files that this database does not know of were set aside in {each}" for each in snapshot["set_aside"][-3:]
    ]
    for job in snapshot["jobs"]:
        own = [f"task{' of ' + task['output'] if task['output'] else ''}: {task['text']}" for task in job["task"]]
        own += [
            f"{row['run']}/{row['checkpoint']} {verb} (id {row['id']}): {row['reason']}"
            for kind, verb in (("last_failed", "failed"), ("last_skipped", "was skipped"))
            for row in job[kind]
        ]
        own += [f"early stop for {run}: {reason}" for run, reason in job["early_stops"].items()] + job["notes"]
        if job["earlier_results"]:
            own.append(f"{counted(job['earlier_results'], 'result')} of earlier versions, in the view all_results")
        remarks += [f"{job['name']}: {remark}" for remark in own]
    print()
    print_table(
        ["job", *columns[1:-1], "waiting for"], ([job[column] for column in columns] for job in snapshot["jobs"])
    )
    if remarks:
        print("", *map(printable, remarks), sep="\n")


def status(as_json: AsJson = False, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Show what each job is doing or waiting for."""
    state = locate_state(config, state_dir)
    if as_json:
        print_json(_status(state, config))
    else:
        print_status(state, config)


class OutputFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL")],
    layout: Annotated[OutputFormat, typer.Option("--format", case_sensitive=False)] = OutputFormat.table,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Run read-only SQL on the results."""
    with open_database(state := locate_state(config, state_dir)) as db:
        columns, rows = run_query(db, sql)
    if age := note_on_age(state):
        say(age)
    if layout is OutputFormat.json:
        keys = [
            f"{name}:{columns[:index].count(name)}" if name in columns[:index] else name
            for index, name in enumerate(columns)
        ]
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
    else:
        (print_csv if layout is OutputFormat.csv else print_table)(columns, rows)


def _news(db: Reader, target: str | None, seen: Bookmark) -> News:
    names = job_names(db, with_removed=True)
    if target is None or target in names:
        return news_since(db, seen, job=target, evaluation_id=None)
    if not evaluations.names_one(target):
        raise OrchestratorError(f"there is no job {target!r}; the jobs are {short_list(names, 20)}")
    return news_since(db, seen, job=None, evaluation_id=evaluations.find(db, target).id)


def _ending(db: Reader, ended: Evaluation) -> str:
    phases = evaluations.phase_costs(db, ended.id)
    costs = ", ".join(f"{phase} {duration(seconds)} {peak or 0:.0f}MB" for phase, seconds, peak in phases)
    remarks = "; ".join(filter(None, [ended.reason, costs]))
    return f"{ended.state:7}  {ended.job}  {ended.run}/{ended.checkpoint}  {remarks}"


def logs(
    target: Annotated[str | None, typer.Argument(metavar="[JOB or ID]")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing what comes.")] = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show recent evaluations' output, and their memory and time by phase."""
    state, seen = locate_state(config, state_dir), Bookmark()
    while True:
        with open_database(state) as db:
            news = _news(db, target, seen)
            lines = [(line.at, line.evaluation_id, f"{line.level:7}  {line.message}") for line in news.lines]
            lines += [(each.finished_at or "", each.id, _ending(db, each)) for each in news.ended]
        seen = news.bookmark
        for at, evaluation_id, text in sorted(lines, key=lambda line: line[0]):
            print(f"{at}  #{evaluation_id}  {printable(text)}", flush=True)
        if not follow:
            return
        time.sleep(_FOLLOW_SECONDS)
