"""Shows and exports what was scored: `leaderboard`, `errors` and `export`."""

import signal
import sys
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import (
    CONFIG,
    AsJson,
    ConfigFile,
    DatasetName,
    EvaluationName,
    JobName,
    StateOverride,
    Top,
)
from orchestrator.cli.output import print_json, print_rows, print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import short_list
from orchestrator.core.formatting import counted, interval, printable
from orchestrator.core.paths import StateDir
from orchestrator.protocol.hyperparameters import differing_names
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import alerts, evaluations, unchecked
from orchestrator.store.read.backlog import backlog_of, note_on_lost, note_on_unscored
from orchestrator.store.read.leaderboard import ranked_jobs, require_ranking

if TYPE_CHECKING:
    from orchestrator.reports.leaderboard import Standing

_MOST_HYPERPARAMETERS = 12
_TIE_WORDS = {True: "yes", False: "no", None: "no test"}


def read_leaderboards(state: StateDir, job: str | None) -> dict[str, list["Standing"]]:
    """Returns, by job name, the leaderboard of that job or of every job that can be ranked."""
    from orchestrator.reports.leaderboard import rank_runs

    with open_database(state) as db:
        return {name: rank_runs(db, name, require_ranking(db, name)) for name in ranked_jobs(db, job)}


def print_leaderboard(job: str, rows: list["Standing"]) -> None:
    """Prints a job's leaderboard as a table, followed by its outcome in words."""
    from orchestrator.reports.leaderboard import describe_winner

    if not rows:
        print(printable(f"{job}: no finite score yet"))
        return
    names = differing_names([row.hyperparameters for row in rows])
    shown = names[:_MOST_HYPERPARAMETERS]
    print(printable(f"{job}: {counted(len(rows), 'run')}, each at its best checkpoint"), end="\n\n")
    print_table(
        ["rank", "run", "step", rows[0].label, "95% interval", "tied", *shown, "checkpoint", "id"],
        (
            [
                row.rank,
                row.run,
                row.step,
                row.value,
                interval(row.low, row.high),
                "" if row.rank == 1 else _TIE_WORDS[row.tied],
                *map(row.hyperparameters.get, shown),
                row.checkpoint,
                row.evaluation_id,
            ]
            for row in rows
        ),
    )
    summary = describe_winner(rows)
    if names != shown:
        summary += f" {len(names) - len(shown)} more hyperparameters differ; see --json."
    print()
    print(printable(summary))


def _json_rows(board: list["Standing"]) -> list[dict[str, Any]]:
    """Returns a leaderboard's rows for `--json`, with only the hyperparameters that differ between its runs."""
    names = differing_names([row.hyperparameters for row in board])
    rows = []
    for row in board:
        hyperparameters = {name: row.hyperparameters.get(name) for name in names}
        rows.append(asdict(row) | {"hyperparameters": hyperparameters})
    return rows


def _notes_on_ranking(state: StateDir, job: str, run: str | None = None) -> list[str]:
    """Returns what a reader of the job's ranking should know: which checkpoints it lacks, and what is in doubt.

    Of the runs that disagree with their trainers, `run` is named first.
    """
    with open_database(state) as db:
        backlog = backlog_of(db, job)
        notes = note_on_unscored(db, job, backlog, is_alive=daemon_state(state).running) + note_on_lost(backlog)
        if unchecked.has_unchecked_scores(db, job):
            notes.append(unchecked.UNCHECKED_NOTE)
        disagreements = [alert for alert in alerts.standing(db, job) if alert.kind == "disagrees"]
    disagreements.sort(key=lambda alert: alert.run != run)
    notes += [f"{alert.run} disagrees: {alert.message}" for alert in disagreements[:1]]
    if others := [alert.run for alert in disagreements[1:]]:
        notes.append(f"the same goes for {short_list(others, 5)}")
    return [f"{job}: {note}." for note in notes]


def leaderboard(
    job: JobName = None, as_json: AsJson = False, config: ConfigFile = CONFIG, state_dir: StateOverride = None
) -> None:
    """Rank the runs, with intervals, ties and the hyperparameters that differ."""
    state = locate_state(config, state_dir)
    boards = read_leaderboards(state, job)
    notes = {name: _notes_on_ranking(state, name) for name in boards}
    if as_json:
        print_json([row for board in boards.values() for row in _json_rows(board)])
        for note in chain(*notes.values()):
            say(note)
        return
    for place, (name, board) in enumerate(boards.items()):
        if place > 0:
            print()
        print_leaderboard(name, board)
        for note in notes[name]:
            print(printable(note))


def print_errors(
    state: StateDir, evaluation_name: str, job: str | None, dataset: str | None, top: int, *, as_json: bool = False
) -> None:
    """Prints where an evaluation is wrong, with at most `top` rows in each table."""
    from orchestrator.reports.errors import choose_dataset, errors_of

    with open_database(state) as db:
        evaluation = evaluations.find(db, evaluation_name, job)
        found = errors_of(db, evaluation, choose_dataset(db, evaluation, dataset), top)
    if as_json:
        print_json({"evaluation": evaluation.summary(), **asdict(found)})
        return
    title = evaluation.title
    if found.dataset != "default":
        title += f", on {found.dataset}"
    print(printable(title))
    print_rows("The weakest classes", found.classes)
    print_rows("The weakest slices", found.slices)
    print_rows("The commonest confusions", found.confusions)
    late = f"the run's last {counted(found.late_checkpoints, 'checkpoint')}"
    is_episodes = bool(found.worst) and "reward" in found.worst[0]
    if is_episodes:
        print_rows("The worst seeds", found.worst)
        print_rows(f"Below the mean in each of {late}", found.suspects)
    else:
        print_rows("The worst examples", found.worst)
        print_rows(f"Suspects: wrong in each of {late}, so check their labels", found.suspects)


def errors(
    evaluation: EvaluationName,
    job: JobName = None,
    dataset: DatasetName = None,
    top: Top = None,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show the weakest classes and slices, the commonest confusions and the worst examples."""
    default_top = 100 if as_json else 20
    print_errors(locate_state(config, state_dir), evaluation, job, dataset, top or default_top, as_json=as_json)


def export(
    evaluation: EvaluationName,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to put the files and card.json.")
    ],
    test: Annotated[
        str | None, typer.Option(metavar="DATA", help="Score it once on this, apart from the ranking.")
    ] = None,
    job: JobName = None,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Copy a checkpoint out, with a card of its scores, settings and checksums."""
    from orchestrator.config.loading import load_config
    from orchestrator.tools import exporting
    from orchestrator.tools.export_folder import CARD

    # SIGTERM raises SystemExit, so that the half-made copy is deleted on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    loaded = load_config(config, state_dir)
    card = exporting.export(loaded, evaluation, job, output, test, say)
    test_scores = card["test"]["scores"] if card["test"] else {}
    rows = []
    for split, scores in (("validation", card["scores"]), ("test", test_scores)):
        for metric, score in scores.items():
            rows.append([split, metric, score["value"], interval(score["low"], score["high"])])
    print_table(["on", "metric", "value", "95% interval"], rows)
    for note in _notes_on_ranking(loaded.state, card["job"], card["run"]):
        say(note)
    say(f"wrote {output / card['checkpoint']} and {output / CARD}, from {card['run']}")
