"""Shows what was scored: `leaderboard` and `errors`."""

from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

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
    from orchestrator.reports.study import Study

_MOST_HYPERPARAMETERS = 12
_TIE_WORDS = {True: "yes", False: "no", None: "no test"}


class Leaderboard(NamedTuple):
    """A job's runs and its settings, each with the best first."""

    runs: list["Standing"]
    study: "Study"


def read_leaderboards(state: StateDir, job: str | None) -> dict[str, Leaderboard]:
    """Returns, by job name, the leaderboard of that job or of every job that can be ranked."""
    from orchestrator.reports.leaderboard import rank_runs
    from orchestrator.reports.study import study_of

    boards = {}
    with open_database(state) as db:
        for name in ranked_jobs(db, job):
            ranking = require_ranking(db, name)
            boards[name] = Leaderboard(rank_runs(db, name, ranking), study_of(db, name, ranking))
    return boards


def _print_settings(job: str, study: "Study") -> None:
    """Prints a job's settings as a table, followed by the runs that are amiss and by the outcome in words."""
    from orchestrator.reports.study import describe_study, notes_on_members, runs_cell

    if not study.rows:
        print(printable(f"{job}: no run yet"))
        return
    print(printable(f"{job}: {counted(len(study.rows), 'setting')}, each by the mean of its runs' best"), end="\n\n")
    columns = ["rank", "setting", "runs", study.rows[0].label, "std", "95% interval", "tied"]
    if study.is_of_agents:
        columns += ["IQM", "P(beats first)"]
    table = []
    for row in study.rows:
        tied = "" if row.rank == 1 else _TIE_WORDS[row.tied]
        cells = [row.rank, row.setting, runs_cell(row), row.mean, row.std, interval(row.low, row.high), tied]
        table.append([*cells, row.iqm, row.beats_first] if study.is_of_agents else cells)
    print_table(columns, table)
    print()
    for row in study.rows:
        for note in notes_on_members(row):
            print(printable(f"{row.setting}: {note}."))
    print(printable(f"Which setting is better? {describe_study(study)}"))


def print_leaderboard(job: str, board: Leaderboard) -> None:
    """Prints a job's settings if it has seeds, and then its runs, each as a table with its outcome in words."""
    from orchestrator.analysis.settings import telling_names
    from orchestrator.reports.leaderboard import describe_winner
    from orchestrator.reports.study import describe_study

    rows, study = board
    if study.has_seeds:
        _print_settings(job, study)
        print()
    if not rows:
        print(printable(f"{job}: no finite score yet"))
        return
    names = telling_names({row.run: row.hyperparameters for row in rows})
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
    print(printable(f"Which checkpoint to ship? {summary}"))
    if len(rows) > 1 and not study.has_seeds:
        print(printable(f"Which setting is better? {describe_study(study)}"))


def _json_rows(board: list["Standing"]) -> list[dict[str, Any]]:
    """Returns a leaderboard's rows for `--json`, with only the hyperparameters that differ between its runs."""
    names = differing_names([row.hyperparameters for row in board])
    rows = []
    for row in board:
        hyperparameters = {name: row.hyperparameters.get(name) for name in names}
        rows.append(asdict(row) | {"hyperparameters": hyperparameters})
    return rows


def notes_on_ranking(state: StateDir, job: str, run: str | None = None) -> list[str]:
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
    job: JobName = None,
    settings: Annotated[bool, typer.Option("--settings", help="Only the settings, each across its seeds.")] = False,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Rank the settings and the runs, with intervals, ties and the hyperparameters that differ."""
    state = locate_state(config, state_dir)
    boards = read_leaderboards(state, job)
    notes = {name: notes_on_ranking(state, name) for name in boards}
    if as_json:
        tables = (map(asdict, study.rows) if settings else _json_rows(runs) for runs, study in boards.values())
        print_json(list(chain(*tables)))
        for note in chain(*notes.values()):
            say(note)
        return
    for place, (name, board) in enumerate(boards.items()):
        if place > 0:
            print()
        if settings:
            _print_settings(name, board.study)
        else:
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
    if found.cut_answers:
        print(f"Cut at the limit: {counted(found.cut_answers, 'answer')}. `generate` sets the limit.")
    print_rows("The weakest classes", found.classes)
    print_rows("The weakest slices", found.slices)
    print_rows("The commonest confusions", found.confusions)
    worst = "The worst seeds" if found.is_of_episodes else "The worst examples"
    print_rows(printable(f"{worst}: {found.judged_by}") if found.judged_by else worst, found.worst)
    print_rows(f"Suspects: {found.about_suspects}", found.suspects)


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
