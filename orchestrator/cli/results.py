"""`leaderboard`, `errors` and `export`."""

import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import CONFIG, AsJson, ConfigFile, DatasetName, Evaluation, JobName, StateOverride, Top
from orchestrator.cli.output import print_json, print_rows, print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.formatting import counted, interval, printable
from orchestrator.core.paths import StateDir
from orchestrator.protocol.hyperparameters import differing
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations, unchecked
from orchestrator.store.read import leaderboard as leaders

if TYPE_CHECKING:
    from orchestrator.reports.leaderboard import Standing

_MOST_HYPERPARAMETERS = 12


def read_leaderboards(state: StateDir, job: str | None) -> dict[str, list["Standing"]]:
    from orchestrator.reports import leaderboard as ranking

    with open_database(state) as db:
        return {
            name: ranking.leaderboard(db, name, leaders.require_ranking(db, name))
            for name in leaders.ranked_jobs(db, job)
        }


def print_leaderboard(job: str, rows: list["Standing"]) -> None:
    from orchestrator.reports.leaderboard import in_words

    if not rows:
        print(printable(f"{job}: no finite score yet"))
        return
    names = differing([row.hyperparameters for row in rows])
    shown, verdicts = names[:_MOST_HYPERPARAMETERS], {True: "yes", False: "no", None: "no test"}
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
                "" if row.rank == 1 else verdicts[row.tied],
                *map(row.hyperparameters.get, shown),
                row.checkpoint,
                row.evaluation_id,
            ]
            for row in rows
        ),
    )
    more = f" {len(names) - len(shown)} more hyperparameters differ; see --json." if names != shown else ""
    print("", printable(in_words(rows) + more), sep="\n")


def leaderboard(
    job: JobName = None, as_json: AsJson = False, config: ConfigFile = CONFIG, state_dir: StateOverride = None
) -> None:
    """Rank the runs, with intervals, ties and the hyperparameters that differ."""
    state = locate_state(config, state_dir)
    boards = read_leaderboards(state, job)
    with open_database(state) as db:
        notes = {
            name: f"{name}: {unchecked.UNCHECKED_NOTE}." for name in boards if unchecked.has_unchecked_scores(db, name)
        }
    if as_json:
        rows = []
        for board in boards.values():
            names = differing([row.hyperparameters for row in board])
            rows += [
                asdict(row) | {"hyperparameters": {name: row.hyperparameters.get(name) for name in names}}
                for row in board
            ]
        print_json(rows)
        for note in notes.values():
            say(note)
        return
    for place, (name, board) in enumerate(boards.items()):
        print(end="\n" * bool(place))
        print_leaderboard(name, board)
        if name in notes:
            print(printable(notes[name]))


def print_errors(
    state: StateDir, text: str, job: str | None, dataset: str | None, top: int, *, as_json: bool = False
) -> None:
    from orchestrator.reports.errors import choose_dataset, errors_of

    with open_database(state) as db:
        evaluation = evaluations.find(db, text, job)
        found = errors_of(db, evaluation, choose_dataset(db, evaluation, dataset), top)
    if as_json:
        print_json({"evaluation": evaluation.summary(), **asdict(found)})
        return
    print(printable(evaluation.title + ("" if found.dataset == "default" else f", on {found.dataset}")))
    late = f"the run's last {counted(found.late_checkpoints, 'checkpoint')}"
    is_episodes = bool(found.worst) and "reward" in found.worst[0]
    print_rows("The weakest classes", found.classes)
    print_rows("The weakest slices", found.slices)
    print_rows("The commonest confusions", found.confusions)
    print_rows("The worst seeds" if is_episodes else "The worst examples", found.worst)
    print_rows(
        f"Below the mean in each of {late}"
        if is_episodes
        else f"Suspects: wrong in each of {late}, so check their labels",
        found.suspects,
    )


def errors(
    evaluation: Evaluation,
    job: JobName = None,
    dataset: DatasetName = None,
    top: Top = None,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show the weakest classes and slices, the commonest confusions and the worst examples."""
    print_errors(
        locate_state(config, state_dir), evaluation, job, dataset, top or (100 if as_json else 20), as_json=as_json
    )


def export(
    evaluation: Evaluation,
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

    # So that the half-made copy is cleared away.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    card = exporting.export(load_config(config, state_dir), evaluation, job, output, test, say)
    parts: dict[str, Any] = {"validation": card["scores"], "test": card["test"]["scores"] if card["test"] else {}}
    print_table(
        ["on", "metric", "value", "95% interval"],
        (
            [on, name, each["value"], interval(each["low"], each["high"])]
            for on, scores in parts.items()
            for name, each in scores.items()
        ),
    )
    say(f"wrote {output / card['checkpoint']} and {output / CARD}, from {card['run']}")
