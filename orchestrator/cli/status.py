"""Shows what the daemon is doing and has stored: `status`, `query` and `logs`."""

import time
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.completion import complete_job_or_run
from orchestrator.cli.options import CONFIG, AsJson, ConfigFile, StateOverride
from orchestrator.cli.output import print_csv, print_json, print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.formatting import counted, duration, printable
from orchestrator.core.paths import StateDir, shown
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import NoDatabase, Reader, note_on_age, open_database, run_query, snapshot_age
from orchestrator.store.read import evaluations
from orchestrator.store.read.alerts import Alert, standing
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.read.jobs import job_names, run_names
from orchestrator.store.read.logs import Bookmark, News, news_since
from orchestrator.store.read.status import JobStatus, last_reasons, read_jobs

_FOLLOW_SECONDS = 0.25
_TASK_FIELDS = ("kind", "form", "class_axis", "classes", "ignored", "is_masked", "threshold", "blank")
_COUNT_COLUMNS = ("queued", "running", "done", "failed", "skipped")


def _jobs_before_first_start(config: Path, state: StateDir) -> list[JobStatus]:
    """Returns the status of each job in the config, for a project whose database has no jobs yet."""
    from orchestrator.checkpoints.runs import describe_first_wait
    from orchestrator.config.loading import load_config

    loaded = load_config(config, state.root)
    return [JobStatus(name, "stopped", describe_first_wait(loaded, name)) for name in loaded.jobs]


def _job_as_json(job: JobStatus, reasons: dict[str, list[Any]]) -> dict[str, Any]:
    """Returns a job's entry in `status --json`. `reasons` has its last failed and its last skipped evaluations."""
    tasks = []
    for output, description in job.settled.descriptions.items():
        fields = {key: getattr(description, key) for key in _TASK_FIELDS}
        tasks.append({"output": output or None, "text": str(description), **fields})
    return {
        "name": job.name,
        "state": job.state,
        "waiting_for": job.waiting_for,
        **job.counts,
        **job.backlog._asdict(),
        "earlier_results": job.earlier_results,
        "alerts": [alert._asdict() for alert in job.alerts],
        "notes": job.notes,
        "task": tasks,
        "early_stops": {run.name: run.early_stop for run in job.runs if run.early_stop},
        "last_failed": [row._asdict() for row in reasons["failed"]],
        "last_skipped": [row._asdict() for row in reasons["skipped"]],
    }


def _read_status(state: StateDir, config: Path) -> dict[str, Any]:
    """Returns the status of the daemon and of each job, as `status --json` prints it."""
    daemon = daemon_state(state)
    try:
        with open_database(state) as db:
            jobs = read_jobs(db, is_alive=daemon.running)
            reasons = [{kind: last_reasons(db, job, kind) for kind in ("failed", "skipped")} for job in jobs]
    except NoDatabase:
        jobs = []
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
        "jobs": [_job_as_json(job, its_reasons) for job, its_reasons in zip(jobs, reasons, strict=True)],
    }


def _describe_daemon(daemon: dict[str, Any], state: StateDir) -> str:
    if daemon["running"]:
        place = f" on {printable(daemon['host'])}" if state.snapshot and daemon["host"] else ""
        return f"The daemon is running (pid {daemon['pid']}{place})."
    if daemon["died"]:
        return "The daemon has died; `orchestrator start` takes up where it left off."
    return "The daemon is not running."


def _job_remarks(job: dict[str, Any]) -> list[str]:
    """Returns the lines that are printed about one job under the table."""
    remarks = []
    for task in job["task"]:
        of_output = f" of {task['output']}" if task["output"] else ""
        remarks.append(f"task{of_output}: {task['text']}")
    for key, verb in (("last_failed", "failed"), ("last_skipped", "was skipped")):
        for row in job[key]:
            remarks.append(f"{row['run']}/{row['checkpoint']} {verb} (id {row['id']}): {row['reason']}")
    for run, reason in job["early_stops"].items():
        remarks.append(f"early stop for {run}: {reason}")
    remarks += job["notes"]
    if job["earlier_results"]:
        remarks.append(f"{counted(job['earlier_results'], 'result')} of earlier versions, in the view all_results")
    return [f"{job['name']}: {remark}" for remark in remarks]


def _print_alert(job: str, alert: Alert) -> None:
    print(printable(f"alert: {job}: {alert.run}: {alert.kind}: {alert.message}"))


def print_alerts(state: StateDir) -> None:
    with open_database(state) as db:
        for job in job_names(db):
            for alert in standing(db, job):
                _print_alert(job, alert)


def print_status(state: StateDir, config: Path) -> None:
    """Prints whether the daemon runs, a table of the jobs, and remarks on both."""
    snapshot = _read_status(state, config)
    print(_describe_daemon(snapshot["daemon"], state))
    if age := note_on_age(state):
        print(f"This is {age}.")
    for job in snapshot["jobs"]:
        for alert in job["alerts"]:
            _print_alert(job["name"], Alert(**alert))
    remarks = [f"trouble: {trouble}" for trouble in snapshot["daemon"]["troubles"]]
    for folder in snapshot["set_aside"][-3:]:
        remarks.append(f"files that this database does not know of were set aside in {folder}")
    for job in snapshot["jobs"]:
        remarks += _job_remarks(job)
    print()
    keys = ("name", "state", *_COUNT_COLUMNS, "waiting_for")
    rows = ([job[key] for key in keys] for job in snapshot["jobs"])
    print_table(["job", "state", *_COUNT_COLUMNS, "waiting for"], rows)
    if remarks:
        print("", *map(printable, remarks), sep="\n")


def status(as_json: AsJson = False, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Show what each job is doing or waiting for."""
    state = locate_state(config, state_dir)
    if as_json:
        print_json(_read_status(state, config))
    else:
        print_status(state, config)


class OutputFormat(StrEnum):
    """The ways in which `query` can print its rows."""

    table = "table"
    csv = "csv"
    json = "json"


def _unique_keys(columns: Sequence[str]) -> list[str]:
    """Returns a JSON key for each column. A name that is repeated gets a suffix: `step`, `step:1`, `step:2`."""
    keys = []
    for index, name in enumerate(columns):
        repeats = columns[:index].count(name)
        keys.append(f"{name}:{repeats}" if repeats else name)
    return keys


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL")],
    layout: Annotated[OutputFormat, typer.Option("--format", case_sensitive=False)] = OutputFormat.table,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Run read-only SQL on the results."""
    state = locate_state(config, state_dir)
    with open_database(state) as db:
        columns, rows = run_query(db, sql)
    if age := note_on_age(state):
        say(age)
    if layout is OutputFormat.json:
        keys = _unique_keys(columns)
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
    elif layout is OutputFormat.csv:
        print_csv(columns, rows)
    else:
        print_table(columns, rows)


def _read_news(db: Reader, target: str | None, bookmark: Bookmark) -> News:
    """Returns the log lines and the ended evaluations since the bookmark, of one job, run or evaluation, or of all."""
    names = job_names(db, with_removed=True)
    if target is None or target in names:
        return news_since(db, bookmark, job=target)
    runs = run_names(db)
    if (run := shown(target).rstrip("/").removeprefix("./")) in runs:
        return news_since(db, bookmark, run=run)
    if not evaluations.is_evaluation_name(target):
        choices = f"the jobs are {short_list(names, 20)}, and the runs are {short_list(runs, 10)}"
        raise OrchestratorError(f"there is no job or run {target!r}; {choices}")
    return news_since(db, bookmark, evaluation_id=evaluations.find(db, target).id)


def _describe_ending(db: Reader, ended: Evaluation) -> str:
    """Returns a line that says how an evaluation ended, and what each of its phases cost."""
    phases = evaluations.phase_costs(db, ended.id)
    costs = ", ".join(f"{phase} {duration(seconds)} {peak or 0:.0f}MB" for phase, seconds, peak in phases)
    remarks = "; ".join(filter(None, [ended.reason, costs]))
    return f"{ended.state:7}  {ended.job}  {ended.run}/{ended.checkpoint}  {remarks}"


def logs(
    target: Annotated[
        str | None, typer.Argument(metavar="[JOB, RUN or ID]", autocompletion=complete_job_or_run)
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing what comes.")] = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show recent evaluations' output, and their memory and time by phase."""
    state = locate_state(config, state_dir)
    bookmark = Bookmark()
    while True:
        with open_database(state) as db:
            news = _read_news(db, target, bookmark)
            lines = [(line.at, line.evaluation_id, f"{line.level:7}  {line.message}") for line in news.lines]
            lines += [(ended.finished_at or "", ended.id, _describe_ending(db, ended)) for ended in news.ended]
        bookmark = news.bookmark
        for at, evaluation_id, text in sorted(lines, key=lambda line: line[0]):
            print(f"{at}  #{evaluation_id}  {printable(text)}", flush=True)
        if not follow:
            return
        time.sleep(_FOLLOW_SECONDS)
